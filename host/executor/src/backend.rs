//! The two kinds of device, and how a rank opens each and all-reduces with it.

use std::sync::Arc;

use trainer_base::watch::{PROGRESS, interrupted};
use trainer_base::{Fault, FaultKind};
use trainer_collective::{AllReduce, ShmAllReduce};
use trainer_core::{Batch, Error, Key, Result, bail};
use trainer_cpu::{Cpu, INTERRUPTED};
use trainer_cuda::{ConvMethod, Cuda, GroupOptions, NcclAllReduce, Settings};
use trainer_graph::{Layout, Plan, ShardDevice};
use trainer_kernel_checks::{Failure, FirstUse};
use trainer_loader::Stager;

use crate::hardware::Gpus;
use crate::micro_batch::Input;
use crate::run_spec::RunSpec;

pub trait Backend: ShardDevice + Sized {
    type AllReduce: AllReduce<Self>;
    /// What it takes to open one, beside the run spec.
    type Place: ?Sized;
    /// Which of its kernels are known to be right.
    type Checks;

    /// Its variables are all zero until it is given a state.
    fn open(layout: Arc<Layout>, run_spec: &RunSpec, place: &Self::Place) -> Result<Self>;

    fn join(&self, hosts: ShmAllReduce, options: GroupOptions) -> Result<Self::AllReduce, Fault>;

    fn checks(&self, run_spec: &RunSpec, place: &Self::Place) -> Result<Self::Checks>;

    /// Call before each use of a plan. It overwrites the results of the last use.
    fn check(&mut self, checks: &mut Self::Checks, plan: &Plan) -> Result<(), Fault>;

    /// What loader threads should do with each micro-batch, to spare the step's thread.
    fn stager(&self) -> Option<Stager> {
        None
    }

    /// As [`forward`](trainer_graph::Device::forward), with what the [`stager`](Self::stager) has made.
    fn forward_input(&mut self, plan: &Plan, input: &mut Input) -> Result<()> {
        self.forward(plan, &input.batch, input.key)
    }

    /// The most micro-batches of this plan that it pays to fuse: a power of two.
    fn max_fused(&mut self, _: &Plan) -> usize {
        1
    }

    /// As [`forward`](trainer_graph::Device::forward), for up to [`max_fused`](Self::max_fused) micro-batches.
    fn forward_fused(&mut self, _: &Plan, _: &[(&Batch, Key)]) -> Result<()> {
        bail!("this device takes one micro-batch at a time")
    }

    /// The choices made since it was last asked.
    fn new_conv_methods(&self) -> Vec<ConvMethod> {
        Vec::new()
    }
}

impl Backend for Cpu {
    type AllReduce = ShmAllReduce;
    /// The number of threads.
    type Place = usize;
    /// It is the reference.
    type Checks = ();

    fn open(layout: Arc<Layout>, run_spec: &RunSpec, &threads: &usize) -> Result<Self> {
        let mut cpu = Self::new(layout, run_spec.optimizer.clone(), threads, &PROGRESS)?;
        cpu.is_interrupted = interrupted;
        Ok(cpu)
    }

    fn join(&self, hosts: ShmAllReduce, _: GroupOptions) -> Result<ShmAllReduce, Fault> {
        Ok(hosts)
    }

    fn checks(&self, _: &RunSpec, _: &usize) -> Result<()> {
        Ok(())
    }

    fn check(&mut self, (): &mut (), _: &Plan) -> Result<(), Fault> {
        Ok(())
    }

    fn max_fused(&mut self, plan: &Plan) -> usize {
        Cpu::max_fused(self, plan)
    }

    fn forward_fused(&mut self, plan: &Plan, batches: &[(&Batch, Key)]) -> Result<()> {
        Cpu::forward_fused(self, plan, batches)
    }
}

impl Backend for Cuda {
    type AllReduce = NcclAllReduce;
    /// With the rank's place on its machine.
    type Place = (Gpus, usize);
    type Checks = FirstUse;

    fn open(layout: Arc<Layout>, run_spec: &RunSpec, (gpus, rank): &Self::Place) -> Result<Self> {
        let (ordinal, limits) = (rank % gpus.count, run_spec.limits);
        gpus.libraries.load(&limits)?;
        Self::new(layout, &run_spec.optimizer, Settings { ordinal, limits, ..gpus.settings })
    }

    fn join(&self, hosts: ShmAllReduce, options: GroupOptions) -> Result<NcclAllReduce, Fault> {
        NcclAllReduce::join(self, hosts, options)
    }

    fn checks(&self, run_spec: &RunSpec, (gpus, _): &Self::Place) -> Result<FirstUse> {
        let of_groups = run_spec.network.layout.groups.iter().filter_map(|it| it.method.clone());
        FirstUse::new(
            self,
            &gpus.libraries,
            of_groups.chain([run_spec.optimizer.method.clone()]).collect(),
        )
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

    fn stager(&self) -> Option<Stager> {
        let stager = trainer_cuda::Stager::new(self.settings());
        Some(Arc::new(move |batch| Some(Box::new(stager.stage(batch)?))))
    }

    fn forward_input(&mut self, plan: &Plan, input: &mut Input) -> Result<()> {
        let staged = input.staged.take().and_then(|it| it.downcast().ok());
        self.forward_staged(plan, (&input.batch, staged.map(|it| *it)), input.key)
    }

    fn new_conv_methods(&self) -> Vec<ConvMethod> {
        Cuda::new_conv_methods(self)
    }
}

pub fn on_device(error: Error) -> Fault {
    let kind = if error.message == INTERRUPTED { FaultKind::Cancelled } else { FaultKind::Device };
    Fault::new(kind, error)
}
