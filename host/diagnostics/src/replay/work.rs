//! Replaying a whole batch. For one that is not finite, this tells a bad sample from a bad device
//! from a run that has diverged.

use trainer_base::{Fault, FaultKind, Refusal};
use trainer_control::{MicroBatch, Struck, Task};
use trainer_cpu::Cpu;
use trainer_executor::{Runner, load_for, on_device};
use trainer_graph::Device;
use trainer_setup::first_image;

use super::Scene;

const SAMPLES_SHOWN: usize = 10;

struct Bench<'a> {
    scene: &'a Scene,
    struck: &'a Struck,
    runner: Runner<Cpu>,
    sums: Vec<f32>,
}

pub fn redo(scene: &Scene, struck: &Struck) -> Result<Result<(), Fault>, Refusal> {
    if scene.run.sources.len() <= struck.order.task.set() {
        return Err(Refusal::new("data.eval", "the run's config has no such table"));
    }
    let (image, is_exact) = weights(scene, struck.steps_before)?;
    let at_step = |fault: Fault| fault.at_step(struck.order.task.step());
    let is_finite = match Bench::new(scene, struck, &image).and_then(|mut it| it.suspects()) {
        Ok(suspects) => suspects.is_none(),
        Err(fault) => return Ok(Err(at_step(fault))),
    };
    if is_finite && is_exact && scene.was_not_finite {
        tracing::info!(
            "every gradient is finite, from the same samples and weights, so suspect the device that the run was on"
        );
    } else if is_finite && scene.was_not_finite {
        let why = "no sample is bad in itself, and the weights that the step had are not kept";
        return Err(Refusal::new("there is no verdict", why));
    }
    if is_finite {
        return Ok(Ok(()));
    }
    // Weights that have diverged fail on sound samples too, so a sample is tried on the first ones.
    let first = first_image(&scene.resolved, &scene.run)?;
    let bad = Bench::new(scene, struck, &first).and_then(|mut it| it.suspects());
    Ok(Err(at_step(
        bad.map_or_else(|fault| fault, |bad| verdict(scene, struck, &bad.unwrap_or_default())),
    )))
}

fn verdict(scene: &Scene, Struck { order, revision, .. }: &Struck, bad: &[u64]) -> Fault {
    let mut fault = Fault::new(FaultKind::NonFinite, "the loss or its gradient is not finite");
    let total: usize = order.work.micro_batches.iter().map(|micro| micro.indices().count()).sum();
    if bad.is_empty() {
        let why = "Every sample is finite with the first weights, so the run has diverged.";
        return fault
            .noting(format_args!("{why} Try a lower optimizer.lr, or optimizer.clip_norm."));
    }
    let load = trainer_loader::Load { revision: revision.clone(), ..Default::default() };
    for &index in bad.iter().take(SAMPLES_SHOWN) {
        let name = scene.name(order.task.set(), index, &load).unwrap_or_default();
        fault = fault.noting(format_args!("sample {index}: {name}"));
    }
    let cause = if bad.len() == total && total > 1 {
        "the model, the loss or all the data"
    } else {
        "a bad sample"
    };
    fault.noting(format_args!(
        "The cause is {cause}: {} of {total} failed alone, even with the first weights.",
        bad.len()
    ))
}

/// The image after that many steps, or else the nearest before; and whether it is the very one.
fn weights(scene: &Scene, step: u64) -> Result<(Vec<u8>, bool), Refusal> {
    let checkpoints = scene.folder.checkpoints();
    let entries = checkpoints.list().map_err(|error| Refusal::new("replay", error))?;
    let mut earlier = entries.iter().filter(|entry| entry.step <= step);
    let found = earlier
        .find_map(|entry| Some((entry.step, checkpoints.read(entry, &scene.run.image).ok()?.1)));
    let (held, image) = match found {
        Some(found) => found,
        None => (0, first_image(&scene.resolved, &scene.run)?),
    };
    if held != step {
        tracing::warn!(
            "no checkpoint has the weights after step {step}; those after step {held} stand in"
        );
    }
    Ok((image, held == step))
}

impl<'a> Bench<'a> {
    fn new(scene: &'a Scene, struck: &'a Struck, mut image: &[u8]) -> Result<Self, Fault> {
        let mut runner = Runner::<Cpu>::open(&scene.resolved.library, &scene.run.blueprint, &1)?;
        let mut fill = |part: &mut [u8]| Ok(std::io::Read::read_exact(&mut image, part)?);
        runner.device.write_image(&mut fill).map_err(on_device)?;
        Ok(Self { scene, struck, runner, sums: vec![0.0; scene.run.layout.sums_len()] })
    }

    fn is_finite(&mut self, micro: &MicroBatch) -> Result<bool, Fault> {
        let Struck { order, revision, .. } = self.struck;
        let load = load_for(self.scene.run.blueprint.key, order, micro, revision.as_ref());
        let batch = self
            .scene
            .load(order.task.set(), &load)
            .map_err(|why| Fault::new(FaultKind::Io, why))??;
        let forward = self.runner.forward(order, micro, batch, &drop)?;
        if matches!(order.task, Task::Train { .. }) {
            self.runner.backward(&forward, &mut self.sums)?;
        }
        Ok(self.sums.iter().all(|sum| sum.is_finite()))
    }

    /// `None` if the batch is finite, and else the samples that are not finite alone.
    fn suspects(&mut self) -> Result<Option<Vec<u64>>, Fault> {
        let mut suspects = None;
        for micro in &self.struck.order.work.micro_batches {
            if self.is_finite(micro)? {
                continue;
            }
            let found: &mut Vec<_> = suspects.get_or_insert_default();
            for (nth, place) in micro.places.iter().enumerate().filter(|(_, it)| it.is_some()) {
                let mut alone =
                    MicroBatch { places: vec![None; micro.places.len()], ..micro.clone() };
                alone.places[nth] = *place;
                found.extend(place.filter(|_| self.is_finite(&alone).is_ok_and(|it| !it)));
            }
        }
        Ok(suspects)
    }
}
