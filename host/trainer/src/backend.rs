//! The two kinds of device, and how a rank opens each and reduces with it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_base::watch::PROGRESS;
use trainer_collective::{Exchange, Geometry, Reduction};
use trainer_core::Result;
use trainer_cpu::Cpu;
use trainer_cuda::{Cuda, Gpu, NcclReduction, RENDEZVOUS_FLOATS, Settings, Terms};
use trainer_graph::{Device, Layout, Precision};

use crate::blueprint::Blueprint;

/// What the supervisor has chosen, for every rank alike.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Hardware {
    #[default]
    Cpu,
    Cuda(Gpus),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gpus {
    pub name: String,
    /// A machine's rank `r` has GPU `r % count`.
    pub count: usize,
    pub has_peers: bool,
    pub precision: Precision,
    pub uses_cudnn: bool,
    pub is_exact: bool,
}

pub fn precisions(gpu: &Gpu) -> &'static [Precision] {
    const AMPERE: u32 = 80;
    match gpu.architecture {
        ..AMPERE => &[Precision::F32],
        _ => &[Precision::F32, Precision::Tf32, Precision::Bf16],
    }
}

/// NCCL refuses two ranks on one GPU, unless it is told otherwise.
pub fn may_share_gpus() -> bool {
    std::env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value == "1")
}

impl Hardware {
    /// What the bits depend on, as far as it can be told.
    pub fn kind(&self) -> String {
        match self {
            Self::Cpu => "cpu".into(),
            Self::Cuda(Gpus { name, uses_cudnn: true, .. }) => format!("cuda ({name})"),
            Self::Cuda(Gpus { name, .. }) => format!("cuda ({name}, without cuDNN)"),
        }
    }
}

impl Blueprint {
    /// The shared memory in which a generation's hosts meet. On GPUs no gradient goes through it.
    pub fn geometry(&self, layout: &Layout, ranks: usize) -> Geometry {
        match self.hardware {
            Hardware::Cpu => Geometry { ranks, length: layout.sums_len(), leaves: self.leaves },
            Hardware::Cuda(_) => Geometry { ranks, length: RENDEZVOUS_FLOATS, leaves: 1 },
        }
    }
}

pub trait Backend: Device + Sized {
    type Reduction: Reduction<Self>;
    /// What it takes to open one, beside the blueprint.
    type Place: ?Sized;

    /// Its variables are all zero until it is given a state.
    fn open(layout: Arc<Layout>, blueprint: &Blueprint, place: &Self::Place) -> Result<Self>;

    fn join(&self, hosts: Exchange, terms: Terms) -> Result<Self::Reduction, Fault>;
}

impl Backend for Cpu {
    type Reduction = Exchange;
    /// The number of threads.
    type Place = usize;

    fn open(layout: Arc<Layout>, blueprint: &Blueprint, &threads: &usize) -> Result<Self> {
        let zeros = vec![0.0; layout.state_len()];
        Self::new(layout, blueprint.optimizer.clone(), zeros, threads, &PROGRESS)
    }

    fn join(&self, hosts: Exchange, _: Terms) -> Result<Exchange, Fault> {
        Ok(hosts)
    }
}

impl Backend for Cuda {
    type Reduction = NcclReduction;
    /// With the rank's place on its machine.
    type Place = (Gpus, usize);

    fn open(
        layout: Arc<Layout>,
        blueprint: &Blueprint,
        (gpus, rank): &Self::Place,
    ) -> Result<Self> {
        let Gpus { count, has_peers, precision, uses_cudnn, is_exact, .. } = *gpus;
        let (ordinal, limits) = (rank % count, blueprint.limits);
        let settings = Settings { ordinal, precision, uses_cudnn, has_peers, is_exact, limits };
        Self::new(layout, &blueprint.optimizer, settings)
    }

    fn join(&self, hosts: Exchange, terms: Terms) -> Result<NcclReduction, Fault> {
        NcclReduction::join(self, hosts, terms)
    }
}
