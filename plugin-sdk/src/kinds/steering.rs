//! The kinds that steer a run. Each has one instance, whose state is part of a checkpoint.

use crate::config::Table;
use crate::{
    Decision, Description, Epoch, EpochPlan, Evaluation, Group, Observation, Progress, Request,
    Result,
};

/// The order of an epoch's samples. Export it with [`sampler!`](crate::sampler).
pub trait Sampler: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// `data` describes the training set.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// Called before an epoch, and again after each request is served, until it answers
    /// [`Request::Begin`]. By default the epoch has every sample once.
    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        Ok(Request::Begin(EpochPlan::permutation(epoch)))
    }

    /// The index of the sample at `position` of the epoch.
    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64>;

    /// Takes the tensors that `prepare` asked for, between epochs, a micro-batch at a time.
    fn observe(&mut self, _observation: Observation) -> Result<()> {
        Ok(())
    }

    /// The state for a checkpoint; see [`state`](crate::state).
    fn save(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Takes back what `save` gave.
    fn restore(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// The learning rates of each step. Export it with [`scheduler!`](crate::scheduler).
pub trait Scheduler: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// `groups` are the groups of parameters, with the rates that the config gives them.
    fn open(config: Self::Config, groups: Vec<Group>) -> Result<Self>;

    /// Called once a step, in order: a rate for each group, or an end to the run.
    fn decide(&mut self, progress: &Progress) -> Result<Decision>;

    /// Takes each evaluation, before the next step is decided.
    fn observe(&mut self, _evaluation: &Evaluation) -> Result<()> {
        Ok(())
    }

    /// The state for a checkpoint; see [`state`](crate::state).
    fn save(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Takes back what `save` gave.
    fn restore(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }
}
