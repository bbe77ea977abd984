//! Checks that memory stays flat, and that calls end.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use trainer_base::Fault;

use super::probe::Probe;
use super::report::CheckResult;
use crate::failure::Failure;

/// The first stretch of the memory check ends at either of these.
const WARM_UP_CALLS: usize = 2000;
const WARM_UP_TIME: Duration = Duration::from_millis(100);
/// These tell nothing: a cache may still be filling, or a small leak using up the heap's spare room.
const SETTLING_STRETCHES: usize = 2;
/// Then a leak grows memory in each of this many, or by this much in one.
const GROWING_STRETCHES: usize = 4;
const PLAIN_LEAK: usize = 64 << 20;

/// Each stretch is as long as all before it, so a list that doubles its room grows in each.
pub fn watch_memory<I>(
    mut instance: I,
    memory: fn(&I) -> usize,
    (round, calls_a_round): (impl Fn(&mut I) -> Result<(), Fault>, usize),
) -> CheckResult {
    let (began, mut rounds) = (Instant::now(), 0);
    let calls = |rounds| rounds * calls_a_round;
    while rounds == 0 || calls(rounds) < WARM_UP_CALLS && began.elapsed() < WARM_UP_TIME {
        round(&mut instance)?;
        rounds += 1;
    }
    let warm = memory(&instance);
    for stretch in 0..SETTLING_STRETCHES + GROWING_STRETCHES {
        let before = memory(&instance);
        (0..rounds).try_for_each(|_| round(&mut instance))?;
        rounds *= 2;
        let growth = memory(&instance) - before;
        match growth {
            _ if stretch < SETTLING_STRETCHES => {}
            0 => {
                return Ok(format!("steady at {} after {} calls", size(before), calls(rounds)));
            }
            PLAIN_LEAK.. => break,
            _ => {}
        }
    }
    let (from, to, calls) = (size(warm), size(memory(&instance)), calls(rounds));
    Err(Failure::Wrong(format!("it keeps growing: from {from} to {to} in {calls} calls")))
}

/// It fails by `limits.plugin_call`, in whichever check meets that. Here it is only measured.
pub fn time<I>(open: &dyn Fn() -> Result<I, Fault>, probes: &[Probe<I>]) -> CheckResult {
    let (mut opening, mut best) = (Duration::MAX, vec![Duration::MAX; probes.len()]);
    for _ in 0..2 {
        let began = Instant::now();
        let mut instance = open()?;
        opening = began.elapsed().min(opening);
        for (probe, best) in probes.iter().zip(&mut best) {
            let began = Instant::now();
            (probe.ask)(&mut instance)?;
            *best = began.elapsed().min(*best);
        }
    }
    let slowest = best.into_iter().zip(probes).max_by_key(|(time, _)| *time);
    let (time, probe) = slowest.ok_or(Failure::Skip("there is no call to time"))?;
    Ok(format!("{opening:.1?} to open; the slowest call, {}, takes {time:.1?}", probe.title))
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}
