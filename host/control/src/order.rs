//! What the coordinator and a rank say to each other.
//!
//! A generation is one set of ranks that all-reduce together. It begins with [`Command::Join`], and
//! any fault ends it with [`Command::Halt`]. Messages about an older one are ignored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_base::memory::Usage;
use trainer_core::{Observation, Revision};

use crate::{EVALUATION_SET, TRAINING_SET};

/// Names a copy of a device's state, which the driver keeps.
pub type StateId = u64;

/// The state before the first step, which the driver makes again when it is named.
pub const INITIAL_WEIGHTS: StateId = StateId::MAX;

/// What must be identical on every rank, by name.
pub type RankFacts = BTreeMap<String, String>;

/// Which state a rank or a copy holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateDigest {
    pub step: u64,
    /// Of the weights and buffers.
    pub variables: u128,
    /// Of the optimizer's state. Those of a sharded run's ranks add up to that of the whole.
    pub optimizer: u128,
    /// Whether all the parameters are finite.
    pub finite: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Drop all orders, and answer with [`Report::Halted`].
    Halt {
        generation: u64,
        /// Whether the answer has the state's digest, which takes a pass over all of it.
        digests: bool,
    },
    /// Copy the state, and answer with [`Report::Handed`].
    HandOver {
        into: StateId,
    },
    Join(Membership),
    Order(Order),
}

impl Command {
    /// The copy that the rank will read or write.
    pub fn state(&self) -> Option<StateId> {
        match self {
            Self::Halt { .. } => None,
            Self::HandOver { into } => Some(*into),
            Self::Join(membership) => membership.restore.map(|(id, _)| id),
            Self::Order(Order { task: Task::Verify { hand_over }, .. }) => *hand_over,
            Self::Order(Order { task: Task::Restore { from, .. }, .. }) => Some(*from),
            Self::Order(Order { task: Task::Probe { .. }, .. }) => Some(INITIAL_WEIGHTS),
            Self::Order(_) => None,
        }
    }

    /// Whether it writes that copy.
    pub fn hands_over(&self) -> bool {
        matches!(self, Self::HandOver { .. } | Self::Order(Order { task: Task::Verify { .. }, .. }))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub generation: u64,
    /// The ranks, in the order in which a batch is assigned to them.
    pub members: Vec<usize>,
    /// The state to take first, for a rank that does not have it. One that is given none gets it by its
    /// first order.
    pub restore: Option<(StateId, StateDigest)>,
    pub revision: Option<Arc<Revision>>,
}

/// A rank carries out its orders one by one, and reports each as [`Report::Done`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub generation: u64,
    /// From 0 in each generation.
    pub number: u64,
    pub task: Task,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Compute, all-reduce and update, with a learning rate for each parameter group, and then one
    /// minus each moving average's decay. Frozen groups get no gradient.
    Train { step: u64, rates: Vec<f64>, frozen: Vec<usize>, observe: Vec<String> },
    /// Count a step as done, and change nothing.
    Skip { step: u64 },
    /// The loss and the metrics' records, on the evaluation set.
    Evaluate,
    /// Named per-sample tensors, on the training set.
    Score { tensors: Vec<String> },
    /// Likewise, but only fields, as the dataset gives them.
    Read { tensors: Vec<String> },
    /// The metrics' records and named outputs, on the evaluation set, which needs no labels for it.
    Predict { tensors: Vec<String> },
    /// Later orders see the training set with this revision.
    Revise(Arc<Revision>),
    /// Report the state's digest. One rank also copies the state, or each its shard of it.
    Verify { hand_over: Option<StateId> },
    /// Take the state that the other members have copied, while they compute the next step.
    Restore { from: StateId, state_digest: StateDigest },
    /// Find the samples of a step that are non-finite on their own, even with [`INITIAL_WEIGHTS`].
    /// Change nothing, and take no later order.
    Probe { step: u64, rates: Vec<f64>, frozen: Vec<usize> },
}

impl Task {
    pub fn step(&self) -> Option<u64> {
        match *self {
            Self::Train { step, .. } | Self::Skip { step } => Some(step),
            _ => None,
        }
    }

    /// The dataset that its samples come from.
    pub fn set(&self) -> usize {
        match self {
            Self::Evaluate | Self::Predict { .. } => EVALUATION_SET,
            _ => TRAINING_SET,
        }
    }

    /// Whether a rank with micro-batches reports [`Report::Gathered`].
    pub fn gathers(&self) -> bool {
        match self {
            Self::Train { observe, .. } => !observe.is_empty(),
            Self::Evaluate | Self::Score { .. } | Self::Read { .. } | Self::Predict { .. } => true,
            Self::Skip { .. }
            | Self::Revise(_)
            | Self::Verify { .. }
            | Self::Restore { .. }
            | Self::Probe { .. } => false,
        }
    }
}

/// One rank's part of a batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub epoch: u64,
    /// The micro-batches of the whole batch.
    #[serde(with = "as_edges")]
    pub leaves: usize,
    /// The members that get none of them, by their places, in order.
    #[serde(default)]
    pub idle: Vec<usize>,
    pub micro_batches: Vec<MicroBatch>,
}

/// A replay record has the count as a list that ends with it.
mod as_edges {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(leaves: &usize, to: S) -> Result<S::Ok, S::Error> {
        [0, *leaves][..].serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
        Ok(Vec::deserialize(from)?.pop().unwrap_or(0))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MicroBatch {
    /// Its position in the batch, and so in the summation tree.
    pub leaf: usize,
    /// The position of its first sample in the epoch or pass.
    pub position: u64,
    /// A sample's index, or a hole where one is skipped.
    pub places: Vec<Option<u64>>,
}

impl MicroBatch {
    pub fn indices(&self) -> impl Iterator<Item = u64> {
        self.places.iter().flatten().copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Starting,
    Idle,
    Loading,
    Computing,
    /// Waiting for peers, so not the one to blame while it keeps looking for them.
    Reducing,
    Updating,
    Copying,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Idle => "idle",
            Self::Loading => "loading",
            Self::Computing => "computing",
            Self::Reducing => "reducing",
            Self::Updating => "updating",
            Self::Copying => "copying its state",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Ready(RankFacts),
    Heartbeat {
        phase: Phase,
        /// Changes whenever the rank gets something done.
        progress: u64,
        /// Changes while it waits for peers.
        waiting: u64,
        memory: Usage,
    },
    Joined,
    /// In a step this comes before the all-reduce, so that it outlives a rank that dies there.
    Gathered {
        generation: u64,
        number: u64,
        passes: Vec<Pass>,
    },
    Done {
        generation: u64,
        number: u64,
        outcome: Outcome,
    },
    /// The order or the join failed. The rank keeps its state, and waits for a halt.
    Failed {
        generation: u64,
        number: Option<u64>,
        fault: Fault,
    },
    Halted {
        generation: u64,
        /// The generation that it last joined.
        joined: Option<u64>,
        /// The steps that its state has been through, if it has one.
        step: Option<u64>,
        state_digest: Option<StateDigest>,
        /// The ranks that it was waiting for.
        awaited: Vec<usize>,
    },
    Handed {
        into: StateId,
        state_digest: StateDigest,
    },
    /// The process cannot go on.
    Broken(Fault),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// After a training step: the loss's totals over the whole batch.
    pub totals: Vec<f32>,
    pub gradient_norm: f64,
    /// After a verification.
    pub state_digest: Option<StateDigest>,
    /// After a probe: a fault for each sample that it has found, and whether any passed.
    pub not_finite: Vec<Fault>,
    pub has_finite_sample: bool,
    /// The time spent on it, by loader threads too. No waiting counts.
    pub busy: Duration,
}

/// The results of one micro-batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// The loss's totals, in evaluation.
    pub totals: Vec<f32>,
    /// For each metric, one record per sample.
    pub records: Vec<Vec<String>>,
    pub observation: Option<Observation>,
    pub confusion: Confusion,
}

/// Counts by true and predicted class, in an evaluation of a classifier.
pub type Confusion = BTreeMap<[usize; 2], u64>;
