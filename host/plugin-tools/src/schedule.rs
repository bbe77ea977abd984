//! Takes a scheduler through a run whose evaluations improve, stall and get worse.

use trainer_base::Fault;
use trainer_core::{Better, Decision, Evaluation, Figure, Mode, Progress};
use trainer_executor::{LossRunner, StatefulCall};
use trainer_sandbox::{Metric, Scheduler};

use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;

/// Each step's calls are kept, so even with time to spare a run is cut here.
const MOST_STEPS: u64 = 2_000_000;

#[derive(Clone)]
pub struct Run {
    pub steps_in_epoch: u64,
    pub planned_steps: u64,
    /// The metrics that its evaluations have.
    pub figures: Vec<Figure>,
    /// How far from perfect they are after each epoch, if it evaluates.
    pub error: Option<fn(u64) -> f64>,
}

pub struct Schedule {
    /// By group, and then by step.
    pub rates: Vec<Vec<f64>>,
    pub calls: Vec<StatefulCall>,
    /// Whether the scheduler ended the run.
    pub has_stopped: bool,
}

impl Run {
    pub fn of_config(harness: &Harness) -> Result<Self, Fault> {
        let (config, mut training) = (&harness.resolved.config, harness.data(Mode::Train)?);
        let data = training.description().clone();
        let steps_in_epoch = data.length.div_ceil(config.train.batch as u64);
        let start = config.train.length().plan(Progress { steps_in_epoch, ..Progress::default() });

        let objective = LossRunner::open(&harness.bind("loss"), &data, harness.limits())?.objective;
        let terms =
            objective.terms.iter().filter(|_| objective.terms.len() > 1).map(|it| &*it.name);
        let losses = ["loss"].into_iter().chain(terms).map(|name| (name, Better::WhenLower));
        let named = losses.chain(objective.metrics.iter().map(|it| (&*it.name, it.better)));
        let mut figures: Vec<_> =
            named.map(|(name, better)| Figure::new(name, 0.0, better)).collect();
        if !config.metrics.is_empty() {
            let first = harness.batches(&mut training, &[4])?.remove(0);
            let fields = harness.batches(&mut harness.data(Mode::Evaluate)?, &[4])?.remove(0);
            let batch = Network::open(harness, &training, &first)?.run(Mode::Evaluate, &fields)?;
            for nth in 0..config.metrics.len() {
                let mut metric = Metric::open(&harness.bind(&format!("metrics.{nth}")), &data)?;
                let records = metric.records(batch.clone())?;
                figures.extend(metric.fold(&records).and_then(|()| metric.finish())?);
            }
        }
        Ok(Self {
            steps_in_epoch,
            planned_steps: start.planned_steps,
            figures,
            error: Some(usual_error),
        })
    }

    /// Until the run ends, or the scheduler stops it, or there is no more time.
    pub fn follow(
        &self,
        scheduler: &mut Scheduler,
        groups: usize,
        has_time: impl Fn() -> bool,
    ) -> Result<Schedule, Failure> {
        let Self { steps_in_epoch, planned_steps, .. } = *self;
        let (mut all, mut calls) = (vec![Vec::new(); groups], Vec::new());
        for step in (0..planned_steps.min(MOST_STEPS)).take_while(|&step| step == 0 || has_time()) {
            let (epoch, step_in_epoch) = (step / steps_in_epoch, step % steps_in_epoch);
            let progress = Progress { step, epoch, step_in_epoch, steps_in_epoch, planned_steps };
            calls.push(StatefulCall::Decide(progress));
            let Decision::Rates(rates) = scheduler.decide(progress)? else {
                return Ok(Schedule { rates: all, calls, has_stopped: true });
            };
            let (step, given) = (step + 1, rates.len());
            require!(
                given == groups,
                "for step {step} the number of learning rates is {given}, and of groups {groups}"
            );
            let are_usable = rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0);
            require!(
                are_usable,
                "for step {step} of {planned_steps} it gave the learning rates {rates:?}"
            );
            all.iter_mut().zip(rates).for_each(|(group, rate)| group.push(rate));

            if let Some(error) = self.error.filter(|_| step_in_epoch + 1 == steps_in_epoch) {
                let figures =
                    self.figures.iter().map(|figure| with_error(figure, error(epoch))).collect();
                let evaluation = Evaluation { step, epoch: epoch + 1, figures };
                scheduler.observe(evaluation.clone())?;
                calls.push(StatefulCall::ObserveEvaluation(evaluation));
            }
        }
        Ok(Schedule { rates: all, calls, has_stopped: false })
    }
}

/// Better for five epochs, level for five, and then slowly worse, but for one new best.
fn usual_error(epoch: u64) -> f64 {
    match epoch {
        ..5 => 0.9 - 0.1 * epoch as f64,
        5..10 => 0.5,
        25 => 0.25,
        _ => 0.9 - 4.0 / epoch as f64,
    }
}

fn with_error(figure: &Figure, error: f64) -> Figure {
    let value = if figure.better == Better::WhenLower { error } else { 1.0 - error };
    Figure { value, ..figure.clone() }
}
