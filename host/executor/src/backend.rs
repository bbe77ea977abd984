//! The two kinds of device, and how a rank opens each and reduces with it.

use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_base::{Fault, FaultKind};
use trainer_collective::{Exchange, Reduction};
use trainer_core::Result;
use trainer_cpu::Cpu;
use trainer_cuda::{ConvMethod, Cuda, NcclReduction, Settings, Terms};
use trainer_graph::{Device, Layout, Plan};
use trainer_kernel_checks::{Failure, FirstUse};

use crate::hardware::Gpus;
use crate::run_spec::Blueprint;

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
