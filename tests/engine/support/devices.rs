//! The device under test: the CPU, unless the environment names the GPU.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use trainer_core::{Batch, Key, LossValue, Result, Tensor};
use trainer_cpu::Cpu;
use trainer_cuda::{Cuda, GradBuffer, Probe, Settings, Survey};
use trainer_graph::{
    Device, FrozenBytes, Layout, OptimizerSpec, Plan, PlanOptions, StateReader, StepResult,
};

/// `cuda`, or `cuda-without-cudnn`.
pub const DEVICE_VARIABLE: &str = "TRAINER_TEST_DEVICE";

pub type AnyDevice = Box<dyn Device<GradBuffer = [f32]>>;

static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// It leaves the libraries that it finds loaded in this process.
pub fn survey() -> &'static Survey {
    static SURVEY: LazyLock<Survey> =
        LazyLock::new(|| Survey::take(&Default::default(), Probe::run));
    &SURVEY
}

/// The default ones, for the device under test.
pub fn options() -> PlanOptions {
    PlanOptions {
        channels_last_weights: std::env::var_os(DEVICE_VARIABLE).is_some(),
        ..PlanOptions::default()
    }
}

pub fn open_cpu(
    layout: Arc<Layout>,
    optimizer: OptimizerSpec,
    state: Vec<f32>,
    threads: usize,
) -> Box<Cpu> {
    let mut cpu = Cpu::new(layout, optimizer, threads, &PROGRESS).unwrap();
    cpu.set_variables(&state).unwrap();
    Box::new(cpu)
}

pub fn open(
    layout: Arc<Layout>,
    optimizer: OptimizerSpec,
    state: Vec<f32>,
    threads: usize,
) -> AnyDevice {
    let uses_cudnn = match std::env::var(DEVICE_VARIABLE).as_deref() {
        Err(_) => return open_cpu(layout, optimizer, state, threads),
        Ok("cuda") => true,
        Ok("cuda-without-cudnn") => false,
        Ok(other) => panic!("there is no device {other}"),
    };
    // A GPU has no threads to vary, so whether backward is cut into buckets varies instead.
    let settings = Settings { uses_cudnn, has_peers: threads > 1, ..Settings::default() };
    survey().libraries(false).unwrap();
    let mut cuda = Cuda::new(layout, &optimizer, settings).unwrap();
    cuda.set_variables(&state).unwrap();
    Box::new(HostGrads { grads: [(); 2].map(|()| cuda.new_grad_buffer().unwrap()), cuda })
}

/// A GPU whose gradient buffers are copied from and to the host around each call.
struct HostGrads {
    grads: [GradBuffer; 2],
    cuda: Cuda,
}

impl HostGrads {
    fn changing(
        &mut self,
        values: &mut [f32],
        change: impl FnOnce(&mut Cuda, &mut GradBuffer, &GradBuffer) -> Result<()>,
    ) -> Result<()> {
        let [grads, other] = &mut self.grads;
        self.cuda.write_grads(grads, values)?;
        change(&mut self.cuda, grads, other)?;
        self.cuda.read_grads(grads).map(|changed| values.copy_from_slice(&changed))
    }
}

impl Device for HostGrads {
    type GradBuffer = [f32];

    fn forward(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<()> {
        self.cuda.forward(plan, batch, key)
    }

    fn fetch(&mut self, plan: &Plan, name: &str) -> Result<Tensor> {
        self.cuda.fetch(plan, name)
    }

    fn totals(&mut self, plan: &Plan, into: &mut [f32]) -> Result<()> {
        self.cuda.totals(plan, into)
    }

    fn backward(&mut self, plan: &Plan, loss: Option<&LossValue>, grads: &mut [f32]) -> Result<()> {
        self.changing(grads, |cuda, grads, _| cuda.backward(plan, loss, grads))
    }

    fn add(&mut self, into: &mut [f32], from: &[f32]) -> Result<()> {
        self.cuda.write_grads(&mut self.grads[1], from)?;
        self.changing(into, Cuda::add)
    }

    fn clear(&mut self, grads: &mut [f32]) -> Result<()> {
        self.changing(grads, |cuda, grads, _| cuda.clear(grads))
    }

    fn update(&mut self, grads: &[f32], rates: &[f64], totals: &mut [f32]) -> Result<StepResult> {
        self.cuda.write_grads(&mut self.grads[0], grads)?;
        self.cuda.update(&self.grads[0], rates, totals)
    }

    fn set_variables(&mut self, variables: &[f32]) -> Result<()> {
        self.cuda.set_variables(variables)
    }

    fn set_frozen(&mut self, frozen: FrozenBytes) -> Result<()> {
        self.cuda.set_frozen(frozen)
    }

    fn state_reader(&mut self) -> Result<StateReader> {
        self.cuda.state_reader()
    }

    fn write_state(&mut self, write: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.cuda.write_state(write)
    }
}
