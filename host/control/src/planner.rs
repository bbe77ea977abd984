//! What to do next: epochs, steps, evaluations and the end. It knows nothing of ranks.

use std::collections::VecDeque;
use std::mem;

use trainer_base::limits::SAMPLER_REQUESTS;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::{
    Better, Decision, Epoch, Evaluation, Figure, Key, Observation, Progress, Request, Scoring,
};

use crate::sampling::{EpochOrder, check_range};
use crate::{Batching, Outcome, Tally, Task};

/// The run, as the config lays it down.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub key: Key,
    pub batching: Batching,
    pub epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub train_length: u64,
    /// 0 when there is no evaluation set.
    pub eval_length: u64,
    /// 0 for never. The final weights are evaluated in any case.
    pub eval_every_epochs: u64,
    pub eval_every_steps: u64,
    pub groups: usize,
    pub tally: Tally,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug)]
pub enum Adviser {
    Sampler,
    Scheduler,
}

/// The sampler, scheduler, metrics and training set, as the coordinator calls them. What each one
/// is asked, and in what order, does not depend on timing.
pub trait Advisers {
    fn prepare(&mut self, epoch: Epoch) -> Result<Request, Fault>;
    /// Exactly `count` indices.
    fn page(&mut self, epoch: Epoch, first: u64, count: usize) -> Result<Vec<u64>, Fault>;
    fn observe_samples(&mut self, observation: Observation) -> Result<(), Fault>;
    /// Gives the training set's new length.
    fn revise(&mut self, revision: &[u8]) -> Result<u64, Fault>;
    fn decide(&mut self, progress: Progress) -> Result<Decision, Fault>;
    fn observe_evaluation(&mut self, evaluation: Evaluation) -> Result<(), Fault>;
    /// Takes one micro-batch's records, for each metric.
    fn fold(&mut self, records: &[Vec<String>]) -> Result<(), Fault>;
    fn figures(&mut self) -> Result<Vec<Figure>, Fault>;
    fn blame(&self, adviser: Adviser, how: String) -> Fault;
}

/// What has become true.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Step {
        step: u64,
        /// From 1, as `step` is.
        epoch: u64,
        planned_steps: u64,
        samples: usize,
        loss: f64,
        rates: Vec<f64>,
        gradient_norm: f64,
        figures: Vec<Figure>,
        /// How many micro-batches each rank computed.
        computed: Vec<usize>,
    },
    Evaluated {
        evaluation: Evaluation,
        samples: u64,
    },
    Scored {
        samples: usize,
    },
    Revised {
        length: u64,
    },
    /// Every rank holds the same final state, and one has handed it over.
    Finished,
}

/// A task with its whole batch.
pub(crate) struct Job {
    pub task: Task,
    pub epoch: u64,
    pub position: u64,
    pub indices: Vec<u64>,
    planned_steps: u64,
}

/// The agenda is a stack of these, with the current one on top.
enum Stage {
    Prepare {
        requests: usize,
    },
    Score {
        scoring: Scoring,
        position: usize,
    },
    Train(EpochOrder),
    /// An evaluation that is made only because the run ends is kept from the scheduler.
    Evaluate {
        position: u64,
        tell_scheduler: bool,
    },
    Export,
}

/// What looking at the top of the agenda came to.
enum Turn {
    Issue(Job),
    /// The agenda changed; look again.
    Moved,
    /// Nothing more can be decided until every job is done.
    Wait,
}

pub(crate) struct Planner {
    schedule: Schedule,
    agenda: Vec<Stage>,
    /// Steps issued, and epochs completed.
    step: u64,
    epoch: u64,
    evaluated_at: Option<u64>,
    eval_totals: Vec<f64>,
    observed: Vec<Observation>,
    observed_bytes: usize,
    pub events: VecDeque<Event>,
}

impl Planner {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            eval_totals: vec![0.0; schedule.tally.names.len()],
            schedule,
            agenda: vec![Stage::Prepare { requests: 0 }],
            step: 0,
            epoch: 0,
            evaluated_at: None,
            observed: Vec::new(),
            observed_bytes: 0,
            events: VecDeque::new(),
        }
    }

    /// The next job, if it can be decided yet and no event waits to be taken. `idle` says that all
    /// earlier jobs are retired.
    pub fn next(&mut self, idle: bool, advisers: &mut impl Advisers) -> Result<Option<Job>, Fault> {
        while self.events.is_empty()
            && let Some(stage) = self.agenda.pop()
        {
            let turn = match stage {
                Stage::Prepare { .. } if !idle => self.wait(stage),
                Stage::Prepare { requests } => self.prepare(requests, advisers)?,
                Stage::Score { scoring, position } => self.score(scoring, position, idle),
                Stage::Train(order) => {
                    let step = Some(self.step + 1);
                    self.train(order, idle, advisers).map_err(|fault| fault.at_step(step))?
                }
                Stage::Evaluate { position, tell_scheduler } => {
                    self.evaluate(position, tell_scheduler, idle, advisers)?
                }
                Stage::Export => self.issue(Task::Export { hand_over: true }, 0, Vec::new()),
            };
            match turn {
                Turn::Issue(job) => return Ok(Some(job)),
                Turn::Moved => {}
                Turn::Wait => break,
            }
        }
        Ok(None)
    }

    fn wait(&mut self, stage: Stage) -> Turn {
        self.agenda.push(stage);
        Turn::Wait
    }

    fn issue(&self, task: Task, position: u64, indices: Vec<u64>) -> Turn {
        Turn::Issue(self.job(task, position, indices))
    }

    fn job(&self, task: Task, position: u64, indices: Vec<u64>) -> Job {
        Job { task, epoch: self.epoch, position, indices, planned_steps: 0 }
    }

    fn is_over(&self) -> bool {
        self.schedule.epochs.is_some_and(|epochs| self.epoch >= epochs)
            || self.schedule.max_steps.is_some_and(|steps| self.step >= steps)
    }

    fn finish(&mut self) -> Turn {
        self.agenda.push(Stage::Export);
        self.plan_evaluation(false);
        Turn::Moved
    }

    fn plan_evaluation(&mut self, tell_scheduler: bool) {
        if self.schedule.eval_length > 0 && self.evaluated_at.replace(self.step) != Some(self.step)
        {
            self.agenda.push(Stage::Evaluate { position: 0, tell_scheduler });
        }
    }

    fn prepare(&mut self, requests: usize, advisers: &mut impl Advisers) -> Result<Turn, Fault> {
        if self.is_over() {
            return Ok(self.finish());
        }
        if requests > SAMPLER_REQUESTS {
            let how = format!("it made {SAMPLER_REQUESTS} requests without beginning an epoch");
            return Err(advisers.blame(Adviser::Sampler, how));
        }
        let dataset_length = self.schedule.train_length;
        let key = self.schedule.key.named("sampler").at(self.epoch);
        let epoch = Epoch { number: self.epoch, dataset_length, key };
        let again = Stage::Prepare { requests: requests + 1 };
        match advisers.prepare(epoch)? {
            Request::Begin(plan) if plan.length == 0 => {
                return Err(advisers.blame(Adviser::Sampler, "it planned an empty epoch".into()));
            }
            Request::Begin(plan) => self.agenda.push(Stage::Train(EpochOrder::new(epoch, plan))),
            Request::Score(scoring) => {
                check_range(&scoring.indices, dataset_length, advisers)?;
                self.agenda.extend([again, Stage::Score { scoring, position: 0 }]);
            }
            Request::Revise(bytes) => {
                let length = advisers.revise(&bytes)?;
                self.schedule.train_length = length;
                self.agenda.push(again);
                return Ok(self.issue(Task::Revise { bytes, length }, 0, Vec::new()));
            }
        }
        Ok(Turn::Moved)
    }

    fn score(&mut self, scoring: Scoring, position: usize, idle: bool) -> Turn {
        let end = scoring.indices.len().min(position + self.schedule.batching.batch);
        if position < end {
            let task = Task::Score { tensors: scoring.tensors.clone() };
            let turn = self.issue(task, position as u64, scoring.indices[position..end].to_vec());
            self.agenda.push(Stage::Score { scoring, position: end });
            turn
        } else if idle {
            self.events.push_back(Event::Scored { samples: end });
            Turn::Moved
        } else {
            self.wait(Stage::Score { scoring, position })
        }
    }

    fn train(
        &mut self,
        mut order: EpochOrder,
        idle: bool,
        advisers: &mut impl Advisers,
    ) -> Result<Turn, Fault> {
        if order.left() == 0 {
            return if idle {
                self.end_epoch(advisers)
            } else {
                Ok(self.wait(Stage::Train(order)))
            };
        }
        if self.is_over() {
            return Ok(self.finish());
        }
        let progress = self.progress(&order);
        let Decision::Rates(rates) = advisers.decide(progress)? else { return Ok(self.finish()) };
        let groups = self.schedule.groups;
        if rates.len() != groups || !rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0) {
            let how = format!("it gave the rates {rates:?}; {groups} of 0 or more are needed");
            return Err(advisers.blame(Adviser::Scheduler, how));
        }

        let position = order.position;
        let indices = order.take(self.schedule.batching.batch, advisers)?;
        self.step += 1;
        let task = Task::Train { step: self.step, rates, observe: order.plan.observe.clone() };
        let job =
            Job { planned_steps: progress.planned_steps, ..self.job(task, position, indices) };
        let ends_epoch = order.left() == 0;
        self.agenda.push(Stage::Train(order));
        if !ends_epoch && self.step.is_multiple_of(self.schedule.eval_every_steps) {
            self.plan_evaluation(true);
        }
        Ok(Turn::Issue(job))
    }

    /// Later epochs are taken to be as long as this one.
    fn progress(&self, order: &EpochOrder) -> Progress {
        let batch = self.schedule.batching.batch as u64;
        let (step_in_epoch, steps_in_epoch) =
            (order.position / batch, order.plan.length.div_ceil(batch));
        let by_epochs = self.schedule.epochs.map(|epochs| {
            (epochs - self.epoch)
                .saturating_mul(steps_in_epoch)
                .saturating_add(self.step - step_in_epoch)
        });
        let planned_steps = by_epochs.into_iter().chain(self.schedule.max_steps).min().unwrap_or(0);
        Progress {
            step: self.step,
            epoch: self.epoch,
            step_in_epoch,
            steps_in_epoch,
            planned_steps,
        }
    }

    /// Observations wait until now so that no page depends on how far ahead orders were sent.
    fn end_epoch(&mut self, advisers: &mut impl Advisers) -> Result<Turn, Fault> {
        self.observed_bytes = 0;
        self.observed.drain(..).try_for_each(|seen| advisers.observe_samples(seen))?;
        self.epoch += 1;
        self.agenda.push(Stage::Prepare { requests: 0 });
        if self.epoch.is_multiple_of(self.schedule.eval_every_epochs)
            || self.step.is_multiple_of(self.schedule.eval_every_steps)
        {
            self.plan_evaluation(true);
        }
        Ok(Turn::Moved)
    }

    fn evaluate(
        &mut self,
        position: u64,
        tell_scheduler: bool,
        idle: bool,
        advisers: &mut impl Advisers,
    ) -> Result<Turn, Fault> {
        let samples = self.schedule.eval_length;
        let end = samples.min(position.saturating_add(self.schedule.batching.batch as u64));
        if position < end {
            self.agenda.push(Stage::Evaluate { position: end, tell_scheduler });
            return Ok(self.issue(Task::Evaluate, position, (position..end).collect()));
        }
        if !idle {
            return Ok(self.wait(Stage::Evaluate { position, tell_scheduler }));
        }
        let tally = &self.schedule.tally;
        let totals = mem::replace(&mut self.eval_totals, vec![0.0; tally.names.len()]);
        let mut figures = vec![Figure::new("loss", tally.loss(&totals), Better::WhenLower)];
        figures.extend(tally.figures(&totals));
        figures.extend(advisers.figures()?);
        let evaluation = Evaluation { step: self.step, epoch: self.epoch, figures };
        if tell_scheduler {
            advisers.observe_evaluation(evaluation.clone())?;
        }
        self.events.push_back(Event::Evaluated { evaluation, samples });
        Ok(Turn::Moved)
    }

    /// Takes in a job that every rank has done. Jobs come in order, and outcomes in rank order,
    /// which is the order of the samples.
    pub fn retire(
        &mut self,
        job: Job,
        outcomes: Vec<Outcome>,
        advisers: &mut impl Advisers,
    ) -> Result<(), Fault> {
        let first = &outcomes[0];
        let differs =
            |other: &Outcome| other.digest != first.digest || other.totals != first.totals;
        if let Some(rank) = outcomes.iter().position(differs) {
            let message = "its state differs from rank 0's, which it should equal bit for bit";
            return Err(Fault::new(FaultKind::Divergence, message).on_rank(rank));
        }
        let totals: Vec<f64> = first.totals.iter().copied().map(f64::from).collect();
        let gradient_norm = first.gradient_norm;
        let computed = outcomes.iter().map(|outcome| outcome.passes.len()).collect();
        let mut passes = outcomes.into_iter().flat_map(|outcome| outcome.passes);
        match job.task {
            Task::Train { step, rates, .. } => {
                let tally = &self.schedule.tally;
                self.events.push_back(Event::Step {
                    step,
                    epoch: job.epoch + 1,
                    planned_steps: job.planned_steps,
                    samples: job.indices.len(),
                    loss: tally.loss(&totals),
                    rates,
                    gradient_norm,
                    figures: tally.figures(&totals),
                    computed,
                });
                passes
                    .filter_map(|pass| pass.observation)
                    .try_for_each(|seen| self.hold(seen, advisers))?;
            }
            Task::Evaluate | Task::Predict => passes.try_for_each(|pass| {
                let sums = self.eval_totals.iter_mut().zip(&pass.totals);
                sums.for_each(|(sum, &part)| *sum += f64::from(part));
                advisers.fold(&pass.records)
            })?,
            Task::Score { .. } => {
                passes
                    .filter_map(|pass| pass.observation)
                    .try_for_each(|seen| advisers.observe_samples(seen))?;
            }
            Task::Revise { length, .. } => self.events.push_back(Event::Revised { length }),
            Task::Export { .. } => self.events.push_back(Event::Finished),
        }
        Ok(())
    }

    fn hold(&mut self, observation: Observation, advisers: &impl Advisers) -> Result<(), Fault> {
        let tensors: usize = observation.tensors.iter().map(|(_, tensor)| tensor.bytes()).sum();
        self.observed_bytes += tensors + size_of_val(&observation.indices[..]);
        let most = self.schedule.limits.observed;
        if self.observed_bytes > most.bytes() {
            let how = format!("it observes more than {most} in an epoch (limits.observed)");
            return Err(advisers.blame(Adviser::Sampler, how));
        }
        self.observed.push(observation);
        Ok(())
    }
}
