//! Processes a finished job. Jobs come in order, and passes in the order of their samples.

use std::sync::Arc;

use trainer_base::Fault;
use trainer_core::Observation;

use super::{Job, Planner};
use crate::{BadSample, ControlPlugin, ControlPlugins, Notice, Outcome, Pass, Step, Task};

pub(crate) struct Done {
    pub job: Job,
    /// `None` for a step that was skipped.
    pub outcome: Option<Outcome>,
    pub passes: Vec<Pass>,
    pub samples: usize,
    pub computed: Vec<(usize, usize)>,
    pub bad_samples: Vec<BadSample>,
}

impl Planner {
    pub fn retire(
        &mut self,
        mut done: Done,
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<(), Fault> {
        for sample in done.bad_samples.drain(..) {
            if Arc::make_mut(&mut self.skipped_samples).add(&sample) {
                self.events.push_back(Notice::SampleSkipped(sample));
            }
        }
        match &done.job.task {
            Task::Train { .. } => return self.commit_step(done, control_plugins),
            Task::Evaluate => {
                self.evaluated.samples += done.samples as u64;
                for pass in done.passes {
                    self.evaluated.add(&pass);
                    control_plugins.fold(pass.records)?;
                }
            }
            Task::Score { .. } | Task::Read { .. } => {
                observations(done.passes)
                    .try_for_each(|seen| control_plugins.observe_samples(&seen))?;
            }
            Task::Revise(revision) => {
                self.events.push_back(Notice::Revised { length: revision.length });
            }
            Task::Predict { .. }
            | Task::Skip { .. }
            | Task::Verify { .. }
            | Task::Restore { .. }
            | Task::Probe { .. } => {}
        }
        Ok(())
    }

    /// The step commits even if a fault is returned.
    fn commit_step(
        &mut self,
        done: Done,
        control_plugins: &impl ControlPlugins,
    ) -> Result<(), Fault> {
        let Done { job, outcome, passes, samples, computed, .. } = done;
        let (Task::Train { step, mut rates, .. }, Some((cursor, news, planned_steps))) =
            (job.task, job.after)
        else {
            unreachable!("a step is issued with its cursor")
        };
        let (train_state, loss_formula) = (&mut self.committed, &self.schedule.loss_formula);
        if cursor.epoch != train_state.cursor.epoch {
            (train_state.observed, self.observed_bytes) = Default::default();
        }
        (train_state.cursor, train_state.skipped_samples) = (cursor, self.skipped_samples.clone());
        train_state.history.extend(news);
        train_state.skipped_steps.extend(outcome.is_none().then_some(step));
        train_state
            .observed
            .extend(observations(passes).inspect(|seen| self.observed_bytes += bytes(seen)));

        let totals = outcome.iter().flat_map(|outcome| &outcome.totals);
        let totals: Vec<f64> = totals.copied().map(f64::from).collect();
        let decays = rates.drain(self.schedule.groups.len()..).map(|rate| 1.0 - rate).collect();
        self.events.push_back(Notice::Step(Step {
            step,
            epoch: job.epoch + 1,
            planned_steps,
            samples,
            skipped: outcome.is_none(),
            loss: outcome.as_ref().map_or(f64::NAN, |_| loss_formula.loss(&totals)),
            rates,
            decays,
            gradient_norm: outcome.map_or(f64::NAN, |outcome| outcome.gradient_norm),
            figures: loss_formula.metrics(&totals),
            computed,
        }));

        let most = self.schedule.limits.observed;
        if self.observed_bytes > most.bytes() {
            let how = format!("it observes more than {most} in an epoch (limits.observed)");
            return Err(control_plugins.blame(ControlPlugin::Sampler, how));
        }
        Ok(())
    }
}

fn observations(passes: Vec<Pass>) -> impl Iterator<Item = Arc<Observation>> {
    passes.into_iter().filter_map(|pass| pass.observation).map(Arc::new)
}

pub(super) fn bytes(observation: &Observation) -> usize {
    let tensors: usize = observation.tensors.iter().map(|(_, tensor)| tensor.bytes()).sum();
    tensors + size_of_val(&observation.indices[..])
}
