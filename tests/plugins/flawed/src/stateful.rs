use trainer_sdk::prelude::*;

use crate::{Flaw, Flawed};

/// The state is `size`: the epochs prepared, or the evaluations seen.
impl Flawed {
    fn turns(&self) -> u64 {
        let saves = if self.flaw == Flaw::SaveCounts { self.history.borrow().len() } else { 0 };
        self.size.unwrap_or(0) + saves as u64
    }

    fn saved(&self) -> Result<Vec<u8>> {
        let saved = state::save(&if self.flaw == Flaw::Forgets { 0 } else { self.turns() });
        self.history.borrow_mut().extend((self.flaw == Flaw::SaveCounts).then_some(0));
        saved
    }

    fn restored(&mut self, saved: &[u8]) -> Result<()> {
        ensure!(self.flaw != Flaw::Unrestorable, "the state is too short");
        state::restore(saved).map(|turns| self.size = Some(turns))
    }
}

impl Sampler for Flawed {
    type Config = Self;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        config.opened()
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        self.size = Some(self.size.unwrap_or(0) + 1);
        Ok(Request::Begin(EpochPlan::permutation(epoch)))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let index = (position + self.turns() + self.call() as u64 * 2) % epoch.dataset_length;
        Ok(match self.flaw {
            Flaw::OutOfRange => index + 1,
            Flaw::Repeats if epoch.number == 2 => index.max(1),
            _ => index,
        })
    }

    fn save(&self) -> Result<Vec<u8>> {
        self.saved()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.restored(saved)
    }
}

impl Scheduler for Flawed {
    type Config = Self;

    fn open(config: Self, groups: Vec<Group>) -> Result<Self> {
        Self { groups, ..config }.opened()
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let left = (progress.planned_steps - progress.step - 1) as f64;
        let rate = match self.flaw {
            Flaw::NotFinite => 1.0 / left,
            Flaw::Negative => left - 1.0,
            Flaw::Fades => f64::from(progress.epoch == 0),
            _ => 1.0 / (1 + self.turns()) as f64 + f64::from(self.call()),
        };
        Ok(Decision::Rates(self.groups.iter().map(|group| rate * group.rate).collect()))
    }

    fn observe(&mut self, _evaluation: &Evaluation) -> Result<()> {
        self.size = Some(self.size.unwrap_or(0) + 1);
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        self.saved()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.restored(saved)
    }
}
