//! Taking in what came of a job. Jobs come in order, and passes in the order of their samples.

use std::sync::Arc;

use trainer_base::Fault;
use trainer_core::Observation;

use super::{Job, Planner};
use crate::{Adviser, Advisers, BadSample, Event, Outcome, Pass, Step, Task};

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
    pub fn retire(&mut self, mut done: Done, advisers: &mut impl Advisers) -> Result<(), Fault> {
        for sample in done.bad_samples.drain(..) {
            if Arc::make_mut(&mut self.set_aside).add(&sample) {
                self.events.push_back(Event::SetAside(sample));
            }
        }
        match &done.job.task {
            Task::Train { .. } => return self.commit_step(done, advisers),
            Task::Evaluate => {
                self.evaluated.samples += done.samples as u64;
                for pass in done.passes {
                    self.evaluated.add(&pass);
                    advisers.fold(pass.records)?;
                }
            }
            Task::Score { .. } | Task::Read { .. } => {
                observations(done.passes).try_for_each(|seen| advisers.observe_samples(&seen))?;
            }
            Task::Revise(revision) => {
                self.events.push_back(Event::Revised { length: revision.length });
            }
            Task::Predict { .. } | Task::Skip { .. } | Task::Verify { .. } | Task::Probe { .. } => {
            }
        }
        Ok(())
    }

    /// The step commits even if a fault is returned.
    fn commit_step(&mut self, done: Done, advisers: &impl Advisers) -> Result<(), Fault> {
        let Done { job, outcome, passes, samples, computed, .. } = done;
        let (Task::Train { step, rates, .. }, Some((cursor, news, planned_steps))) =
            (job.task, job.after)
        else {
            unreachable!("a step is issued with its cursor")
        };
        let (mark, tally) = (&mut self.committed, &self.schedule.tally);
        if cursor.epoch != mark.cursor.epoch {
            (mark.observed, self.observed_bytes) = Default::default();
        }
        (mark.cursor, mark.set_aside) = (cursor, self.set_aside.clone());
        mark.history.extend(news);
        mark.skipped_steps.extend(outcome.is_none().then_some(step));
        mark.observed
            .extend(observations(passes).inspect(|seen| self.observed_bytes += bytes(seen)));

        let totals = outcome.iter().flat_map(|outcome| &outcome.totals);
        let totals: Vec<f64> = totals.copied().map(f64::from).collect();
        self.events.push_back(Event::Step(Step {
            step,
            epoch: job.epoch + 1,
            planned_steps,
            samples,
            skipped: outcome.is_none(),
            loss: outcome.as_ref().map_or(f64::NAN, |_| tally.loss(&totals)),
            rates,
            gradient_norm: outcome.map_or(f64::NAN, |outcome| outcome.gradient_norm),
            figures: tally.figures(&totals),
            computed,
        }));

        let most = self.schedule.limits.observed;
        if self.observed_bytes > most.bytes() {
            let how = format!("it observes more than {most} in an epoch (limits.observed)");
            return Err(advisers.blame(Adviser::Sampler, how));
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
