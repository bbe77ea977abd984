//! What each epoch's rescan found. An epoch that is redone after a rollback gets the same index, so
//! that a fault changes no bit.

use std::collections::BTreeMap;
use std::sync::Arc;

use trainer_base::limits::{RESCANNED_INDEX_BYTES, Size};
use trainer_base::{Fault, FaultKind};

/// By epoch. Those that found nothing new share their index.
#[derive(Default)]
pub struct Rescans(BTreeMap<u64, Arc<Vec<u8>>>);

impl Rescans {
    pub fn of(&self, epoch: u64) -> Option<Arc<Vec<u8>>> {
        self.0.get(&epoch).cloned()
    }

    pub fn remember(&mut self, epoch: u64, index: Arc<Vec<u8>>) {
        self.0.insert(epoch, index);
    }

    /// No rollback reaches behind the verified state, which lies in this epoch.
    pub fn forget_before(&mut self, epoch: u64) {
        self.0.retain(|&other, _| other >= epoch);
    }
}

pub fn check_rescannable(index: &[u8]) -> Result<(), Fault> {
    let (bytes, most) = (index.len(), Size(RESCANNED_INDEX_BYTES as u64));
    let why = format_args!("the index has {bytes} bytes, and the limit with rescan is {most}");
    if bytes <= most.bytes() { Ok(()) } else { Err(Fault::new(FaultKind::Contract, why)) }
}
