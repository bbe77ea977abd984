//! Replaying a whole batch. For one that is not finite, this tells a bad sample from a bad device
//! from a run that has diverged.

use trainer_base::{Fault, FaultKind};
use trainer_control::{MicroBatch, Struck, Task};
use trainer_cpu::Cpu;
use trainer_graph::Device;

use super::Scene;
use crate::config::Refusal;
use crate::runner::{Runner, load_for, on_device};
use crate::supervisor::first_image;

const SAMPLES_SHOWN: usize = 10;

struct Bench<'a> {
    scene: &'a Scene,
    struck: &'a Struck,
    runner: Runner<Cpu>,
    sums: Vec<f32>,
}

pub fn redo(scene: &Scene, struck: &Struck) -> Result<Result<(), Fault>, Refusal> {
    let (image, is_exact) = weights(scene, struck.steps_before)?;
    if scene.run.sources.len() <= struck.order.task.set() {
        return Err(Refusal::new("data.eval", "the run's config has no such table"));
    }
    let outcome = Bench::new(scene, struck, &image).and_then(|mut bench| bench.examine());
    if outcome.is_ok() && !is_exact {
        tracing::info!("the run's own weights were not tried, so they may still be the cause");
    } else if outcome.is_ok() && struck.order.task.step().is_some() {
        tracing::info!(
            "every gradient is finite, from the same samples and weights; if the run's was not, \
             suspect the device that it ran on"
        );
    }
    Ok(outcome.map_err(|fault| fault.at_step(struck.order.task.step())))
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
        let mut runner = Runner::open(&scene.resolved.library, &scene.run.blueprint, 1)?;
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

    fn examine(&mut self) -> Result<(), Fault> {
        let Struck { order, revision, .. } = self.struck;
        let (mut total, mut bad, mut is_finite) = (0, Vec::new(), true);
        for micro in &order.work.micro_batches {
            total += micro.indices().count();
            if self.is_finite(micro)? {
                continue;
            }
            is_finite = false;
            for nth in (0..micro.places.len()).filter(|&nth| micro.places[nth].is_some()) {
                let mut alone =
                    MicroBatch { places: vec![None; micro.places.len()], ..micro.clone() };
                alone.places[nth] = micro.places[nth];
                bad.extend(
                    micro.places[nth].filter(|_| self.is_finite(&alone).is_ok_and(|it| !it)),
                );
            }
        }
        if is_finite {
            return Ok(());
        }
        let mut fault = Fault::new(FaultKind::NonFinite, "the loss or its gradient is not finite");
        if bad.is_empty() || 2 * bad.len() > total {
            let count = bad.len();
            return Err(fault.noting(format_args!(
                "No few samples are the cause ({count} of {total} are not finite alone), so the \
                 run has diverged. Try a lower optimizer.lr, or optimizer.clip_norm."
            )));
        }
        let load = trainer_loader::Load { revision: revision.clone(), ..Default::default() };
        for &index in bad.iter().take(SAMPLES_SHOWN) {
            let name = self.scene.name(order.task.set(), index, &load).unwrap_or_default();
            fault = fault.noting(format_args!("sample {index}: {name}"));
        }
        let count = bad.len();
        Err(fault.noting(format_args!(
            "The cause is a bad sample: {count} of {total} are not finite alone, and the rest are."
        )))
    }
}
