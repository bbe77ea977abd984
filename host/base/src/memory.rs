//! Attributes a process's memory to its owners.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};

use crate::lock;

const THE_REST: &str = "the model, its plans and the host";

static HOLDINGS: Mutex<Vec<(String, Weak<AtomicU64>)>> = Mutex::new(Vec::new());

/// Memory that counts against its owner for as long as this lives.
pub struct Holding(Arc<AtomicU64>);

impl Holding {
    pub fn new(owner: &str) -> Self {
        let (bytes, mut holdings) = (Arc::default(), lock(&HOLDINGS));
        holdings.retain(|(_, bytes)| bytes.strong_count() > 0);
        holdings.push((owner.to_owned(), Arc::downgrade(&bytes)));
        Self(bytes)
    }

    pub fn set(&self, bytes: usize) {
        self.0.store(bytes as u64, Relaxed);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub resident: u64,
    pub owners: BTreeMap<String, u64>,
}

impl Usage {
    pub fn measure() -> Self {
        let mut owners = BTreeMap::new();
        for (owner, bytes) in lock(&HOLDINGS).iter() {
            if let Some(bytes) = bytes.upgrade() {
                *owners.entry(owner.clone()).or_default() += bytes.load(Relaxed);
            }
        }
        let resident = resident().unwrap_or(0);
        owners.insert(THE_REST.into(), resident.saturating_sub(owners.values().sum()));
        Self { resident, owners }
    }
}

fn resident() -> Option<u64> {
    let statm = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
