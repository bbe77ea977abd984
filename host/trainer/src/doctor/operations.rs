//! Holds the GPU's result for each case to the CPU's.

use trainer_core::op::Op;
use trainer_core::{Batch, Key, Named, Result, ensure};
use trainer_cuda::{Cuda, Settings};
use trainer_graph::{Device, Precision};

use super::cases::{self, Case};
use super::examination::Examiner;
use super::trial::{OUTPUT, Trial};

/// The first is enqueued call by call, the second captured as a graph, and the third replayed.
const ROUNDS: u64 = 3;
const RATE: f64 = 0.1;

/// The largest difference allowed, as a share of the tensor's largest element.
fn tolerance(precision: Precision) -> f32 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::Tf32 => 5e-3,
        Precision::Bf16 => 3e-2,
    }
}

pub fn check(examiner: &mut Examiner, setups: &[Settings], key: Key) {
    let first = setups[0];
    for case in cases::all() {
        // A case is run again for each setting that it depends on.
        let matters = |setup: &Settings| match case.op {
            Op::Conv2d { .. } | Op::ConvTranspose2d { .. } => true,
            Op::Matmul | Op::Linear => setup.uses_cudnn == first.uses_cudnn,
            _ => setup.uses_cudnn == first.uses_cudnn && setup.precision == first.precision,
        };
        for &setup in setups.iter().filter(|setup| matters(setup)) {
            let mut name = case.name.clone();
            if setup.precision != first.precision {
                name = format!("{name}, {}", setup.precision);
            }
            if setup.uses_cudnn != first.uses_cudnn {
                name += ", without cuDNN";
            }
            examiner.check(&name, || compare(&case, setup, key.named(&name)));
        }
    }
}

/// A hash of what the processor makes of every case. Machines that differ in it would drift apart.
pub fn arithmetic_hash() -> Result<u64> {
    let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
    for case in cases::all() {
        let trial = Trial::new(&case, Key(0))?;
        for (_, values) in on_cpu(&case, &trial, Key(0))? {
            hash.update(bytemuck::cast_slice(&values));
        }
    }
    Ok(hash.digest())
}

fn on_cpu(case: &Case, trial: &Trial, key: Key) -> Result<Named<Vec<f32>>> {
    let mut sums = vec![0.0; trial.layout.sums_len()];
    observe(case, trial, key, &mut trial.on_cpu()?, &mut sums[..], |_, sums| Ok(sums.to_vec()))
}

fn compare(case: &Case, settings: Settings, key: Key) -> Result<String> {
    let trial = Trial::new(case, key)?;
    let expected = on_cpu(case, &trial, key)?;
    let mut gpu = trial.on_gpu(settings)?;
    let mut sums = gpu.new_sums()?;
    let found = observe(case, &trial, key, &mut gpu, &mut sums, Cuda::read_sums)?;

    let mut worst = 0f32;
    for ((what, expected), (_, found)) in expected.iter().zip(&found) {
        let scale = expected.iter().fold(f32::MIN_POSITIVE, |most, value| most.max(value.abs()));
        for (at, (expected, found)) in expected.iter().zip(found).enumerate() {
            let difference = (expected - found).abs() / scale;
            let is_close = difference <= tolerance(settings.precision);
            ensure!(is_close, "element {at} of {what} is {found}, and on the CPU {expected}");
            worst = worst.max(difference);
        }
    }
    Ok(if worst == 0.0 { "equal".into() } else { format!("within {worst:.0e}") })
}

/// Each round's output and gradients, and the inputs after an optimizer's step.
fn observe<D: Device>(
    case: &Case,
    Trial { layout, plan, .. }: &Trial,
    key: Key,
    device: &mut D,
    sums: &mut D::Sums,
    read: impl Fn(&mut D, &D::Sums) -> Result<Vec<f32>>,
) -> Result<Named<Vec<f32>>> {
    let mut seen = Vec::new();
    for round in 1..=ROUNDS {
        let mut note = |what: &str, values: &[f32]| {
            seen.push((format!("{what} in round {round}"), values.to_vec()));
        };
        device.forward(plan, &Batch::default(), key.at(round))?;
        note("the output", device.fetch(plan, OUTPUT)?.make_float());
        if plan.backward().is_none() {
            continue;
        }
        device.backward(plan, None, sums)?;
        let values = read(device, sums)?;
        for parameter in layout.parameters() {
            let slot = &layout.slots()[parameter.slot];
            let gradient = &values[layout.gradients()[0].offset + parameter.gradient..];
            note(
                &format!("the gradient of {}", slot.variable.name),
                &gradient[..slot.range().len()],
            );
        }
        if case.optimizer.is_some() {
            device.update(sums, &[RATE], &mut vec![0.0; layout.total_names().len()])?;
            note("the updated inputs", device.state()?);
        }
    }
    Ok(seen)
}
