//! One worker process, under the limits of a plugin.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use trainer_base::limits::Time;
use trainer_base::profile::{self, PluginId};
use trainer_base::text::clipped;
use trainer_base::watch::{AwakeClock, SLICE, interrupted, note_progress};
use trainer_base::{Fault, FaultKind, Limits, SharedFile, thread_status};
use trainer_core::Batch;
use trainer_sandbox::{Kind, PYTHON_PLUGIN};

use super::message;
use super::server::Server;

/// The status file starts with the place of the sample in hand, from 1. Text follows: any traceback
/// that `faulthandler` has written, and then a line on how the process has ended.
const TEXT_START: u64 = 8;
const TEXT_BYTES: usize = 1 << 16;
const ENDED: &str = "ended: ";
/// It makes a worker write its traceback. Schedulers send the user's signals to a whole job.
const TRACEBACK_SIGNAL: Signal = Signal::VTALARM;
const TRACEBACK_SLICES: usize = 25;
const FRAMES_SHOWN: usize = 20;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Ready {
        pid: i32,
    },
    Done,
    /// The traceback is in `faulthandler`'s form. An error of the file system is no sample's fault.
    Raised {
        message: String,
        traceback: String,
        is_io: bool,
    },
}

/// Dropping it closes its socket, and its server then kills it.
pub struct Worker {
    server: Arc<Server>,
    socket: UnixStream,
    status: SharedFile,
    kind: Kind,
    plugin_id: Arc<PluginId>,
    limits: Limits,
    /// Once it is ready, with its memory then.
    process: Option<(Pid, u64)>,
}

impl Worker {
    pub fn start(command: &[String], kind: Kind, limits: Limits) -> Result<Self, Fault> {
        let request = || {
            let ((socket, theirs), status) = (UnixStream::pair()?, SharedFile::new("worker")?);
            socket.set_read_timeout(Some(SLICE))?;
            socket.set_write_timeout(Some(SLICE))?;
            let server = Server::get(command, limits.startup)?;
            server
                .request_worker([theirs.as_fd(), status.file().as_fd()])
                .inspect_err(|_| server.retire())?;
            let plugin_id =
                PluginId { kind: kind.to_string(), plugin: PYTHON_PLUGIN.into() }.into();
            io::Result::Ok(Self { server, socket, status, kind, plugin_id, limits, process: None })
        };
        let cannot_start = |error| {
            kind.blame(PYTHON_PLUGIN, FaultKind::PluginTrap, format!(" cannot start: {error}"))
        };
        // A server that has just died is found out by the first request.
        let start = || {
            thread_status::within("starting Python", || {
                request().map_err(cannot_start)?.await_ready()
            })
        };
        start().or_else(|fault| match fault.kind {
            FaultKind::PluginTrap | FaultKind::Io => start(),
            _ => Err(fault),
        })
    }

    fn await_ready(mut self) -> Result<Self, Fault> {
        let ready = self.exchange(|_| Ok(())).and_then(|(reply, _)| match reply {
            Reply::Ready { pid } if let Some(pid) = Pid::from_raw(pid.max(0)) => Ok(pid),
            _ => Err(self.blame(FaultKind::Contract, "did not say that it was ready")),
        });
        let is_broken = |fault: &Fault| fault.kind != FaultKind::Cancelled;
        let pid = ready.inspect_err(|fault| _ = is_broken(fault).then(|| self.server.retire()))?;
        self.process = Some((pid, own_memory(pid).unwrap_or_default()));
        Ok(self)
    }

    pub fn call(&mut self, head: &impl serde::Serialize, batch: &Batch) -> Result<Batch, Fault> {
        _ = self.status.file().write_all_at(&[0; TEXT_START as usize], 0);
        let exchange = || self.exchange(|socket| message::write(socket, head, batch));
        let title = self.kind.title(PYTHON_PLUGIN);
        let (_, reply) =
            profile::time_plugin(&self.plugin_id, || thread_status::within(&title, exchange))?;
        note_progress();
        self.check_memory().map(|()| reply)
    }

    /// That of the sample in hand, in the last call's list.
    pub fn place(&self) -> Option<usize> {
        let mut bytes = [0; TEXT_START as usize];
        self.status.file().read_exact_at(&mut bytes, 0).ok()?;
        usize::try_from(u64::from_le_bytes(bytes)).ok()?.checked_sub(1)
    }

    fn exchange(
        &self,
        send: impl FnOnce(&mut Watched) -> io::Result<()>,
    ) -> Result<(Reply, Batch), Fault> {
        let (mut socket, most) = (Watched::new(self), self.limits.plugin_result);
        match send(&mut socket).and_then(|()| message::read(&mut socket, most.bytes())) {
            Ok((Reply::Raised { message, traceback, is_io }, _)) => {
                let kind = if is_io { FaultKind::Io } else { FaultKind::PluginError };
                Err(with_frames(self.blame(kind, format!("raised {message}")), &traceback))
            }
            Ok(reply) => Ok(reply),
            Err(error) => Err(match error.downcast::<Fault>() {
                Ok(fault) if fault.kind == FaultKind::Cancelled => fault,
                Ok(fault) => with_frames(fault, &self.ask_for_traceback()),
                Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                    let how = format!("returned more than {most} at once (limits.plugin_result)");
                    self.blame(FaultKind::Contract, how)
                }
                Err(error) => self.crashed(&error),
            }),
        }
    }

    fn crashed(&self, error: &io::Error) -> Fault {
        let text = self.text();
        let (kind, how) = match (text.rsplit_once(ENDED), error.kind()) {
            (Some((_, how)), _) => (FaultKind::PluginTrap, how.trim().to_owned()),
            // That ends all of its workers, so no sample in hand is to blame.
            (
                None,
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe,
            ) => (FaultKind::Io, "the process that starts workers has ended".into()),
            (None, _) => (FaultKind::PluginTrap, error.to_string()),
        };
        with_frames(self.blame(kind, format!("crashed: {how}")), &text)
    }

    /// Its server reaps it only after closing its socket, so the id is still its own.
    fn ask_for_traceback(&self) -> String {
        let mut text = String::new();
        if self.process.is_some_and(|(pid, _)| kill_process(pid, TRACEBACK_SIGNAL).is_ok()) {
            for _ in 0..TRACEBACK_SLICES {
                thread::sleep(SLICE);
                let before = std::mem::replace(&mut text, self.text());
                if !text.is_empty() && text == before {
                    break;
                }
            }
        }
        text
    }

    fn text(&self) -> String {
        let mut bytes = vec![0; TEXT_BYTES];
        let length = self.status.file().read_at(&mut bytes, TEXT_START).unwrap_or_default();
        String::from_utf8_lossy(&bytes[..length]).into()
    }

    fn check_memory(&self) -> Result<(), Fault> {
        let grown = self.process.and_then(|(pid, at_first)| own_memory(pid)?.checked_sub(at_first));
        let most = self.limits.plugin_memory;
        match grown.is_some_and(|bytes| bytes > most.0) {
            true => Err(self.blame(
                FaultKind::PluginMemory,
                format!("grew by more than {most} (limits.plugin_memory)"),
            )),
            false => Ok(()),
        }
    }

    fn blame(&self, kind: FaultKind, predicate: impl std::fmt::Display) -> Fault {
        self.kind.blame(PYTHON_PLUGIN, kind, format!(" {predicate}"))
    }
}

/// From lines such as `File "a.py", line 7 in f`, innermost first, as far as the worker's own code.
fn with_frames(mut fault: Fault, traceback: &str) -> Fault {
    let frames = traceback.lines().filter_map(|line| {
        let (file, rest) = line.trim().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        Some((file, rest.split_once(" in ")?))
    });
    let frames = frames.take_while(|(file, _)| !file.contains("/trainer/_")).take(FRAMES_SHOWN);
    fault.backtrace =
        frames.map(|(file, (line, name))| clipped(format!("{name} ({file}:{line})"))).collect();
    fault
}

/// What is resident and lies in no file, in bytes.
fn own_memory(pid: Pid) -> Option<u64> {
    let statm = fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_nonzero())).ok()?;
    let mut pages = statm.split(' ').skip(1).map(str::parse::<u64>);
    let (resident, in_files) = (pages.next()?.ok()?, pages.next()?.ok()?);
    Some(resident.saturating_sub(in_files) * page_size() as u64)
}

/// Whether it wants a CPU, and the time that it has had one.
fn cpu_state(pid: Pid) -> Option<(bool, Duration)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let is_runnable = fields.next()? == "R";
    let ticks: u64 = fields.skip(10).take(2).filter_map(|it| it.parse::<u64>().ok()).sum();
    Some((is_runnable, Duration::from_secs_f64(ticks as f64 / clock_ticks_per_second() as f64)))
}

/// A worker's socket, for one call. It fails with a [`Fault`] when a limit is passed.
struct Watched<'a> {
    worker: &'a Worker,
    clock: AwakeClock,
    /// The clock and the worker's CPU time, at the last look.
    looked: (Duration, Option<Duration>),
    place: Option<usize>,
    /// The worker's own time: what it computes and sleeps, and no wait for a CPU.
    total: Duration,
    on_sample: Duration,
}

impl<'a> Watched<'a> {
    fn new(worker: &'a Worker) -> Self {
        let (looked, place, total, on_sample) = Default::default();
        Self { worker, clock: AwakeClock::start(), looked, place, total, on_sample }
    }

    fn look(&mut self) -> Result<(), Fault> {
        let (worker, now, (then, had)) = (self.worker, self.clock.read(), self.looked);
        if interrupted() {
            return Err(worker.blame(FaultKind::Cancelled, "was interrupted"));
        } else if now < then + SLICE / 2 {
            return Ok(());
        }
        // While this deadline watches, `limits.stall` must not blame the whole rank.
        note_progress();
        let state = worker.process.and_then(|(pid, _)| cpu_state(pid));
        let spent = match state {
            Some((true, has)) => has.saturating_sub(had.unwrap_or(has)),
            _ => now - then,
        };
        self.looked = (now, state.map(|(_, has)| has));
        (self.total, self.on_sample) = (self.total + spent, self.on_sample + spent);
        let place = worker.place();
        if place != std::mem::replace(&mut self.place, place) {
            self.on_sample = Duration::ZERO;
            place.into_iter().for_each(thread_status::work_on);
        }
        let Limits { startup, plugin_call, plugin_total, .. } = worker.limits;
        let is_past = |spent: Duration, limit: Time| spent > limit.0 + SLICE;
        let how = match worker.process {
            None if is_past(self.total, startup) => {
                format!("start within {startup} (limits.startup)")
            }
            Some(_) if is_past(self.on_sample, plugin_call) => {
                format!("return within {plugin_call} (limits.plugin_call)")
            }
            Some(_) if is_past(self.total, plugin_total) => {
                format!("return within {plugin_total} (limits.plugin_total)")
            }
            _ => return worker.check_memory(),
        };
        Err(worker.blame(FaultKind::PluginTimeout, format!("did not {how}")))
    }

    fn until_done(
        &mut self,
        mut call: impl FnMut(&UnixStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            self.look().map_err(io::Error::other)?;
            match call(&self.worker.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                done => return done,
            }
        }
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.until_done(|mut socket| socket.read(into))
    }
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.until_done(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
