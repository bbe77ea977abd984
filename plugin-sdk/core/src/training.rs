//! What losses, metrics, samplers and schedulers exchange with the host.
//! `wit/types.wit` gives each field's meaning.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::data::unknown;
use crate::{Key, Named, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Better {
    WhenHigher,
    WhenLower,
}

/// `weight * total(name) / total(per)`, each total summed over the whole batch first.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub name: String,
    pub weight: f32,
    pub per: String,
}

/// A reported figure, `total(name) / total(per)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Ratio {
    pub name: String,
    pub per: String,
    pub better: Better,
}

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
    pub form: Form,
    pub terms: Vec<Term>,
    pub metrics: Vec<Ratio>,
    /// A sample's loss depends on the others in its micro-batch.
    pub coupled: bool,
}

impl Objective {
    pub fn new(form: Form) -> Self {
        Self { form, terms: Vec::new(), metrics: Vec::new(), coupled: false }
    }

    #[must_use]
    pub fn term(mut self, name: &str, weight: f32, per: &str) -> Self {
        self.terms.push(Term { name: name.to_owned(), weight, per: per.to_owned() });
        self
    }

    #[must_use]
    pub fn metric(mut self, name: &str, per: &str, better: Better) -> Self {
        self.metrics.push(Ratio { name: name.to_owned(), per: per.to_owned(), better });
        self
    }

    #[must_use]
    pub fn coupled(self) -> Self {
        Self { coupled: true, ..self }
    }
}

/// The gradient of a term's unweighted total with respect to a model output.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradient {
    pub term: String,
    pub output: String,
    pub tensor: Tensor,
}

/// What a loss in sandbox form makes of one micro-batch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LossValue {
    pub totals: Named<f32>,
    pub gradients: Vec<Gradient>,
    pub per_sample: Named<Tensor>,
}

impl LossValue {
    #[must_use]
    pub fn total(mut self, name: &str, value: f32) -> Self {
        self.totals.push((name.to_owned(), value));
        self
    }

    #[must_use]
    pub fn gradient(mut self, term: &str, output: &str, tensor: Tensor) -> Self {
        self.gradients.push(Gradient { term: term.to_owned(), output: output.to_owned(), tensor });
        self
    }

    #[must_use]
    pub fn per_sample(mut self, name: &str, tensor: Tensor) -> Self {
        self.per_sample.push((name.to_owned(), tensor));
        self
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub value: f64,
    pub better: Better,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, better: Better) -> Self {
        Self { name: name.into(), value, better }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: u64,
    pub epoch: u64,
    pub figures: Vec<Figure>,
}

impl Evaluation {
    /// The figure of that name, or an error that lists the names there are.
    pub fn figure(&self, name: &str) -> Result<&Figure> {
        let found = self.figures.iter().find(|figure| figure.name == name);
        found.ok_or_else(|| unknown(name, self.figures.iter().map(|figure| &figure.name)))
    }
}

/// Where the run stands before a step. `step` and `epoch` count what is done, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub epoch: u64,
    pub step_in_epoch: u64,
    pub steps_in_epoch: u64,
    pub planned_steps: u64,
}

/// A group of parameters, and the rate that the config gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    pub rate: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Rates(Vec<f64>),
    Stop,
}

/// The epoch that is about to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    pub number: u64,
    pub dataset_length: u64,
    /// Each step takes this many positions.
    pub batch: usize,
    pub key: Key,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochPlan {
    pub length: u64,
    /// No index comes twice; the host checks it.
    pub distinct: bool,
    /// Per-sample tensors to gather while training.
    pub observe: Vec<String>,
}

impl EpochPlan {
    /// Every sample once.
    pub fn permutation(epoch: &Epoch) -> Self {
        Self { length: epoch.dataset_length, distinct: true, observe: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scoring {
    pub indices: Vec<u64>,
    pub tensors: Vec<String>,
}

/// What a sampler wants before an epoch.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Score(Scoring),
    Read(Scoring),
    Revise(Vec<u8>),
    Begin(EpochPlan),
}

/// How the training set differs from the one that the run began with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub indices: Vec<u64>,
    pub tensors: Named<Tensor>,
}
