//! The supervisor of a machine that does not coordinate. It decides nothing, and writes nothing.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc as threads};
use std::time::Duration;
use std::{io, thread};

use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use trainer_base::SharedFile;
use trainer_base::limits::Time;
use trainer_base::text::printable;
use trainer_base::thread_status::StatusTable;
use trainer_base::watch::{AwakeClock, SLICE, stop_signal};
use trainer_net::{Channel, WRONG_SECRET, dial};
use trainer_rank::protocol::Message;
use trainer_setup::preflight::Run;
use trainer_telemetry::status::host_name;

use super::link::{FROZEN, Frame, Link};
use super::messages::{ExitReason, Hello, ProcessId, ToAgent, ToCoordinator};
use super::piece::Piece;
use super::{Fingerprint, Launch};
use crate::args::TrainArgs;
use crate::local_ranks::{Delivery, LocalRanks, runtime};

const REDIAL: Duration = Duration::from_millis(200);
const STATUS_INTERVAL: Duration = Duration::from_millis(250);
/// A launcher signals every machine at about the same time. One that hears of no stop by then was
/// signalled alone.
const LINGER: Duration = Duration::from_secs(1);
const INBOX: usize = 64;

/// Serves the coordinator, reconnecting whenever it is lost, until it says that the run has ended.
pub fn serve(
    run: &Run,
    args: &TrainArgs,
    launch: &Launch,
    fingerprint: &Fingerprint,
) -> ExitReason {
    let (limits, address) = (run.run_spec.limits, printable(&launch.address()));
    let mut lost = None;
    loop {
        let channel = match reach(launch, limits.startup, lost.as_deref()) {
            Ok(channel) => channel,
            Err(exit_reason) => return exit_reason,
        };
        let (node, ranks, fingerprint) = (launch.node, args.compute.ranks, fingerprint.clone());
        let hello = Hello { node, ranks, host: host_name(), fingerprint };
        let why = match run_session(run, args, launch, channel, hello) {
            Ok(Ok(exit_reason)) => return exit_reason,
            Ok(Err(why)) => why,
            Err(error) => {
                return ExitReason::Failed(format!("this machine cannot continue: {error}"));
            }
        };
        let timeout = limits.startup;
        tracing::warn!(
            "the coordinator at {address} is lost: {why}\n  This machine stops training, and tries \
             to reconnect for {timeout} (limits.startup)."
        );
        lost = Some(why);
        thread::sleep(REDIAL);
    }
}

/// Connects on its own thread, since neither a DNS lookup nor a connect can be interrupted.
fn reach(launch: &Launch, timeout: Time, lost: Option<&str>) -> Result<Channel, ExitReason> {
    let (place, secret) = ((launch.host.clone(), launch.port), launch.secret.clone());
    let (sender, tries) = threads::sync_channel(0);
    let call = move || {
        let mut outcome = Err(io::Error::other("the name has no address"));
        for address in place.to_socket_addrs()? {
            outcome = dial(address, &secret)
                .map_err(|why| io::Error::new(why.kind(), format!("{address}: {why}")));
            if outcome.as_ref().err().is_none_or(|why| why.kind() == WRONG_SECRET) {
                break;
            }
        }
        outcome
    };
    let dialling = thread::Builder::new().name("dialling".into()).spawn(move || {
        loop {
            let outcome = call();
            let is_last = outcome.is_ok();
            if sender.send(outcome).is_err() || is_last {
                return;
            }
            thread::sleep(REDIAL);
        }
    });
    dialling.map_err(|error| ExitReason::Failed(format!("cannot start a thread: {error}")))?;

    let (address, mut clock, mut last) = (launch.address(), AwakeClock::start(), None);
    while clock.read() < timeout.0 {
        if let Some(signal) = stop_signal() {
            return Err(ExitReason::Stopped { signal });
        }
        match tries.recv_timeout(SLICE) {
            Ok(Ok(channel)) => return Ok(channel),
            // That answer is unauthenticated, so it does not end a machine that was admitted
            // before.
            Ok(Err(why)) if why.kind() == WRONG_SECRET && lost.is_none() => {
                let why =
                    format!("the coordinator at {} has a different secret", printable(&address));
                return Err(ExitReason::Refused(why));
            }
            Ok(Err(why)) if last.replace(why.to_string()).is_none() && lost.is_none() => {
                tracing::info!("waiting for the coordinator at {}", printable(&address));
            }
            _ => {}
        }
    }
    let what = lost.map_or("has not answered".into(), |why| {
        format!("was lost ({why}), and has not come back")
    });
    let last = last.unwrap_or_else(|| "no answer yet".into());
    Err(ExitReason::Failed(printable(&format!(
        "the coordinator at {address} {what} within {timeout} (limits.startup); the last try: {last}"
    ))))
}

/// Returns the exit reason, or why the connection was lost. Either way the ranks are killed.
fn run_session(
    run: &Run,
    args: &TrainArgs,
    launch: &Launch,
    channel: Channel,
    hello: Hello,
) -> io::Result<Result<ExitReason, String>> {
    let (coordinator, (sender, mut inbox)) =
        (channel.socket().peer_addr()?.ip(), mpsc::channel(INBOX));
    let silence = run.run_spec.limits.silence;
    let link = Link::start(channel, silence, move |incoming| _ = sender.blocking_send(incoming))?;
    link.send(&ToCoordinator::Hello(hello))?;
    let local = LocalRanks::new(run, args, SharedFile::new("frozen")?.into());
    let mut agent = Agent {
        run,
        launch,
        coordinator,
        link,
        local,
        processes: HashMap::new(),
        is_stopping: false,
    };
    let ending = runtime()?.block_on(async {
        let ending = agent.work(&mut inbox).await;
        agent.local.ranks.end().await;
        ending
    });
    drop(inbox);
    Link::close_all([agent.link]);
    ending
}

struct Process {
    process_id: ProcessId,
    status_table: Arc<StatusTable>,
}

struct Agent<'a> {
    run: &'a Run,
    launch: &'a Launch,
    coordinator: IpAddr,
    link: Link,
    local: LocalRanks<'a>,
    processes: HashMap<usize, Process>,
    is_stopping: bool,
}

impl Agent<'_> {
    async fn work(
        &mut self,
        inbox: &mut mpsc::Receiver<Result<Frame<ToAgent>, String>>,
    ) -> io::Result<Result<ExitReason, String>> {
        let (mut ticks, mut signalled) = (interval(STATUS_INTERVAL), Duration::ZERO);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(incoming) = inbox.recv() => match incoming {
                    Ok(Frame::Message(ToAgent::ExitReason(exit_reason))) => return Ok(Ok(exit_reason)),
                    Ok(frame) => self.handle_frame(frame)?,
                    Err(why) => return Ok(stop_signal().map(|signal| ExitReason::Stopped { signal }).ok_or(why)),
                },
                Some((rank, delivery)) = self.local.receive() => self.pass_on(rank, delivery)?,
                _ = ticks.tick() => {
                    self.processes.values().try_for_each(|process| self.send_statuses(process))?;
                    signalled += STATUS_INTERVAL * u32::from(stop_signal().is_some());
                    if let Some(signal) = stop_signal().filter(|_| signalled > LINGER && !self.is_stopping) {
                        self.link.send(&ToCoordinator::Leaving)?;
                        return Ok(Ok(ExitReason::Stopped { signal }));
                    }
                }
            }
        }
    }

    fn handle_frame(&mut self, frame: Frame<ToAgent>) -> io::Result<()> {
        match frame {
            Frame::Beat | Frame::Message(ToAgent::ExitReason(_)) => {}
            Frame::Piece(piece) => {
                self.store(&piece)?;
                // The coordinator's own pulses wait behind the copy.
                self.local.relay_pulse()?;
                self.link.send(&ToCoordinator::Receiving)?;
            }
            Frame::Message(ToAgent::Welcome { first_rank, session }) => {
                self.local.join_job(first_rank, self.launch.peer_listener(&session));
                let (node, address) = (self.launch.node, printable(&self.launch.address()));
                tracing::info!(
                    "machine {node} has joined the coordinator at {address}, which reports on the run"
                );
            }
            Frame::Message(ToAgent::StoredTypes(types)) => self.local.stored_types = types,
            Frame::Message(ToAgent::Start(process_id)) => {
                self.link.send(&match self.local.start(process_id.rank) {
                    Ok((pid, status_table)) => {
                        self.processes
                            .insert(process_id.rank, Process { process_id, status_table });
                        ToCoordinator::Started { process_id, pid }
                    }
                    Err(error) => ToCoordinator::Said {
                        process_id,
                        delivery: Delivery::Exit(format!("cannot be started ({error})")),
                    },
                })?
            }
            Frame::Message(ToAgent::Kill { rank }) => {
                self.local.ranks.kill(rank);
                self.processes.remove(&rank);
            }
            Frame::Message(ToAgent::Send { rank, command, placement }) => {
                self.local.send(rank, command, placement.map(|it| (it, self.coordinator)))?;
            }
            Frame::Message(ToAgent::Pulse) => self.local.relay_pulse()?,
            Frame::Message(ToAgent::Keep(needed)) => {
                self.local.copies.retain(|id, _| needed.contains(id))
            }
            Frame::Message(ToAgent::Stopping) => self.is_stopping = true,
        }
        Ok(())
    }

    fn store(&mut self, piece: &Piece) -> io::Result<()> {
        let (is_frozen, layout) = (piece.id == FROZEN, &self.run.state_layout);
        // The coordinator may hold in 32 bits a frozen tensor that this machine planned in 16.
        let size = if is_frozen { 2 * layout.frozen_bytes } else { layout.bytes };
        piece
            .check(size)
            .map_err(|what| io::Error::other(format!("the coordinator sent {what}")))?;
        let copy = if is_frozen { self.local.frozen.clone() } else { self.local.copy(piece.id)? };
        piece.write_into(&copy)
    }

    /// A copy that the rank has made is sent first, as are its threads' statuses when it dies.
    fn pass_on(&mut self, rank: usize, delivery: Delivery) -> io::Result<()> {
        let Some(process @ &Process { process_id, .. }) = self.processes.get(&rank) else {
            return Ok(());
        };
        match &delivery {
            Delivery::Message(Message::Copied { id, spans }) => {
                if let Some(copy) = self.local.copies.get(id) {
                    spans
                        .iter()
                        .for_each(|span| self.link.send_span(*id, copy.clone(), span.clone()));
                }
            }
            Delivery::Exit(_) => self.send_statuses(process)?,
            Delivery::Message(_) => {}
        }
        self.link.send(&ToCoordinator::Said { process_id, delivery })
    }

    fn send_statuses(&self, Process { process_id, status_table, .. }: &Process) -> io::Result<()> {
        self.link.send(&ToCoordinator::ThreadStatuses {
            process_id: *process_id,
            thread_snapshots: status_table.snapshot(),
        })
    }
}
