//! The two kinds of device, and how a rank opens each and reduces with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::Size;
use trainer_base::watch::PROGRESS;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_collective::{Exchange, Geometry, Reduction};
use trainer_core::Result;
use trainer_cpu::Cpu;
use trainer_cuda::{
    ConvMethod, Cuda, Estimate, Gpu, Libraries, NcclReduction, RENDEZVOUS_FLOATS, Settings, Terms,
};
use trainer_diagnostics::{Failure, FirstUse};
use trainer_graph::{Device, Layout, OptimizerSpec, Plan};

use crate::blueprint::Blueprint;

/// What the supervisor has chosen, for every rank alike.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Hardware {
    #[default]
    Cpu,
    Cuda(Box<Gpus>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gpus {
    /// The first, of whose kind all are.
    pub gpu: Gpu,
    /// A machine's rank `r` has GPU `r % count`.
    pub count: usize,
    /// Each rank puts in its ordinal, and the blueprint's limits.
    pub settings: Settings,
    pub libraries: Libraries,
    /// As the doctor describes it.
    pub driver: String,
}

impl Gpus {
    pub fn estimate(&self, step: (&Layout, &OptimizerSpec, &Plan)) -> Result<Estimate> {
        Estimate::new(step, &self.gpu, &self.settings)
    }
}

impl Hardware {
    pub fn gpus(&self) -> Option<&Gpus> {
        if let Self::Cuda(gpus) = self { Some(gpus) } else { None }
    }

    /// With [`versions`](Self::versions), what the bits depend on.
    pub fn kind(&self) -> String {
        match self.gpus() {
            None => "cpu".into(),
            Some(it) if it.settings.uses_cudnn => format!("cuda ({})", it.gpu.name),
            Some(it) => format!("cuda ({}, without cuDNN)", it.gpu.name),
        }
    }

    /// By library.
    pub fn versions(&self) -> BTreeMap<String, String> {
        let libraries = self.gpus().into_iter().flat_map(|gpus| &gpus.libraries.0);
        libraries.map(|it| (it.kind.to_string(), it.version.to_string())).collect()
    }

    /// The config's, with the defaults that follow from the device.
    pub fn limits(&self, limits: Limits) -> Limits {
        let of_card = self.gpus().map(|gpus| Size(gpus.gpu.usable_memory() as u64));
        Limits { plan_memory: limits.plan_memory.or(of_card), ..limits }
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
    /// Which of its kernels are known to be right.
    type Checks;

    /// Its variables are all zero until it is given a state.
    fn open(layout: Arc<Layout>, blueprint: &Blueprint, place: &Self::Place) -> Result<Self>;

    fn join(&self, hosts: Exchange, terms: Terms) -> Result<Self::Reduction, Fault>;

    fn checks(&self, blueprint: &Blueprint, place: &Self::Place) -> Result<Self::Checks>;

    /// Comes before each use of a plan, and overwrites the results of the last.
    fn check(&mut self, checks: &mut Self::Checks, plan: &Plan) -> Result<(), Fault>;

    /// The choices made since it was last asked.
    fn new_conv_methods(&self) -> Vec<ConvMethod> {
        Vec::new()
    }
}

impl Backend for Cpu {
    type Reduction = Exchange;
    /// The number of threads.
    type Place = usize;
    /// It is the reference.
    type Checks = ();

    fn open(layout: Arc<Layout>, blueprint: &Blueprint, &threads: &usize) -> Result<Self> {
        let zeros = vec![0.0; layout.state_len()];
        Self::new(layout, blueprint.optimizer.clone(), zeros, threads, &PROGRESS)
    }

    fn join(&self, hosts: Exchange, _: Terms) -> Result<Exchange, Fault> {
        Ok(hosts)
    }

    fn checks(&self, _: &Blueprint, _: &usize) -> Result<()> {
        Ok(())
    }

    fn check(&mut self, (): &mut (), _: &Plan) -> Result<(), Fault> {
        Ok(())
    }
}

impl Backend for Cuda {
    type Reduction = NcclReduction;
    /// With the rank's place on its machine.
    type Place = (Gpus, usize);
    type Checks = FirstUse;

    fn open(
        layout: Arc<Layout>,
        blueprint: &Blueprint,
        (gpus, rank): &Self::Place,
    ) -> Result<Self> {
        let (ordinal, limits) = (rank % gpus.count, blueprint.limits);
        gpus.libraries.load(&limits)?;
        Self::new(layout, &blueprint.optimizer, Settings { ordinal, limits, ..gpus.settings })
    }

    fn join(&self, hosts: Exchange, terms: Terms) -> Result<NcclReduction, Fault> {
        NcclReduction::join(self, hosts, terms)
    }

    fn checks(&self, blueprint: &Blueprint, (gpus, _): &Self::Place) -> Result<FirstUse> {
        FirstUse::new(self, &gpus.libraries, &blueprint.optimizer.method)
    }

    fn check(&mut self, checks: &mut FirstUse, plan: &Plan) -> Result<(), Fault> {
        checks.check(self, plan).map_err(|failure| match failure {
            Failure::Device(error) => Fault::new(FaultKind::Device, error),
            // Another process would get the same, so this is no fault that replaces a rank.
            Failure::Mismatch(how) => Fault::new(FaultKind::Mismatch, how).noting(
                "No step has used it. `trainer doctor --device cuda` checks every operation.",
            ),
        })
    }

    fn new_conv_methods(&self) -> Vec<ConvMethod> {
        Cuda::new_conv_methods(self)
    }
}
