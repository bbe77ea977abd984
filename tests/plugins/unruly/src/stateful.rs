//! The kinds with state. Each changes it before it misbehaves, so a call that is lost or counted
//! twice shows in the result.

use trainer_sdk::prelude::*;

use crate::{Act, Method, Unruly};

#[derive(Default, Serialize, Deserialize)]
pub struct Memory {
    /// Epochs prepared, or steps decided.
    turns: u64,
    /// A hash of the outputs observed, in order.
    digest: u64,
    /// The sum of the evaluations' losses.
    losses: f64,
}

impl Unruly {
    fn save_memory(&self) -> Result<Vec<u8>> {
        self.act(Method::Save, &[self.memory.turns])?;
        if self.adapts && !self.forgets { state::save(&self.memory) } else { Ok(Vec::new()) }
    }

    fn restore_memory(&mut self, saved: &[u8]) -> Result<()> {
        if self.adapts && !saved.is_empty() {
            self.memory = state::restore(saved)?;
        }
        Ok(())
    }
}

/// `at` is a position, counted through all epochs. The first epoch is always in dataset order.
impl Sampler for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        self.memory.turns += 1;
        self.act(Method::Prepare, &[epoch.number])?;
        let wanted = ["input", "output"].into_iter().filter(|_| self.adapts || self.tells);
        let observe = wanted.map(str::to_owned).collect();
        Ok(Request::Begin(EpochPlan { observe, ..EpochPlan::permutation(epoch) }))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let (length, Memory { turns, digest, .. }) = (epoch.dataset_length, &self.memory);
        let shift = if self.adapts { digest % length + turns - 1 } else { 0 };
        Ok(match self.act(Method::Main, &[epoch.number * length + position])? {
            Act::Lie => length,
            Act::Repeat => 0,
            _ => (position + shift) % length,
        })
    }

    fn observe(&mut self, seen: Observation) -> Result<()> {
        for output in find(&seen.tensors, "output")?.values::<f32>()? {
            self.memory.digest = Key(self.memory.digest).bits(output.to_bits().into());
        }
        self.act(Method::Observe, &seen.indices)?;
        self.tell(find(&seen.tensors, "input")?)
    }

    fn save(&self) -> Result<Vec<u8>> {
        self.save_memory()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.restore_memory(saved)
    }
}

/// `at` counts the steps that are done.
impl Scheduler for Unruly {
    type Config = Self;

    fn open(config: Self, _: Vec<Group>) -> Result<Self> {
        Ok(config)
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        self.memory.turns += 1;
        let brake = if self.adapts { self.memory.turns as f64 + self.memory.losses } else { 1.0 };
        Ok(Decision::Rates(vec![match self.act(Method::Main, &[progress.step])? {
            Act::Lie => f64::NAN,
            Act::Negate => -0.5,
            _ => self.rate.unwrap_or(1e-5) / brake,
        }]))
    }

    fn observe(&mut self, evaluation: &Evaluation) -> Result<()> {
        self.memory.losses += evaluation.figures[0].value;
        self.act(Method::Observe, &[evaluation.step]).map(drop)
    }

    fn save(&self) -> Result<Vec<u8>> {
        self.save_memory()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.restore_memory(saved)
    }
}
