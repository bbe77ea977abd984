//! Checks for samplers and schedulers: their state survives a save and a restore at any point.

use trainer_base::Fault;
use trainer_core::Key;

use super::probe::{Probe, answer, answers, same, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::resources::{time, watch_memory};

/// In a longer run, state is saved before about this many calls, chosen at random.
const SAVES: f32 = 400.0;
/// The calls that are repeated to watch memory and time.
const REPEATED: usize = 300;

pub struct Stateful<'a, I> {
    pub open: &'a dyn Fn() -> Result<I, Fault>,
    pub memory: fn(&I) -> usize,
    pub save: fn(&mut I) -> Result<Vec<u8>, Fault>,
    pub restore: fn(&mut I, &[u8]) -> Result<(), Fault>,
    /// The calls of each run, in order. There is at least one.
    pub runs: Vec<Vec<Probe<'a, I>>>,
}

impl<I> Stateful<'_, I> {
    pub fn examine(&self, log: &mut CheckLog) {
        let (_quiet, first) = (silence(), std::cell::OnceCell::new());
        let first = || {
            let of_each = || self.runs.iter().map(|run| answers(run, (self.open)()?)).collect();
            let first: &Result<Vec<_>, Fault> = first.get_or_init(of_each);
            first.as_deref().map_err(Clone::clone)
        };
        log.check(Check::State, || self.in_relay(first()?));
        log.check(Check::Order, || self.with_saves(first()?));
        let repeated = &self.runs[0][..self.runs[0].len().min(REPEATED)];
        log.check(Check::Memory, || {
            let mut instance = (self.open)()?;
            let start = (self.save)(&mut instance)?;
            let round = |instance: &mut I| {
                (self.restore)(instance, &start)?;
                repeated.iter().try_for_each(|probe| (probe.ask)(instance).map(drop))
            };
            watch_memory(instance, self.memory, (round, repeated.len()))
        });
        log.check(Check::Time, || time(self.open, repeated));
    }

    fn in_relay(&self, first: &[Vec<String>]) -> CheckResult {
        let mut relays = 0;
        for (run, first) in self.runs.iter().zip(first) {
            let mut instance = (self.open)()?;
            for (nth, (probe, first)) in run.iter().zip(first).enumerate() {
                if saves_before(nth, run.len()) {
                    let saved = (self.save)(&mut instance)?;
                    (instance, relays) = ((self.open)()?, relays + 1);
                    (self.restore)(&mut instance, &saved)?;
                }
                let again = answer(&probe.ask, &mut instance)?;
                same(probe, first, &again, "after a save, and a restore in a fresh instance,")?;
            }
        }
        Ok(format!("handed to a fresh instance {relays} times, all through the run"))
    }

    /// A run saves when the clock says so, and asks for pages as it has room.
    fn with_saves(&self, first: &[Vec<String>]) -> CheckResult {
        for (run, first) in self.runs.iter().zip(first) {
            let mut instance = (self.open)()?;
            for (nth, (probe, first)) in run.iter().zip(first).enumerate() {
                let mut ask = &probe.ask;
                if saves_before(nth, run.len()) {
                    (self.save)(&mut instance)?;
                    ask = probe.otherwise.as_ref().unwrap_or(ask);
                }
                let again = answer(ask, &mut instance)?;
                same(
                    probe,
                    first,
                    &again,
                    "with saves between calls, and pages split differently,",
                )?;
            }
        }
        let calls: usize = first.iter().map(Vec::len).sum();
        Ok(format!("{calls} calls give the same answers with saves between them"))
    }
}

/// Not at a stride, which might fall in step with the epochs.
fn saves_before(call: usize, calls: usize) -> bool {
    Key(0).uniform(call as u64) * (calls as f32) < SAVES
}
