//! Attributes a process's memory to its owners.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};

use crate::lock;

const THE_REST: &str = "the model, its plans and the host";

static HOLDINGS: Mutex<Vec<(String, Weak<AtomicU64>)>> = Mutex::new(Vec::new());
static PLANNED: AtomicU64 = AtomicU64::new(0);

/// Working memory has grown for a larger plan, which is no leak.
pub fn add_planned(bytes: usize) {
    PLANNED.fetch_add(bytes as u64, Relaxed);
}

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
    /// The working memory that plans have taken. It never falls.
    pub planned: u64,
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
        Self { resident, planned: PLANNED.load(Relaxed), owners }
    }
}

/// What this process and its children may use in all: the machine's memory, or a control group's limit.
pub fn of_machine() -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let total =
        read("/proc/meminfo".as_ref()).split_whitespace().nth(1).and_then(|it| it.parse().ok());
    let groups = read("/proc/self/cgroup".as_ref());
    let limits =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => Some((format!("/sys/fs/cgroup{path}"), "memory.max")),
            [_, "memory", path] => {
                Some((format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"))
            }
            _ => None,
        });
    let limits = limits.flat_map(|(group, file)| {
        let each = Path::new(&group).ancestors().map(|folder| read(&folder.join(file)));
        Vec::from_iter(each.filter_map(|text| text.trim().parse().ok()))
    });
    limits.chain(total.map(|kib: u64| kib << 10)).min().unwrap_or(u64::MAX)
}

/// Without mapped files, since a dataset's index becomes resident as it is read, which is no leak.
fn resident() -> Option<u64> {
    let statm = fs::read_to_string("/proc/self/statm").ok()?;
    let mut pages = statm.split(' ').skip(1).map(str::parse::<u64>);
    let (resident, in_files) = (pages.next()?.ok()?, pages.next()?.ok()?);
    Some(resident.saturating_sub(in_files) * rustix::param::page_size() as u64)
}
