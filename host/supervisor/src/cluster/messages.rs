//! What the coordinator and an agent say to each other.

use serde::{Deserialize, Serialize};
use trainer_base::thread_status::ThreadSnapshot;
use trainer_control::{Command, StateId};
use trainer_graph::StoredTypes;

use super::Fingerprint;
use crate::local_ranks::{Delivery, Placement};

/// One process of a rank. Messages from an earlier one may still be on their way.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub rank: usize,
    pub serial: u64,
}

/// It must stay first and unchanged, so that a different release can be told of the mismatch.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub node: usize,
    pub ranks: usize,
    pub host: String,
    pub fingerprint: Fingerprint,
}

#[derive(Serialize, Deserialize)]
pub enum ToCoordinator {
    Hello(Hello),
    Started {
        process_id: ProcessId,
        pid: Option<u32>,
    },
    Said {
        process_id: ProcessId,
        delivery: Delivery,
    },
    /// What each of its threads is doing.
    ThreadStatuses {
        process_id: ProcessId,
        thread_snapshots: Vec<ThreadSnapshot>,
    },
    /// A piece of a copy of the state has come.
    Receiving,
    /// It has been told to stop.
    Leaving,
}

#[derive(Serialize, Deserialize)]
pub enum ToAgent {
    ExitReason(ExitReason),
    /// The number of its first rank, and an id that tells this coordinator's ranks from an earlier
    /// one's.
    Welcome {
        first_rank: usize,
        session: String,
    },
    /// Of the frozen tensors, which it has just been sent.
    StoredTypes(StoredTypes),
    Start(ProcessId),
    Kill {
        rank: usize,
    },
    Send {
        rank: usize,
        command: Command,
        placement: Option<Placement>,
    },
    /// Some rank of the job is making progress.
    Pulse,
    /// Of the copies that it holds, these are still needed.
    Keep(Vec<StateId>),
    /// The whole run is stopping, so its ranks should stay until that is done.
    Stopping,
}

/// Why an agent's work is over.
#[derive(Clone, Serialize, Deserialize)]
pub enum ExitReason {
    Refused(String),
    Finished,
    Stopped { signal: u8 },
    Failed(String),
}

impl ExitReason {
    /// The coordinator's own ending, as the other machines should report it.
    #[must_use]
    pub fn for_agents(&self) -> Self {
        match self {
            Self::Refused(why) => Self::Refused(format!("the coordinator cannot start: {why}")),
            Self::Failed(why) => {
                Self::Failed(format!("the run has failed on the coordinator: {why}"))
            }
            other => other.clone(),
        }
    }
}
