//! What to do next: epochs, steps, evaluations and the end. It knows nothing of ranks.

mod retire;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_base::limits::SAMPLER_REQUESTS;
use trainer_core::{Decision, Epoch, Evaluation, Progress, Request, Revision, Scoring};

pub(crate) use self::retire::Done;
use crate::decay::with_decays;
use crate::failure_counts::Place;
use crate::sampling::{EpochOrder, check_range};
use crate::train_state::with_rates;
use crate::{
    ControlPlugin, ControlPlugins, Cursor, EvalTotals, History, Notice, Schedule, SkippedSamples,
    Task, TrainState,
};

/// A task with its whole batch.
pub(crate) struct Job {
    pub task: Task,
    pub place: Place,
    pub epoch: u64,
    pub position: u64,
    pub indices: Vec<u64>,
    /// For a step: the cursor once it is decided, the history since the step before, and how many
    /// steps are planned.
    after: Option<(Cursor, History, u64)>,
}

/// The agenda is a stack of these, with the current one on top.
enum Stage {
    /// Puts the plugins back where the cursor has them.
    Rewind,
    Prepare {
        requests: usize,
    },
    Score {
        /// What each of its jobs is.
        task: Task,
        indices: Vec<u64>,
        position: usize,
    },
    Train(EpochOrder),
    /// An evaluation that is made only because the run ends is kept from the scheduler.
    Evaluate {
        position: u64,
        tell_scheduler: bool,
    },
}

/// The result of examining the top of the agenda.
enum Turn {
    Issue(Box<Job>),
    /// The agenda changed; look again.
    Moved,
    /// Nothing more can be decided until every job is done.
    Wait,
}

pub(crate) struct Planner {
    pub schedule: Schedule,
    agenda: Vec<Stage>,
    /// As far as jobs are issued.
    pub cursor: Cursor,
    /// Since the last step was issued.
    news: History,
    jobs_since_step: u64,
    evaluated_at: Option<u64>,
    has_stopped_early: bool,
    /// As of the last step that was retired.
    pub committed: TrainState,
    /// As of the last job of any kind that was retired.
    pub skipped_samples: Arc<SkippedSamples>,
    observed_bytes: usize,
    evaluated: EvalTotals,
    pub events: VecDeque<Notice>,
}

impl Planner {
    pub fn new(schedule: Schedule, train_state: TrainState) -> Self {
        let mut planner = Self {
            agenda: Vec::new(),
            cursor: train_state.cursor.clone(),
            news: History::default(),
            jobs_since_step: 0,
            evaluated_at: None,
            has_stopped_early: false,
            skipped_samples: train_state.skipped_samples.clone(),
            observed_bytes: train_state.observed.iter().map(|seen| retire::bytes(seen)).sum(),
            committed: train_state,
            evaluated: EvalTotals::default(),
            events: VecDeque::new(),
            schedule,
        };
        match planner.cursor.plan.clone() {
            Some(plan) => {
                planner.go_on_with(EpochOrder::new(planner.epoch(), plan, planner.cursor.position));
            }
            None => planner.agenda.push(Stage::Prepare { requests: 0 }),
        }
        planner.agenda.push(Stage::Rewind);
        planner
    }

    /// Whether every job of the run has been issued.
    pub fn is_finished(&self) -> bool {
        self.agenda.is_empty()
    }

    /// The next job, if it can be decided yet and no event waits to be taken. `idle` says that all
    /// earlier jobs are retired. After a fault it must not be called again.
    pub fn next(
        &mut self,
        idle: bool,
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Option<Job>, Fault> {
        while self.events.is_empty()
            && let Some(stage) = self.agenda.pop()
        {
            let turn = match stage {
                Stage::Rewind => {
                    control_plugins.rewind(&self.cursor.plugins, self.cursor.revision.as_ref());
                    Turn::Moved
                }
                Stage::Prepare { .. } if !idle => self.wait(stage),
                Stage::Prepare { requests } => self.prepare(requests, control_plugins)?,
                Stage::Score { task, indices, position } => {
                    self.score(task, indices, position, idle)
                }
                Stage::Train(order) => {
                    let step = Some(self.cursor.step + 1);
                    self.train(order, idle, control_plugins).map_err(|fault| fault.at_step(step))?
                }
                Stage::Evaluate { position, tell_scheduler } => {
                    self.evaluate(position, tell_scheduler, idle, control_plugins)?
                }
            };
            match turn {
                Turn::Issue(job) => return Ok(Some(*job)),
                Turn::Moved => {}
                Turn::Wait => break,
            }
        }
        Ok(None)
    }

    /// A job that is no part of the plan, and shares the place of the one before it.
    pub fn verification(&self) -> Job {
        self.job(Task::Verify { hand_over: None }, 0, Vec::new())
    }

    fn job(&self, task: Task, position: u64, indices: Vec<u64>) -> Job {
        let (place, epoch) = ((self.cursor.step, self.jobs_since_step), self.cursor.epoch);
        Job { task, place, epoch, position, indices, after: None }
    }

    fn issue(&mut self, task: Task, position: u64, indices: Vec<u64>) -> Turn {
        self.jobs_since_step += 1;
        Turn::Issue(self.job(task, position, indices).into())
    }

    fn wait(&mut self, stage: Stage) -> Turn {
        self.agenda.push(stage);
        Turn::Wait
    }

    fn epoch(&self) -> Epoch {
        let Cursor { epoch: number, train_length: dataset_length, .. } = self.cursor;
        let (batch, key) = (self.schedule.batching.batch, self.schedule.key.named("sampler"));
        Epoch { number, dataset_length, batch, key: key.at(number) }
    }

    fn is_over(&self) -> bool {
        let Cursor { length, step, epoch, .. } = self.cursor;
        length.is_reached(step, epoch)
            || self.schedule.cut_short_at == Some(step)
            || self.has_stopped_early
    }

    fn finish(&mut self) -> Turn {
        self.plan_evaluation(false);
        Turn::Moved
    }

    fn plan_evaluation(&mut self, tell_scheduler: bool) {
        let step = self.cursor.step;
        if self.schedule.eval_length > 0 && self.evaluated_at.replace(step) != Some(step) {
            self.agenda.push(Stage::Evaluate { position: 0, tell_scheduler });
        }
    }

    fn prepare(
        &mut self,
        requests: usize,
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Turn, Fault> {
        if self.is_over() {
            return Ok(self.finish());
        }
        if requests > SAMPLER_REQUESTS {
            let how = format!("it made {SAMPLER_REQUESTS} requests without beginning an epoch");
            return Err(control_plugins.blame(ControlPlugin::Sampler, how));
        }
        let (epoch, again) = (self.epoch(), Stage::Prepare { requests: requests + 1 });
        if requests == 0
            && let Some(revision) = control_plugins.rescan(epoch.number)?
        {
            return Ok(self.revise(revision, again));
        }
        let (task, indices) = match control_plugins.prepare(epoch)? {
            Request::Begin(plan) if plan.length == 0 => {
                return Err(control_plugins
                    .blame(ControlPlugin::Sampler, "it planned an empty epoch".into()));
            }
            Request::Begin(plan) => {
                let steps = plan.length.div_ceil(self.schedule.batching.batch as u64);
                self.news.steps_in_epochs.push(steps);
                self.agenda.push(Stage::Train(EpochOrder::new(epoch, plan.into(), 0)));
                return Ok(Turn::Moved);
            }
            Request::Revise(change) => {
                return Ok(self.revise(control_plugins.revise(change)?, again));
            }
            Request::Score(Scoring { indices, tensors }) => (Task::Score { tensors }, indices),
            Request::Read(Scoring { indices, tensors }) => (Task::Read { tensors }, indices),
        };
        check_range(&indices, epoch.dataset_length, control_plugins)?;
        self.agenda.extend([again, Stage::Score { task, indices, position: 0 }]);
        Ok(Turn::Moved)
    }

    fn revise(&mut self, revision: Arc<Revision>, next: Stage) -> Turn {
        self.cursor.train_length = revision.length;
        self.cursor.revision = Some(revision.clone());
        Arc::make_mut(&mut self.skipped_samples).revise();
        self.agenda.push(next);
        self.issue(Task::Revise(revision), 0, Vec::new())
    }

    fn score(&mut self, task: Task, indices: Vec<u64>, position: usize, idle: bool) -> Turn {
        let end = indices.len().min(position + self.schedule.batching.batch);
        if position < end {
            let turn = self.issue(task.clone(), position as u64, indices[position..end].to_vec());
            self.agenda.push(Stage::Score { task, indices, position: end });
            turn
        } else if idle {
            let is_scored = matches!(task, Task::Score { .. });
            self.events.extend(is_scored.then_some(Notice::Scored { samples: end }));
            Turn::Moved
        } else {
            self.wait(Stage::Score { task, indices, position })
        }
    }

    fn train(
        &mut self,
        mut order: EpochOrder,
        idle: bool,
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Turn, Fault> {
        if order.left() == 0 {
            return if idle {
                self.end_epoch(control_plugins)
            } else {
                Ok(self.wait(Stage::Train(order)))
            };
        }
        if self.is_over() {
            return Ok(self.finish());
        }
        let progress = self.progress(&order);
        let Decision::Rates(rates) = control_plugins.decide(progress)? else {
            return Ok(self.finish());
        };
        let groups = self.schedule.groups.len();
        if rates.len() != groups || !rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0) {
            let how =
                format!("it gave the learning rates {rates:?}; {groups} of 0 or more are needed");
            return Err(control_plugins.blame(ControlPlugin::Scheduler, how));
        }

        let rates = with_decays(rates, &self.schedule.decays, &progress);
        let position = order.position;
        let indices = order.take(self.schedule.batching.batch, control_plugins)?;
        let cursor = &mut self.cursor;
        cursor.plugins = control_plugins.states()?;
        (cursor.step, cursor.rates) = (cursor.step + 1, with_rates(cursor.rates, &rates));
        (cursor.plan, cursor.position) = (Some(order.plan.clone()), order.position);
        self.jobs_since_step = 0;

        let (frozen, observe) = (self.schedule.frozen(&progress), order.plan.observe.clone());
        let task = Task::Train { step: cursor.step, rates, frozen, observe };
        let after = Some((cursor.clone(), mem::take(&mut self.news), progress.planned_steps));
        self.go_on_with(order);
        Ok(Turn::Issue(Job { after, ..self.job(task, position, indices) }.into()))
    }

    /// Schedules what follows a step.
    fn go_on_with(&mut self, order: EpochOrder) {
        let ends_epoch = order.left() == 0;
        self.agenda.push(Stage::Train(order));
        if !ends_epoch && self.cursor.step.is_multiple_of(self.schedule.eval_every_steps) {
            self.plan_evaluation(true);
        }
    }

    fn progress(&self, order: &EpochOrder) -> Progress {
        let batch = self.schedule.batching.batch as u64;
        self.cursor.length.plan(Progress {
            step: self.cursor.step,
            epoch: self.cursor.epoch,
            step_in_epoch: order.position / batch,
            steps_in_epoch: order.plan.length.div_ceil(batch),
            planned_steps: 0,
        })
    }

    /// Observations wait until now so that no page depends on how far ahead orders were sent.
    fn end_epoch(&mut self, control_plugins: &mut impl ControlPlugins) -> Result<Turn, Fault> {
        self.committed
            .observed
            .iter()
            .try_for_each(|seen| control_plugins.observe_samples(seen))?;
        self.cursor.epoch += 1;
        self.agenda.push(Stage::Prepare { requests: 0 });
        if self.cursor.epoch.is_multiple_of(self.schedule.eval_every_epochs)
            || self.cursor.step.is_multiple_of(self.schedule.eval_every_steps)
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
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Turn, Fault> {
        let length = self.schedule.eval_length;
        let end = length.min(position.saturating_add(self.schedule.batching.batch as u64));
        if position < end {
            self.agenda.push(Stage::Evaluate { position: end, tell_scheduler });
            let indices = self.schedule.eval_order.indices(position..end).collect();
            return Ok(self.issue(Task::Evaluate, position, indices));
        }
        if !idle {
            return Ok(self.wait(Stage::Evaluate { position, tell_scheduler }));
        }
        let mut figures = self.evaluated.metrics(&self.schedule.loss_formula);
        let EvalTotals { samples, confusion, .. } = mem::take(&mut self.evaluated);
        figures.extend(control_plugins.metrics()?);
        let evaluation = Evaluation { step: self.cursor.step, epoch: self.cursor.epoch, figures };
        if tell_scheduler {
            control_plugins.observe_evaluation(&evaluation)?;
            self.news.evaluations.push(evaluation.clone().into());
        }
        let skipped = length - samples;
        self.events.push_back(Notice::Evaluated { evaluation, samples, skipped, confusion });
        let so_far = self
            .committed
            .history
            .evaluations
            .iter()
            .chain(&self.news.evaluations)
            .map(Arc::as_ref);
        if let Some(rule) =
            self.schedule.early_stopping.as_ref().filter(|it| tell_scheduler && it.is_due(so_far))
        {
            self.has_stopped_early = true;
            self.events.push_back(Notice::StoppedEarly {
                metric: rule.metric.clone(),
                evaluations: rule.patience,
            });
        }
        Ok(Turn::Moved)
    }
}
