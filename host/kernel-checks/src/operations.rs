//! Checks the GPU's result for each case against the CPU's.

use trainer_core::{Batch, Key, Named, Result};
use trainer_cuda::{Cuda, Gpu, Settings};
use trainer_graph::{Device, Method, Plan, Precision, read_variables};

use crate::Failure;
use crate::cases::{self, Case};
use crate::trial::{OUTPUT, Trial};

/// The first is enqueued call by call, the second captured as a graph, and the third replayed.
const ROUNDS: u64 = 3;
const RATE: f64 = 0.1;

/// The largest difference allowed, as a share of the tensor's largest element.
pub(crate) fn tolerance(precision: Precision) -> f32 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::Tf32 => 5e-3,
        Precision::Bf16 => 3e-2,
    }
}

/// Those of the setups in which a case launches other kernels than in any before them.
pub fn distinct_setups(case: &Case, gpu: &Gpu, setups: &[Settings]) -> Result<Vec<Settings>> {
    let (trial, mut seen, mut distinct) = (Trial::new(case, Key(0))?, Vec::new(), Vec::new());
    for setup in setups {
        let kernels = trial.kernels(gpu, setup)?;
        if !seen.contains(&kernels) {
            seen.push(kernels);
            distinct.push(*setup);
        }
    }
    Ok(distinct)
}

/// NCCL's calls, from one rank to itself.
pub fn loop_back(settings: Settings, key: Key) -> Result<()> {
    trainer_cuda::loop_back(&mut Trial::new(&cases::linear(64), key)?.on_gpu(settings)?)
}

/// A hash of what the CPU makes of every case. Machines that differ in it would drift apart.
pub fn arithmetic_hash() -> Result<u64> {
    let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
    for case in cases::small() {
        let trial = Trial::new(&case, Key(0))?;
        for (_, values) in on_cpu(&case, &trial, Key(0))? {
            hash.update(bytemuck::cast_slice(&values));
        }
    }
    Ok(hash.digest())
}

fn on_cpu(case: &Case, trial: &Trial, key: Key) -> Result<Named<Vec<f32>>> {
    let [mut grads, mut more] = [(); 2].map(|()| vec![0.0; trial.layout.grad_len()]);
    let grads = [&mut grads[..], &mut more[..]];
    observe(case, (trial, &trial.plan(None)?), key, &mut trial.on_cpu()?, grads, |_, grads| {
        Ok(grads.to_vec())
    })
}

/// Gives the largest difference, as a share of its tensor's largest element.
pub fn compare(case: &Case, settings: Settings, key: Key) -> Result<f32, Failure> {
    let trial = Trial::new(case, key)?;
    let expected = on_cpu(case, &trial, key)?;
    let mut gpu = trial.on_gpu(settings)?;
    let grads = [&mut gpu.new_grad_buffer()?, &mut gpu.new_grad_buffer()?];
    let found = observe(
        case,
        (&trial, &trial.plan(Some(&settings))?),
        key,
        &mut gpu,
        grads,
        Cuda::read_grads,
    )?;

    // Muon computes in bfloat16, whatever the run does.
    let is_muon = case.optimizer.as_ref().is_some_and(|it| matches!(it.method, Method::Muon(_)));
    let (mut worst, allowed) =
        (0f32, tolerance(if is_muon { Precision::Bf16 } else { settings.precision }));
    for ((what, expected), (_, found)) in expected.iter().zip(&found) {
        let scale = expected.iter().fold(f32::MIN_POSITIVE, |most, value| most.max(value.abs()));
        for (at, (expected, found)) in expected.iter().zip(found).enumerate() {
            let difference = (expected - found).abs() / scale;
            if difference.is_nan() || difference > allowed {
                let how = format!("element {at} of {what} is {found}, and on the CPU {expected}");
                return Err(Failure::Mismatch(how));
            }
            worst = worst.max(difference);
        }
    }
    Ok(worst)
}

/// Each round's output and gradients, and the inputs after an optimizer's step.
fn observe<D: Device>(
    case: &Case,
    (Trial { layout, .. }, plan): (&Trial, &Plan),
    key: Key,
    device: &mut D,
    [grads, more]: [&mut D::GradBuffer; 2],
    read: impl Fn(&mut D, &D::GradBuffer) -> Result<Vec<f32>>,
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
        device.backward(plan, None, grads)?;
        let values = read(device, grads)?;
        for parameter in layout.parameters() {
            let slot = &layout.slots()[parameter.slot];
            let gradient = &values[layout.gradients()[0].offset + parameter.gradient..];
            note(
                &format!("the gradient of {}", slot.variable.name),
                &gradient[..slot.range().len()],
            );
        }
        if case.optimizer.is_some() {
            // A second micro-batch, so that the sum of two is checked as well.
            device.forward(plan, &Batch::default(), key.at(round))?;
            device.backward(plan, None, more)?;
            device.add(grads, more)?;
            note("the sum of two gradients", &read(device, grads)?);
            device.update(grads, &[RATE], &mut vec![0.0; layout.total_names().len()])?;
            note("the updated inputs", &read_variables(device, layout)?);
        }
    }
    Ok(seen)
}
