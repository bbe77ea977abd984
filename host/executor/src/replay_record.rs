//! What is kept of a fault, so that `trainer replay` can repeat the failed call.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::REPLAY_BYTES;
use trainer_base::{Fault, FaultKind};
use trainer_checkpoint::Origin;
use trainer_control::{FailedWork, Task};
use trainer_core::{Batch, Epoch, Evaluation, Mode, Observation, Progress};
use trainer_loader::Load;

use crate::plans::PlanKey;
use crate::run_spec::DATA_KEYS;

/// The first byte of the file. The rest is postcard, so a change to any type in it is a new format.
const FORMAT: u8 = 1;

#[derive(Serialize, Deserialize)]
pub enum Call {
    Load {
        set: usize,
        load: Load,
    },
    /// The model's graph, and the loss's.
    Build(PlanKey),
    Loss {
        batch: Batch,
        mode: Mode,
    },
    Records {
        metric: usize,
        batch: Batch,
    },
    /// The last of `asks`. `saved` and the earlier ones restore the plugin's state first.
    ControlPlugin {
        key: String,
        saved: Option<Arc<[u8]>>,
        asks: Vec<StatefulCall>,
    },
    /// For a fault that cannot be traced to a single call.
    Work(FailedWork),
    /// What a lost rank's loaders were loading, by dataset; then its current work.
    Lost {
        loads: Vec<(usize, Load)>,
        failed_work: Option<FailedWork>,
    },
}

impl Call {
    pub fn encode(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(self).ok().filter(|bytes| bytes.len() <= REPLAY_BYTES)
    }

    /// Whether replaying it uses the plugin of the table with that key.
    pub fn uses(&self, table: &str) -> bool {
        let of_set = |set: usize| DATA_KEYS.get(set).is_some_and(|key| table.starts_with(key));
        let of_work = |FailedWork { order, .. }: &FailedWork| {
            let has_metrics = order.task == Task::Evaluate && table.starts_with("metrics");
            of_set(order.task.set()) || matches!(table, "model" | "loss") || has_metrics
        };
        match self {
            Self::Load { set, .. } => of_set(*set),
            Self::Build(_) | Self::Loss { .. } => matches!(table, "model" | "loss"),
            Self::Records { metric, .. } => table == format!("metrics.{metric}"),
            Self::ControlPlugin { key, .. } => table == key,
            Self::Work(failed_work) => of_work(failed_work),
            Self::Lost { loads, failed_work } => {
                loads.iter().any(|&(set, _)| of_set(set))
                    || failed_work.as_ref().is_some_and(of_work)
            }
        }
    }

    pub fn attach_to(&self, mut fault: Fault) -> Fault {
        fault.call = self.encode();
        fault
    }
}

pub struct ReplayRecord {
    pub origin: Origin,
    /// The fault, as it was reported.
    pub report: String,
    pub was_not_finite: bool,
    pub call: Call,
}

impl ReplayRecord {
    /// `call` is from [`Call::encode`].
    pub fn encode(origin: &Origin, fault: &Fault, call: &[u8]) -> Option<Vec<u8>> {
        let was_not_finite = fault.kind == FaultKind::NonFinite;
        postcard::to_stdvec(&(FORMAT, origin, fault.to_string(), was_not_finite, call)).ok()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let damaged = |_| "its record is damaged".to_owned();
        match bytes.first() {
            Some(&FORMAT) | None => {}
            Some(other) => {
                return Err(format!(
                    "its record has format {other}, and this trainer reads {FORMAT}"
                ));
            }
        }
        let (_, origin, report, was_not_finite, call): (u8, _, _, _, &[u8]) =
            postcard::from_bytes(bytes).map_err(damaged)?;
        Ok(Self {
            origin,
            report,
            was_not_finite,
            call: postcard::from_bytes(call).map_err(damaged)?,
        })
    }
}

/// A call to a sampler, a scheduler, or a metric's accumulator.
#[derive(Clone, Serialize, Deserialize)]
pub enum StatefulCall {
    Save,
    Prepare(Epoch),
    Page(Epoch, u64, usize),
    ObserveSamples(Arc<Observation>),
    Decide(Progress),
    ObserveEvaluation(Evaluation),
    Fold(Arc<[String]>),
    Finish,
}

impl StatefulCall {
    /// Its approximate size in a journal.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::ObserveSamples(seen) => seen.tensors.iter().map(|(_, it)| it.bytes()).sum(),
                Self::Fold(records) => records.iter().map(|it| size_of_val(it) + it.len()).sum(),
                _ => 0,
            }
    }
}
