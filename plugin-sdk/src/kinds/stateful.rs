//! Samplers and schedulers. Each has one instance, whose state is part of a checkpoint.

use crate::config::Table;
use crate::{
    Decision, Description, Epoch, EpochPlan, Evaluation, Group, Observation, Progress, Request,
    Result,
};

/// The order of an epoch's samples. Export it with [`sampler!`](crate::sampler).
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::epoch;
///
/// /// A curriculum: the first epoch is in the set's own order, and the rest are shuffled.
/// struct EasyFirst;
///
/// impl Sampler for EasyFirst {
///     type Config = ();
///
///     fn open(_config: (), _data: &Description) -> Result<Self> {
///         Ok(Self)
///     }
///
///     fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
///         match epoch.number {
///             0 => Ok(position),
///             _ => Ok(epoch.key.permute(epoch.dataset_length, position)),
///         }
///     }
/// }
///
/// sampler!(EasyFirst);
///
/// let start = |number| [0, 1, 2].map(|position| EasyFirst.index(&epoch(number, 100), position));
/// assert_eq!(start(0), [Ok(0), Ok(1), Ok(2)]);
/// assert_ne!(start(1), start(0));
/// ```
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
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::progress;
///
/// /// Each learning rate decays with the inverse square root of the step.
/// struct InverseRoot(Vec<Group>);
///
/// impl Scheduler for InverseRoot {
///     type Config = ();
///
///     fn open(_config: (), groups: Vec<Group>) -> Result<Self> {
///         Ok(Self(groups))
///     }
///
///     fn decide(&mut self, progress: &Progress) -> Result<Decision> {
///         let root = (progress.step as f64 + 1.0).sqrt();
///         Ok(Decision::Rates(self.0.iter().map(|group| group.rate / root).collect()))
///     }
/// }
///
/// scheduler!(InverseRoot);
///
/// let mut scheduler = InverseRoot::open((), vec![Group { name: "default".into(), rate: 0.1 }])?;
/// assert_eq!(scheduler.decide(&progress(3, 10, 100))?, Decision::Rates(vec![0.05]));
/// # Result::<()>::Ok(())
/// ```
pub trait Scheduler: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// `groups` are the parameter groups, with their learning rates from the config.
    fn open(config: Self::Config, groups: Vec<Group>) -> Result<Self>;

    /// Called once a step, in order: a learning rate for each group, or an end to the run.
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
