//! How fast the GPU is: at its peaks, and at a few large operations.

use std::time::{Duration, Instant};

use trainer_core::op::Op;
use trainer_core::{Batch, Key, Result};
use trainer_cuda::{Cost, Cuda, Settings};
use trainer_graph::{Chain, Device, ElementType, Kernel, Matmul, OptimizerSpec, Precision, View};

use crate::cases::{Input, workloads};
use crate::standalone::{Standalone, no_variables};
use crate::trial::Trial;

/// A workload grows through these until it is slow, so that a small GPU ends in time too.
const SCALES: [usize; 4] = [1, 4, 16, 64];
const SLOW: Duration = Duration::from_millis(5);
const MEASURED: Duration = Duration::from_millis(200);
const ROUNDS: usize = 5;

/// Bytes per second, counting those read and those written, of a copy of up to 1 GiB.
pub fn copy_bandwidth(settings: Settings) -> Result<f64> {
    let copy = |tasks: &mut Standalone, scale: usize| {
        let [from, to] =
            [(); 2].map(|()| tasks.buffer(ElementType::Float32, (scale * scale) << 16));
        tasks.noise(from);
        tasks.push(Kernel::Chain(Chain::copy(View::whole(from.count))), &[from], &[to]);
    };
    peak(settings, copy, |cost| cost.read + cost.written)
}

/// FLOP/s, of a matmul of up to 8,192 a side.
pub fn matmul_peak(settings: Settings) -> Result<f64> {
    let matmul = |tasks: &mut Standalone, scale: usize| {
        let side = 128 * scale;
        let element = if settings.precision == Precision::Bf16 {
            ElementType::BFloat16
        } else {
            ElementType::Float32
        };
        let [left, right, to] = [(); 3].map(|()| tasks.buffer(element, side * side));
        // Zeros would run faster than any real data.
        _ = [left, right].map(|factor| tasks.noise(factor));
        let product = Matmul {
            batch: 1,
            rows: side,
            depth: side,
            columns: side,
            transposed: [false, true],
            accumulates: false,
        };
        tasks.push(Kernel::Matmul(product), &[left, right], &[to]);
    };
    peak(settings, matmul, |cost| cost.flops)
}

/// The throughput of the last launch that `write` adds.
fn peak(
    settings: Settings,
    write: impl Fn(&mut Standalone, usize),
    work: impl Fn(&Cost) -> usize,
) -> Result<f64> {
    let (mut gpu, mut rate) = (Cuda::new(no_variables()?, &OptimizerSpec::PLAIN, settings)?, 0.0);
    for scale in SCALES {
        let mut tasks = Standalone::default();
        write(&mut tasks, scale);
        let (plan, batch) = tasks.plan();
        let timed = gpu.time_launches(&plan, &batch, ROUNDS)?;
        let (cost, time) = timed.last().expect("it has a task");
        rate = work(cost) as f64 / time.as_secs_f64();
        if timed.iter().map(|(_, time)| time).sum::<Duration>() > SLOW {
            break;
        }
    }
    Ok(rate)
}

/// The times of the `nth` of the [`workloads`], forward and backward, at the largest scale reached.
pub fn workload(nth: usize, setups: &[Settings], key: Key) -> Result<String> {
    let mut line = String::new();
    for scale in SCALES {
        let case = &workloads(scale)[nth];
        let trial = Trial::new(case, key)?;
        let Input::Signed(shape) = &case.inputs[0] else { unreachable!("it is timed on floats") };
        let has_products = matches!(case.operations[0].0, Op::Linear | Op::Conv2d { .. });
        let (mut times, mut slowest) = (Vec::new(), Duration::ZERO);
        for &setup in if has_products { setups } else { &setups[..1] } {
            let time = time(&trial, setup, key)?;
            times.push(format!("{:.3} ms in {}", time.as_secs_f64() * 1e3, setup.precision));
            slowest = slowest.max(time);
        }
        line = format!("{shape:?}: {}", times.join(", "));
        if slowest > SLOW {
            break;
        }
    }
    Ok(line)
}

fn time(trial: &Trial, settings: Settings, key: Key) -> Result<Duration> {
    let (mut gpu, plan) = (trial.on_gpu(settings)?, trial.plan(Some(&settings))?);
    let mut grads = gpu.new_grad_buffer()?;
    let mut run = |rounds: u32| -> Result<Duration> {
        let started = Instant::now();
        for _ in 0..rounds {
            gpu.forward(&plan, &Batch::default(), key)?;
            gpu.backward(&plan, None, &mut grads)?;
        }
        gpu.synchronize().map(|()| started.elapsed() / rounds)
    };
    // The first compiles, and the second captures.
    run(2)?;
    let estimate = run(1)?;
    run(MEASURED.div_duration_f64(estimate).clamp(1.0, 1000.0) as u32)
}
