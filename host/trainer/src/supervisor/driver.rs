//! The thin shell around the control machine: sockets, signals and time in; orders and records out.

use std::io;

use tokio::time::{MissedTickBehavior, interval};
use trainer_base::watch::{AwakeClock, SLICE, request_stop, stop_signal};
use trainer_base::{Fault, FaultKind, SharedFile};
use trainer_collective::Geometry;
use trainer_control::{Action, Event, Machine};
use trainer_graph::Layout;
use trainer_store::{Weight, encode_weights};

use super::preflight::Run;
use super::processes::Ranks;
use super::recorder::{Ending, Recorder};
use crate::cli::Train;
use crate::protocol::{Message, Setup};

pub fn drive(mut run: Run, args: &Train, recorder: &Recorder) -> Result<Ending, Fault> {
    catch_stop_signals();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(system)?.block_on(async {
        let mut ranks = Ranks::new();
        let ending = supervise(&mut run, args, recorder, &mut ranks).await;
        ranks.end().await;
        ending.or_else(|fault| match (fault.kind, stop_signal()) {
            (FaultKind::Cancelled, Some(signal)) => Ok(Ending::Stopped { signal }),
            _ => Err(fault),
        })
    })
}

/// A handler of our own, since the runtime sees no signal while this thread is inside a plugin.
fn catch_stop_signals() {
    extern "C" fn on_signal(signal: libc::c_int) {
        request_stop(signal as u8);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, on_signal as *const () as libc::sighandler_t) };
    }
}

async fn supervise(
    run: &mut Run,
    args: &Train,
    recorder: &Recorder,
    ranks: &mut Ranks,
) -> Result<Ending, Fault> {
    let export = start_ranks(run, args, recorder, ranks)?;
    let mut machine = Machine::new(run.schedule.clone(), args.ranks);
    let (mut clock, mut ticks) = (AwakeClock::start(), interval(SLICE));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

    loop {
        if let Some(signal) = stop_signal() {
            return Ok(Ending::Stopped { signal });
        }
        tokio::select! {
            biased;
            Some((rank, message)) = ranks.receive() => match message {
                Some(Message::Report(report)) => machine.on_report(clock.read(), rank, report),
                Some(Message::Log(line)) => recorder.relay(rank, line),
                Some(Message::Keep(file)) => recorder.keep(&file)?,
                None => machine.on_exit(rank, &ranks.fate(rank).await),
            },
            _ = ticks.tick() => machine.on_time(clock.read()),
        }
        while let Some(action) = machine.poll(&mut run.plugins) {
            match action {
                Action::Send { rank, order } => ranks.send(rank, &order).map_err(system)?,
                Action::Record(Event::Finished) => {
                    recorder.save_weights(&weights_file(&run.layout, &export).map_err(system)?)?;
                    return Ok(Ending::Finished);
                }
                Action::Record(event) => recorder.record(event)?,
                Action::Fail(fault) => return Err(fault),
            }
        }
    }
}

/// Gives the memory in which the final state will arrive.
fn start_ranks(
    run: &Run,
    args: &Train,
    recorder: &Recorder,
    ranks: &mut Ranks,
) -> Result<SharedFile, Fault> {
    let geometry =
        Geometry { ranks: args.ranks, length: run.layout.sums_len(), leaves: run.blueprint.leaves };
    let (exchange, export) =
        (geometry.allocate().map_err(system)?, SharedFile::new("state").map_err(system)?);
    for rank in 0..args.ranks {
        recorder.rank_started(rank, ranks.start().map_err(system)?)?;
        let setup = Setup {
            rank,
            ranks: args.ranks,
            threads: args.threads(),
            blueprint: run.blueprint.clone(),
            exchange: exchange.handle(),
            export: export.handle(),
        };
        ranks.send(rank, &setup).map_err(system)?;
    }
    Ok(export)
}

fn weights_file(layout: &Layout, export: &SharedFile) -> io::Result<Vec<u8>> {
    let bytes = export.freeze()?;
    let state =
        bytemuck::try_cast_slice::<u8, f32>(&bytes).ok().filter(|s| s.len() == layout.state_len());
    let state =
        state.ok_or_else(|| io::Error::other("the state handed over has the wrong size"))?;
    let weights = layout.slots().iter().map(|slot| Weight {
        name: &slot.variable.name,
        shape: &slot.variable.shape,
        values: &state[slot.range()],
        is_count: slot.counter,
    });
    encode_weights(weights).map_err(io::Error::other)
}

fn system(error: io::Error) -> Fault {
    Fault::new(FaultKind::Io, format_args!("the supervisor cannot go on: {error}"))
}
