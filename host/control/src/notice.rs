//! What the coordinator tells the driver to record.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_core::{Evaluation, Figure, Revision};

use crate::{BadSample, Confusion, Order};

/// Something that has happened in the run.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Step(Step),
    Evaluated {
        evaluation: Evaluation,
        samples: u64,
        /// Samples that are skipped, and so not among `samples`.
        skipped: u64,
        confusion: Confusion,
    },
    Scored {
        samples: usize,
    },
    Revised {
        length: u64,
    },
    /// The metric has not improved in so many evaluations.
    StoppedEarly {
        metric: String,
        evaluations: usize,
    },
    /// The work that first skipped this sample has committed.
    SampleSkipped(BadSample),
    /// A new process has the state, and has all-reduced with its peers.
    Joined {
        rank: usize,
    },
    Fault {
        fault: Fault,
        failed_work: Option<FailedWork>,
        ends_run: bool,
    },
    /// Work has committed since the faults so far.
    Recovered,
    /// The steps after this one are undone.
    RolledBack {
        step: u64,
    },
    Warning {
        rank: usize,
        message: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub step: u64,
    /// From 1, as `step` is.
    pub epoch: u64,
    pub planned_steps: u64,
    pub samples: usize,
    /// It was not finite, and changed nothing. Its loss and norm are NaN.
    pub skipped: bool,
    pub loss: f64,
    pub rates: Vec<f64>,
    /// Of each moving average.
    pub decays: Vec<f64>,
    pub gradient_norm: f64,
    pub figures: Vec<Figure>,
    /// Each rank that took part, and how many micro-batches it computed.
    pub computed: Vec<(usize, usize)>,
}

/// The work that failed, as an order for a single rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedWork {
    pub order: Order,
    pub steps_before: u64,
    pub revision: Option<Arc<Revision>>,
}
