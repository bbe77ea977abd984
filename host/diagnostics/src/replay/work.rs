//! Replays a whole batch. For a non-finite one, this tells apart a bad sample, a bad device and a
//! run that has diverged.

use trainer_base::{ConfigError, Fault, FaultKind};
use trainer_control::{FailedWork, MicroBatch, Task};
use trainer_cpu::Cpu;
use trainer_executor::state::HostState;
use trainer_executor::{Executor, Input, TrainOptions, load_for, not_finite, on_device};
use trainer_setup::preflight::Run;
use trainer_setup::{empty_state, starting_state};

use super::OpenRun;

const SAMPLES_SHOWN: usize = 10;

struct StepReplay<'a> {
    opened: &'a OpenRun,
    failed_work: &'a FailedWork,
    executor: Executor<Cpu>,
    grads: Vec<f32>,
}

pub fn redo(opened: &OpenRun, failed_work: &FailedWork) -> Result<Result<(), Fault>, ConfigError> {
    if opened.run.sources.len() <= failed_work.order.task.set() {
        return Err(ConfigError::new("data.eval", "the run's config has no such table"));
    }
    let (state, is_exact) = weights(opened, failed_work.steps_before)?;
    let at_step = |fault: Fault| fault.at_step(failed_work.order.task.step());
    let is_finite =
        match StepReplay::new(opened, failed_work, &state).and_then(|mut it| it.suspects()) {
            Ok(suspects) => suspects.is_none(),
            Err(fault) => return Ok(Err(at_step(fault))),
        };
    if is_finite && is_exact && opened.was_not_finite {
        tracing::info!(
            "every gradient is finite, from the same samples and weights, so suspect the device that the run was on"
        );
    } else if is_finite && opened.was_not_finite {
        let why = "no sample is bad on its own, and the step's weights were not kept";
        return Err(ConfigError::new("the cause is unknown", why));
    }
    if is_finite {
        return Ok(Ok(()));
    }
    // Weights that have diverged fail on good samples too, so samples are tried with the initial
    // weights.
    let first = starting_state(&opened.resolved, &opened.run)?;
    let bad = StepReplay::new(opened, failed_work, &first).and_then(|mut it| it.suspects());
    Ok(Err(at_step(
        bad.map_or_else(
            |fault| fault,
            |bad| verdict(opened, failed_work, &bad.unwrap_or_default()),
        ),
    )))
}

fn verdict(
    opened: &OpenRun,
    FailedWork { order, revision, .. }: &FailedWork,
    bad: &[u64],
) -> Fault {
    let mut fault = not_finite();
    let total: usize = order.work.micro_batches.iter().map(|micro| micro.indices().count()).sum();
    if bad.is_empty() {
        let why = "Every sample is finite with the initial weights, so the run has diverged.";
        return fault
            .noting(format_args!("{why} Try a lower optimizer.lr, or optimizer.clip_norm."));
    }
    let load = trainer_loader::Load { revision: revision.clone(), ..Default::default() };
    for &index in bad.iter().take(SAMPLES_SHOWN) {
        let name = opened.name(order.task.set(), index, &load).unwrap_or_default();
        fault = fault.noting(format_args!("sample {index}: {name}"));
    }
    let cause = if bad.len() == total && total > 1 {
        "the model, the loss or all the data"
    } else {
        "a bad sample"
    };
    fault.noting(format_args!(
        "The cause is {cause}: {} of {total} failed alone, even with the initial weights.",
        bad.len()
    ))
}

/// The state after that many steps, or else the nearest before; and whether it is the exact one.
fn weights(opened: &OpenRun, step: u64) -> Result<(HostState, bool), ConfigError> {
    let checkpoints = opened.folder.checkpoints();
    let entries = checkpoints.list().map_err(|error| ConfigError::new("replay", error))?;
    let mut earlier = entries.iter().filter(|entry| entry.step <= step);
    let Run { state_layout, run_spec, .. } = &opened.run;
    let state = empty_state(state_layout, &run_spec.limits)?;
    let write = |buffer, bytes: &[u8]| state.write(buffer, bytes);
    let found = earlier.find(|entry| checkpoints.read(entry, state_layout, &write).is_ok());
    let (held, state) = match found {
        Some(entry) => (entry.step, state),
        None => (0, starting_state(&opened.resolved, &opened.run)?),
    };
    if held != step {
        tracing::warn!(
            "no checkpoint has the weights after step {step}; using those after step {held}"
        );
    }
    Ok((state, held == step))
}

impl<'a> StepReplay<'a> {
    fn new(
        opened: &'a OpenRun,
        failed_work: &'a FailedWork,
        state: &HostState,
    ) -> Result<Self, Fault> {
        let mut executor =
            Executor::<Cpu>::open(&opened.resolved.library, &opened.run.run_spec, &1)?;
        state.load_into(&mut executor.device).map_err(on_device)?;
        Ok(Self { opened, failed_work, executor, grads: vec![0.0; opened.run.layout.grad_len()] })
    }

    fn is_finite(&mut self, micro: &MicroBatch) -> Result<bool, Fault> {
        let FailedWork { order, revision, .. } = self.failed_work;
        let load = load_for(self.opened.run.run_spec.key, order, micro, revision.as_ref());
        let batch = self
            .opened
            .load(order.task.set(), &load)
            .map_err(|why| Fault::new(FaultKind::Io, why))??;
        let input = Input::new(self.opened.run.run_spec.key, order, micro, batch);
        if let Task::Train { frozen, observe, .. } = &order.task {
            let options = TrainOptions { frozen, wanted: observe };
            let output = self.executor.train_step(vec![input], options, &mut self.grads, &drop)?;
            output.into_pass(observe)?;
        } else {
            self.executor.run(&order.task, input, &drop)?;
        }
        Ok(self.grads.iter().all(|grad| grad.is_finite()))
    }

    /// `None` if the batch is finite, and else the samples that are non-finite on their own.
    fn suspects(&mut self) -> Result<Option<Vec<u64>>, Fault> {
        let mut suspects = None;
        for micro in &self.failed_work.order.work.micro_batches {
            if self.is_finite(micro)? {
                continue;
            }
            let found: &mut Vec<_> = suspects.get_or_insert_default();
            for index in micro.indices() {
                // Repeated, since some models cannot take a single sample.
                let places = micro.places.iter().map(|place| place.and(Some(index))).collect();
                if let Ok(false) = self.is_finite(&MicroBatch { places, ..micro.clone() }) {
                    found.push(index);
                }
            }
        }
        Ok(suspects)
    }
}
