//! What losses, metrics, samplers and schedulers exchange with the host.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::data::unknown;
use crate::{Key, Named, Result, Tensor};

/// Which way a metric improves, for whatever looks for the best evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Better {
    /// As an accuracy.
    WhenHigher,
    /// As a loss or an error rate.
    WhenLower,
}

/// A part of what is minimised: `weight * total(name) / total(per)`, each total summed over the
/// whole batch first.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    /// The numerator, which is the one differentiated.
    pub name: String,
    /// Its factor in the sum of all terms.
    pub weight: f32,
    /// The denominator. Terms with the same one share a backward pass.
    pub per: String,
}

impl Term {
    /// As a `per`: the sum over the batch is not divided, as with `reduction="sum"`. The host
    /// supplies this total.
    pub const SUM: &str = "1";
    /// As a `per`: the loss is no sum over samples. It is then called once a step, with every
    /// micro-batch's outputs, and this term's total is its value. The host supplies the count.
    pub const WHOLE_BATCH: &str = "whole batch";

    /// Whether the host supplies the total of that name.
    pub fn is_supplied(total: &str) -> bool {
        [Self::SUM, Self::WHOLE_BATCH].contains(&total)
    }
}

/// A reported metric, `total(name) / total(per)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Ratio {
    /// The numerator, and the metric's name.
    pub name: String,
    /// The denominator.
    pub per: String,
    /// Which way it improves.
    pub better: Better,
}

impl Ratio {
    /// As a `name`: the mean negative log-likelihood. Its exponential is reported, as `perplexity`.
    pub const LOG_PERPLEXITY: &str = "log perplexity";
}

/// Where a loss is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The loss emits a graph, and runs on the device.
    Graph,
    /// The loss computes its value and gradient itself.
    Sandbox,
}

/// What a loss adds up.
#[derive(Clone, Debug, PartialEq)]
pub struct Objective {
    /// The export macros set it to match the loss's trait.
    pub form: Form,
    /// Their sum is minimised.
    pub terms: Vec<Term>,
    /// Reported beside the loss, with no effect on training.
    pub metrics: Vec<Ratio>,
    /// A sample's loss depends on the others in its micro-batch, so the config must set
    /// `micro_batch`.
    pub coupled: bool,
}

impl Objective {
    /// An objective with no terms yet.
    pub fn new(form: Form) -> Self {
        Self { form, terms: Vec::new(), metrics: Vec::new(), coupled: false }
    }

    /// Adds `weight * total(name) / total(per)` to what is minimised.
    #[must_use]
    pub fn term(mut self, name: &str, weight: f32, per: &str) -> Self {
        self.terms.push(Term { name: name.to_owned(), weight, per: per.to_owned() });
        self
    }

    /// Reports `total(name) / total(per)` as the metric `name`.
    #[must_use]
    pub fn metric(mut self, name: &str, per: &str, better: Better) -> Self {
        self.metrics.push(Ratio { name: name.to_owned(), per: per.to_owned(), better });
        self
    }

    /// Whether a term is per [`Term::WHOLE_BATCH`].
    pub fn is_whole_batch(&self) -> bool {
        self.terms.iter().any(|term| term.per == Term::WHOLE_BATCH)
    }

    /// Says that a sample's loss depends on the others in its micro-batch, as a contrastive one
    /// does.
    #[must_use]
    pub fn coupled(self) -> Self {
        Self { coupled: true, ..self }
    }
}

/// The gradient of a term's unweighted total with respect to a model output.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradient {
    /// The [`Term::name`] of the total.
    pub term: String,
    /// The name of the model's output.
    pub output: String,
    /// Float32, in the shape of that output.
    pub tensor: Tensor,
}

/// What a loss in sandbox form makes of one micro-batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LossValue {
    /// Sums over the micro-batch: one for each name and each `per` of the [`Objective`].
    pub totals: Named<f32>,
    /// They may be left out when the host does not want them.
    pub gradients: Vec<Gradient>,
    /// Tensors with a row a sample, for samplers.
    pub per_sample: Named<Tensor>,
}

impl LossValue {
    /// Adds a sum over the micro-batch, never a mean.
    #[must_use]
    pub fn total(mut self, name: &str, value: f32) -> Self {
        self.totals.push((name.to_owned(), value));
        self
    }

    /// Adds the gradient of total `term` with respect to the model's output `output`.
    #[must_use]
    pub fn gradient(mut self, term: &str, output: &str, tensor: Tensor) -> Self {
        self.gradients.push(Gradient { term: term.to_owned(), output: output.to_owned(), tensor });
        self
    }

    /// Adds a tensor that samplers may ask for. The standard losses give `sample_loss`.
    #[must_use]
    pub fn per_sample(mut self, name: &str, tensor: Tensor) -> Self {
        self.per_sample.push((name.to_owned(), tensor));
        self
    }
}

/// One metric of a whole evaluation, such as an accuracy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    /// What the log shows, and what a config or a scheduler asks for.
    pub name: String,
    /// Over all samples of the set.
    pub value: f64,
    /// Which way it improves.
    pub better: Better,
}

impl Figure {
    /// Takes the name as a `&str` or a `String`.
    pub fn new(name: impl Into<String>, value: f64, better: Better) -> Self {
        Self { name: name.into(), value, better }
    }
}

/// The outcome of one pass over the evaluated set, as a scheduler observes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    /// The number of steps done before it.
    pub step: u64,
    /// The number of epochs completed before it.
    pub epoch: u64,
    /// `loss`, and the metrics of the loss's objective and of each metric plugin.
    pub figures: Vec<Figure>,
}

impl Evaluation {
    /// The metric of that name, or an error that lists the names there are.
    pub fn figure(&self, name: &str) -> Result<&Figure> {
        let found = self.figures.iter().find(|figure| figure.name == name);
        found.ok_or_else(|| unknown(name, self.figures.iter().map(|figure| &figure.name)))
    }
}

/// Where the run stands before a step. `step` and `epoch` count what is done, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The steps done in the whole run.
    pub step: u64,
    /// The epochs that are complete.
    pub epoch: u64,
    /// The steps done in this epoch.
    pub step_in_epoch: u64,
    /// The length of this epoch. A sampler may give the next one another.
    pub steps_in_epoch: u64,
    /// The length of the run, if each epoch to come is as long as this one.
    pub planned_steps: u64,
}

/// A parameter group, and its learning rate in the config.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// As the config names it. The parameters in no other group are in `default`.
    pub name: String,
    /// The learning rate before any schedule.
    pub rate: f64,
}

/// A scheduler's answer before a step.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Take the step with these learning rates: one for each [`Group`], in their order.
    Rates(Vec<f64>),
    /// End the run before this step.
    Stop,
}

/// The epoch that is about to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    /// Counted from 0.
    pub number: u64,
    /// The training set's length now, which a rescan or a revision may have changed.
    pub dataset_length: u64,
    /// Each step takes this many positions, whatever the number of ranks.
    pub batch: usize,
    /// Follows from the seed and `number`.
    pub key: Key,
}

/// What a sampler promises about an epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochPlan {
    /// The number of positions, which may be more or fewer than the set has samples.
    pub length: u64,
    /// No index comes twice; the host checks it.
    pub distinct: bool,
    /// Per-sample tensors to gather while training, which `observe` gets when the epoch ends.
    pub observe: Vec<String>,
}

impl EpochPlan {
    /// Every sample once.
    pub fn permutation(epoch: &Epoch) -> Self {
        Self { length: epoch.dataset_length, distinct: true, observe: Vec::new() }
    }
}

/// The tensors that a sampler wants to see of some samples.
#[derive(Clone, Debug, PartialEq)]
pub struct Scoring {
    /// Samples of the training set.
    pub indices: Vec<u64>,
    /// Names of fields, of the model's outputs, or of the loss's per-sample outputs.
    pub tensors: Vec<String>,
}

/// What a sampler wants before an epoch.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Run these samples through the model in evaluation mode, and pass the tensors to `observe`.
    Score(Scoring),
    /// As `Score`, for fields as the dataset gives them: no transform runs, and no model.
    Read(Scoring),
    /// Pass these bytes to `revise` in every instance of the training set.
    Revise(Vec<u8>),
    /// Nothing more: start the epoch.
    Begin(EpochPlan),
}

/// How the training set differs from the one that the run began with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Revision {
    /// The index of the latest rescan.
    pub index: Option<Arc<Vec<u8>>>,
    /// The sampler's latest change.
    pub bytes: Option<Vec<u8>>,
    /// The length that every instance must have afterwards.
    pub length: u64,
}

/// Tensors with a row for each of `indices`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// The samples of one micro-batch, by their index in the training set.
    pub indices: Vec<u64>,
    /// Those that the sampler named in its [`Scoring`] or [`EpochPlan`].
    pub tensors: Named<Tensor>,
}
