//! How long a few large operations take, in each precision.

use std::time::{Duration, Instant};

use trainer_core::op::Op;
use trainer_core::{Batch, Key, Result};
use trainer_cuda::Settings;
use trainer_graph::Device;

use super::cases::{Case, Input, workloads};
use super::examination::Examiner;
use super::trial::Trial;
use crate::tool::say;

/// A workload grows through these until it is slow, so that a small GPU ends in time too.
const SCALES: [usize; 4] = [1, 4, 16, 64];
const SLOW: Duration = Duration::from_millis(5);
const MEASURED: Duration = Duration::from_millis(200);

pub fn print(examiner: &mut Examiner, setups: &[Settings], key: Key) {
    let setups: Vec<_> =
        setups.iter().copied().filter(|it| it.uses_cudnn == setups[0].uses_cudnn).collect();
    let heads: String = setups.iter().map(|it| format!("{:>10}", it.precision)).collect();
    say(format_args!("  {:<40}{heads}", ""));
    for (nth, Case { name, .. }) in workloads(1).iter().enumerate() {
        examiner.attempt(&format!("timing {name}"), || row(nth, &setups, key).map(say));
    }
}

fn row(nth: usize, setups: &[Settings], key: Key) -> Result<String> {
    let mut line = String::new();
    for scale in SCALES {
        let case = &workloads(scale)[nth];
        let trial = Trial::new(case, key)?;
        let shape = match &case.inputs[0] {
            Input::Signed(shape) => format!("{shape:?}"),
            _ => String::new(),
        };
        line = format!("  {:<40}", format!("{} {shape}", case.name));
        let has_products = matches!(case.op, Op::Linear | Op::Conv2d { .. });
        let mut slowest = Duration::ZERO;
        for &setup in if has_products { setups } else { &setups[..1] } {
            let time = time(&trial, setup, key)?;
            line += &format!("{:>10.3}", time.as_secs_f64() * 1e3);
            slowest = slowest.max(time);
        }
        if slowest > SLOW {
            break;
        }
    }
    Ok(line)
}

fn time(trial: &Trial, settings: Settings, key: Key) -> Result<Duration> {
    let mut gpu = trial.on_gpu(settings)?;
    let mut sums = gpu.new_sums()?;
    let mut run = |rounds: u32| -> Result<Duration> {
        let started = Instant::now();
        for _ in 0..rounds {
            gpu.forward(&trial.plan, &Batch::default(), key)?;
            gpu.backward(&trial.plan, None, &mut sums)?;
        }
        gpu.synchronize().map(|()| started.elapsed() / rounds)
    };
    // The first compiles, and the second captures.
    run(2)?;
    let estimate = run(1)?;
    run(MEASURED.div_duration_f64(estimate).clamp(1.0, 1000.0) as u32)
}
