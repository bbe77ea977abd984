//! The plugins that influence what happens next.

use std::sync::Arc;

use trainer_base::Fault;
use trainer_core::{Decision, Epoch, Evaluation, Figure, Observation, Progress, Request, Revision};

#[derive(Clone, Copy, Debug)]
pub enum ControlPlugin {
    Sampler,
    Scheduler,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PluginStates {
    pub sampler: Arc<[u8]>,
    pub scheduler: Arc<[u8]>,
}

/// The sampler, scheduler, metrics and training set, as the coordinator calls them. What each one
/// is asked, and in what order, does not depend on timing. A fault from here is final: the call has
/// already been retried.
pub trait ControlPlugins {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault>;
    /// Exactly `count` indices.
    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault>;
    fn observe_samples(&mut self, observation: &Arc<Observation>) -> Result<(), Fault>;
    /// Applies a sampler's change to the training set.
    fn revise(&mut self, change: Vec<u8>) -> Result<Arc<Revision>, Fault>;
    /// Before each epoch: the training set with any new files, if `rescan` is set and there are
    /// some.
    fn rescan(&mut self, epoch: u64) -> Result<Option<Arc<Revision>>, Fault>;
    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault>;
    fn observe_evaluation(&mut self, evaluation: &Evaluation) -> Result<(), Fault>;
    /// Takes one micro-batch's records, for each metric.
    fn fold(&mut self, records: Vec<Vec<String>>) -> Result<(), Fault>;
    fn metrics(&mut self) -> Result<Vec<Figure>, Fault>;
    /// Asked at every step.
    fn states(&mut self) -> Result<PluginStates, Fault>;
    /// Also resets the metric accumulators.
    fn rewind(&mut self, states: &PluginStates, revision: Option<&Arc<Revision>>);
    fn blame(&self, plugin: ControlPlugin, how: String) -> Fault;
}
