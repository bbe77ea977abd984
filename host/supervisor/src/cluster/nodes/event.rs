//! What the other machines' messages mean to the driver.

use std::ops::Range;

use trainer_base::Fault;
use trainer_base::thread_status::ThreadSnapshot;

use crate::cluster::piece::Piece;
use crate::local_ranks::Delivery;

pub enum NodeEvent {
    Joined {
        node: usize,
        host: String,
        ranks: Range<usize>,
    },
    /// With no ranks, it was refused.
    Lost {
        ranks: Range<usize>,
        fault: Fault,
    },
    Started {
        node: usize,
        rank: usize,
        pid: Option<u32>,
    },
    Said {
        rank: usize,
        delivery: Delivery,
    },
    ThreadStatuses {
        rank: usize,
        thread_snapshots: Vec<ThreadSnapshot>,
    },
    /// A copy of the state is on its way to or from these ranks. A piece that has come is to be kept.
    Copying {
        ranks: Range<usize>,
        piece: Option<Piece>,
    },
}
