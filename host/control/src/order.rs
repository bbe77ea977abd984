//! What the coordinator and a rank say to each other.

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_core::Observation;

/// A rank carries out its orders one by one, and reports each as [`Report::Done`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// The membership that it was made for. Reports on an older one are ignored.
    pub generation: u64,
    pub number: u64,
    pub task: Task,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Compute, reduce and update, with a rate for each parameter group.
    Train { step: u64, rates: Vec<f64>, observe: Vec<String> },
    /// The loss and the metrics' records, on the evaluation set.
    Evaluate,
    /// Named per-sample tensors, on the training set.
    Score { tensors: Vec<String> },
    /// The metrics' records alone, on the evaluation set, which needs no labels for it.
    Predict,
    /// Later orders see the training set so revised, and of this length.
    Revise { bytes: Vec<u8>, length: u64 },
    /// Report a digest of the state. One rank also hands the state over.
    Export { hand_over: bool },
}

/// One rank's part of a batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub epoch: u64,
    /// Rank `r` holds the batch's micro-batches `edges[r]..edges[r + 1]`.
    pub edges: Vec<usize>,
    pub micro_batches: Vec<MicroBatch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MicroBatch {
    /// Its place in the batch, and so in the tree of sums.
    pub leaf: usize,
    /// Where its first sample stands in the epoch or pass.
    pub position: u64,
    pub indices: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Starting,
    Idle,
    Loading,
    Computing,
    /// Waiting for peers, so never the one to blame.
    Reducing,
    Updating,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Ready,
    /// `progress` changes whenever the rank gets something done.
    Heartbeat {
        phase: Phase,
        progress: u64,
    },
    Done {
        generation: u64,
        number: u64,
        outcome: Outcome,
    },
    Failed(Fault),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// One for each micro-batch that the rank computed.
    pub passes: Vec<Pass>,
    /// After a training step: the loss's totals over the whole batch.
    pub totals: Vec<f32>,
    pub gradient_norm: f64,
    /// After an export.
    pub digest: Vec<u8>,
}

/// What came of one micro-batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// The loss's totals, in evaluation.
    pub totals: Vec<f32>,
    /// For each metric, a record a sample.
    pub records: Vec<Vec<String>>,
    pub observation: Option<Observation>,
}
