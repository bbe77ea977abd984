//! Checks for the kinds without state: answers depend neither on the instance nor on earlier calls.

use trainer_base::Fault;

use super::probe::{Probe, answer, answers, same, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::resources::{time, watch_memory};

pub struct Stateless<'a, I> {
    pub open: &'a dyn Fn() -> Result<I, Fault>,
    pub memory: fn(&I) -> usize,
    pub probes: Vec<Probe<'a, I>>,
}

impl<I> Stateless<'_, I> {
    /// `roam` is a call that differs each time, for the memory check alone.
    pub fn examine(&self, roam: Option<Probe<I>>, log: &mut CheckLog) {
        let (_quiet, first) = (silence(), std::cell::OnceCell::new());
        let first = || {
            let first = first.get_or_init(|| answers(&self.probes, (self.open)()?));
            first.as_deref().map_err(Clone::clone)
        };
        log.check(Check::Fresh, || self.in_fresh_instances(first()?));
        log.check(Check::Order, || self.backward(first()?));
        let round = |instance: &mut I| {
            roam.iter().chain(&self.probes).try_for_each(|probe| (probe.ask)(instance).map(drop))
        };
        log.check(Check::Memory, || {
            watch_memory((self.open)()?, self.memory, (round, self.probes.len()))
        });
        log.check(Check::Time, || time(self.open, &self.probes));
    }

    fn in_fresh_instances(&self, first: &[String]) -> CheckResult {
        for (probe, first) in self.probes.iter().zip(first) {
            let again = answer(&probe.ask, &mut (self.open)()?)?;
            same(probe, first, &again, "in a fresh instance")?;
        }
        Ok(format!("{} calls give the same answers in a fresh instance", first.len()))
    }

    fn backward(&self, first: &[String]) -> CheckResult {
        let mut instance = (self.open)()?;
        for (probe, first) in self.probes.iter().zip(first).rev() {
            same(probe, first, &answer(&probe.ask, &mut instance)?, "in another order")?;
            if let Some(otherwise) = &probe.otherwise {
                same(probe, first, &answer(otherwise, &mut instance)?, "in pieces")?;
            }
        }
        Ok(format!("{} calls give the same answers in reverse order", first.len()))
    }
}
