//! Checks that a scheduler gives valid learning rates through a run whose evaluations improve,
//! stall and get worse.

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::{Better, Decision, Evaluation, Figure, Mode, Progress};
use trainer_executor::LossRunner;
use trainer_sandbox::{Metric, Scheduler};

use super::harness::Harness;
use super::invariants::{Invariants, Probe, SaveRestore};
use super::metric::accumulate;
use super::network::Network;
use super::report::{Check, CheckLog, Failure, require};
use super::table;

/// Of the config's own run, the steps that are tried.
const MOST_STEPS: u64 = 100_000;
const MOST_REPEATED: usize = 2000;
/// A run with many evaluations, so that patience runs out.
const SHORT_RUN: RunLength = RunLength { steps_in_epoch: 5, planned_steps: 200 };

#[derive(Clone, Copy)]
struct RunLength {
    steps_in_epoch: u64,
    planned_steps: u64,
}

/// A step, and the evaluation that follows it at the end of an epoch.
type Turn = (Progress, Option<Evaluation>);

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (groups, _) = harness.resolved.config.optimizer.all_groups();
    if table::open(log, &harness.subject, keys, |it| Scheduler::open(it, &groups)).is_none() {
        return Ok(());
    }
    let (own_run, figures) = foresee(harness)?;
    let open = || Scheduler::open(&harness.subject, &groups);
    let script = log.obtain(Check::Rates, || {
        let mut own = follow(&mut open()?, own_run, &figures, groups.len())?;
        let told = format!("finite and not negative, through a run of {} steps", own.len());
        own.truncate(MOST_REPEATED);
        match follow(&mut open()?, SHORT_RUN, &figures, groups.len()) {
            // Its config need not suit a run of another length.
            Err(Failure::Fault(fault)) if fault.kind == FaultKind::PluginError => Ok((own, told)),
            short => Ok((short?, told)),
        }
    });
    let Some(script) = script else { return Ok(()) };

    let probes = script.iter().flat_map(|(progress, evaluation)| {
        let step = progress.step + 1;
        let title = format!("`decide` for step {step}");
        let observe = evaluation.as_ref().map(|evaluation| {
            let title = format!("`observe` after step {step}");
            Probe::new(title, |it: &mut Scheduler| it.observe(evaluation.clone()))
        });
        [Some(Probe::new(title, |it: &mut Scheduler| it.decide(*progress))), observe]
    });
    let save_restore = Some(SaveRestore { save: Scheduler::save, restore: Scheduler::restore });
    let probes = probes.flatten().collect();
    Invariants { open: &open, memory: Scheduler::memory, save_restore, probes }.examine(log);
    Ok(())
}

/// The length of the config's run, and the metrics that its evaluations have.
fn foresee(harness: &Harness) -> Result<(RunLength, Vec<Figure>), Fault> {
    let (config, (data, fields)) = (&harness.resolved.config, harness.batches(&[4])?);
    let steps_in_epoch = data.length.div_ceil(config.train.batch as u64);
    let start = config.train.length().plan(Progress { steps_in_epoch, ..Progress::default() });

    let objective =
        LossRunner::open(&harness.resolved.bind("loss"), &data, harness.limits())?.objective;
    let terms = objective.terms.iter().filter(|_| objective.terms.len() > 1).map(|it| &*it.name);
    let losses = ["loss"].into_iter().chain(terms).map(|name| (name, Better::WhenLower));
    let named = losses.chain(objective.metrics.iter().map(|it| (&*it.name, it.better)));
    let mut figures: Vec<_> = named.map(|(name, better)| Figure::new(name, 0.0, better)).collect();
    if !config.metrics.is_empty() {
        let batch = Network::open(harness, &data, &fields[0])?.run(Mode::Evaluate, &fields[0])?;
        for nth in 0..config.metrics.len() {
            let mut metric =
                Metric::open(&harness.resolved.bind(&format!("metrics.{nth}")), &data)?;
            let records = metric.records(batch.clone())?;
            figures.extend(accumulate(&mut metric, &records, batch.size)?);
        }
    }
    Ok((RunLength { steps_in_epoch, planned_steps: start.planned_steps }, figures))
}

/// Takes the scheduler through a run, until that ends or it stops it.
fn follow(
    scheduler: &mut Scheduler,
    RunLength { steps_in_epoch, planned_steps }: RunLength,
    figures: &[Figure],
    groups: usize,
) -> Result<Vec<Turn>, Failure> {
    let mut turns = Vec::new();
    for step in 0..planned_steps.min(MOST_STEPS) {
        let (epoch, step_in_epoch) = (step / steps_in_epoch, step % steps_in_epoch);
        let progress = Progress { step, epoch, step_in_epoch, steps_in_epoch, planned_steps };
        let Decision::Rates(rates) = scheduler.decide(progress)? else {
            turns.push((progress, None));
            break;
        };
        let (step, given) = (step + 1, rates.len());
        require!(
            given == groups,
            "for step {step} it gave {given} learning rates, and there are {groups} groups"
        );
        let are_usable = rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0);
        require!(
            are_usable,
            "for step {step} of {planned_steps} it gave the learning rates {rates:?}"
        );

        let evaluation = (step_in_epoch + 1 == steps_in_epoch).then(|| {
            let figures = figures.iter().map(|figure| at_epoch(figure, epoch)).collect();
            Evaluation { step, epoch: epoch + 1, figures }
        });
        evaluation.iter().try_for_each(|it| scheduler.observe(it.clone()))?;
        turns.push((progress, evaluation));
    }
    Ok(turns)
}

/// Better for five epochs, level for five, and then slowly worse, but for one new best.
fn at_epoch(figure: &Figure, epoch: u64) -> Figure {
    let error = match epoch {
        ..5 => 0.9 - 0.1 * epoch as f64,
        5..10 => 0.5,
        25 => 0.25,
        _ => 0.9 - 4.0 / epoch as f64,
    };
    let value = if figure.better == Better::WhenLower { error } else { 1.0 - error };
    Figure { value, ..figure.clone() }
}
