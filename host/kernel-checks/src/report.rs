//! A step's launches against the least time that they could take.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use trainer_cuda::{Cost, Estimate};

const COSTLIEST: usize = 30;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Totals {
    pub launches: usize,
    pub bytes: usize,
    pub bytes_read: usize,
    pub bytes_written: usize,
    pub flops: usize,
    pub floor_ms: f64,
}

impl Totals {
    fn add(&mut self, cost: &Cost) {
        self.launches += 1;
        self.bytes += cost.read + cost.written;
        self.bytes_read += cost.read;
        self.bytes_written += cost.written;
        self.flops += cost.flops;
        self.floor_ms += cost.floor_ms();
    }
}

#[derive(Serialize)]
pub struct Count {
    pub micro_batch: usize,
    #[serde(flatten)]
    pub totals: Totals,
    pub memory_bytes: usize,
    pub memory: trainer_cuda::DeviceMemory,
    /// By the kind of kernel.
    pub kernels: BTreeMap<String, Totals>,
}

impl Count {
    pub fn new(Estimate { launches, memory }: &Estimate, micro_batch: usize) -> Self {
        let (mut totals, mut kernels) = (Totals::default(), BTreeMap::<_, Totals>::new());
        for cost in launches {
            totals.add(cost);
            kernels.entry(cost.kind.clone()).or_default().add(cost);
        }
        Self { micro_batch, totals, memory_bytes: memory.total(1), memory: *memory, kernels }
    }
}

#[derive(Serialize)]
pub struct Profile {
    pub total_ms: f64,
    pub ms_by_kernel: BTreeMap<String, f64>,
    pub costliest: Vec<TimedLaunch>,
}

#[derive(Serialize)]
pub struct TimedLaunch {
    pub kernel: String,
    pub operation: String,
    pub algorithm: Option<String>,
    pub bytes: usize,
    pub flops: usize,
    pub floor_ms: f64,
    pub ms: f64,
    pub over_floor: f64,
}

impl Profile {
    pub fn new(timed: Vec<(Cost, Duration)>) -> Self {
        let launch = |(cost, time): (Cost, Duration)| {
            let (ms, floor_ms) = (time.as_secs_f64() * 1e3, cost.floor_ms());
            let Cost { kind: kernel, task: operation, algorithm, read, written, flops } = cost;
            let (bytes, over_floor) = (read + written, ms / floor_ms);
            TimedLaunch { kernel, operation, algorithm, bytes, flops, floor_ms, ms, over_floor }
        };
        let (mut costliest, mut ms_by_kernel) =
            (Vec::from_iter(timed.into_iter().map(launch)), BTreeMap::new());
        costliest
            .iter()
            .for_each(|it| *ms_by_kernel.entry(it.kernel.clone()).or_default() += it.ms);
        costliest.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        costliest.truncate(COSTLIEST);
        Self { total_ms: ms_by_kernel.values().sum(), ms_by_kernel, costliest }
    }
}
