//! Checks that a scheduler gives usable learning rates to one group and to several, and plots them.

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::Group;
use trainer_executor::StatefulCall;
use trainer_sandbox::Scheduler;

use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::stateful::Stateful;
use super::table;
use crate::failure::{Failure, require, unless_refused};
use crate::harness::Harness;
use crate::schedule::{Run, Schedule};

const PLOT_COLUMNS: usize = 60;
const PLOT_ROWS: usize = 5;
/// Beside the default one. They are in no order that sorting would give.
const GROUPS: [&str; 2] = ["head", "body"];

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (groups, _) = harness.resolved.config.optimizer.all_groups();
    if table::open(log, &harness.subject, keys, |it| Scheduler::open(it, &groups)).is_none() {
        return Ok(());
    }
    let (run, open) = (Run::of_config(harness)?, || Scheduler::open(&harness.subject, &groups));
    // With many evaluations, so that patience runs out.
    let short = Run { steps_in_epoch: 5, planned_steps: 200, ..run.clone() };
    let schedules = log.obtain(Check::Rates, || {
        let own = run.follow(&mut open()?, groups.len(), harness.timer())?;
        let (steps, planned) = (own.rates[0].len(), run.planned_steps);
        let is_whole = own.has_stopped || steps as u64 == planned;
        let moves = own.rates.iter().flatten().any(|&rate| rate > 0.0);
        require!(moves || !is_whole, "in all of its {steps} steps, no learning rate is above 0");
        let moves_at = |step: &usize| own.rates.iter().any(|group| group[*step] > 0.0);
        let last = (0..steps).rfind(moves_at).map_or(0, |step| step + 1);
        // The example in a schema may be for a run of another length.
        require!(
            2 * last >= steps || !is_whole || harness.is_synthetic,
            "no learning rate is above 0 after step {last} of {steps}"
        );
        let rest = if is_whole { "" } else { "; --all tries the later ones" };
        let told = format!("finite and not negative, through {steps} steps of {planned}{rest}");

        match short.follow(&mut open()?, groups.len(), || true) {
            // Its config need not suit a run of another length.
            Err(Failure::Fault(fault)) if fault.kind == FaultKind::PluginError => {
                Ok((vec![own], told))
            }
            short => Ok((vec![own, short?], told)),
        }
    });
    let Some(schedules) = schedules else { return Ok(()) };
    let Schedule { rates, has_stopped, .. } = &schedules[0];
    for (group, rates) in groups.iter().zip(rates).filter(|(_, rates)| !rates.is_empty()).take(3) {
        let (name, first, last) = (&group.name, rates[0], rates[rates.len() - 1]);
        let end = if *has_stopped { ", where it stops the run" } else { "" };
        let told = format!("`{name}`: from {first:.2e} to {last:.2e} at step {}{end}", rates.len());
        log.note("schedule", told, plot(rates));
    }
    log.check(Check::Groups, || other_groups(harness, &run, &groups[0]));
    log.check(Check::Direction, || direction(&short, &open, groups.len()));

    let runs = schedules.into_iter().map(|it| it.calls.into_iter().filter_map(probe).collect());
    let (memory, save, restore) = (Scheduler::memory, Scheduler::save, Scheduler::restore);
    Stateful { open: &open, memory, save, restore, runs: runs.collect() }.examine(log);
    Ok(())
}

/// It must not cut a run that gets steadily better, and yet leave one that gets steadily worse.
fn direction(run: &Run, open: &dyn Fn() -> Result<Scheduler, Fault>, groups: usize) -> CheckResult {
    let _quiet = silence();
    let sum_of_rates = |error| {
        let schedule = Run { error, ..run.clone() }.follow(&mut open()?, groups, || true);
        let schedule = schedule.map_err(|_| Failure::Skip("it refuses a run of another length"))?;
        Ok::<f64, Failure>(schedule.rates.iter().flatten().sum())
    };
    // Within a narrow band, so that a scheduler which waits for some value sees none pass.
    let improving = sum_of_rates(Some(|epoch| 0.39 - 0.002 * epoch as f64))?;
    let worsening = sum_of_rates(Some(|epoch| 0.31 + 0.002 * epoch as f64))?;
    require!(
        improving >= worsening || worsening != sum_of_rates(None)?,
        "it lowers the learning rates, or stops, when every metric improves, and not when all worsen"
    );
    Ok("improving metrics cut nothing short".into())
}

fn other_groups(harness: &Harness, run: &Run, default: &Group) -> CheckResult {
    let _quiet = silence();
    // The rates by group, for groups at these multiples of the config's.
    let rates_of = |factors: &[f64]| -> Result<Option<Vec<Vec<f64>>>, Failure> {
        let groups = Vec::from_iter(factors.iter().enumerate().map(|(nth, factor)| Group {
            name: [&*default.name, GROUPS[0], GROUPS[1]][nth].into(),
            rate: factor * default.rate,
        }));
        let when = |failure: Failure| failure.when(format_args!("with {} groups", groups.len()));
        let opened = unless_refused(Scheduler::open(&harness.subject, &groups));
        let Some(mut scheduler) = opened.map_err(|fault| when(fault.into()))? else {
            return Ok(None);
        };
        run.follow(&mut scheduler, groups.len(), harness.timer())
            .map(|it| Some(it.rates))
            .map_err(when)
    };
    rates_of(&[1.0])?;
    let (Some(some), Some(other)) = (rates_of(&[1.0, 2.0, 0.5])?, rates_of(&[4.0, 2.0, 0.5])?)
    else {
        return Err(Failure::Skip("its table refuses other groups than the config's"));
    };
    let moves = |rates: &[f64]| rates.iter().any(|&rate| rate > 0.0);
    let differ =
        |one: &[f64], other: &[f64]| one.iter().zip(other).any(|(one, other)| one != other);
    for (nth, name) in (1..).zip(GROUPS) {
        require!(
            moves(&some[nth]) || !moves(&some[0]),
            "if there were 3 groups, the learning rate of `{name}` would always be 0"
        );
        require!(
            differ(&some[0], &other[0]) && differ(&some[nth], &some[0])
                || !differ(&some[nth], &other[nth]),
            "if there were 3 groups, `{name}` would get the learning rate of `{}`, and not its own",
            default.name
        );
    }
    if let Some(moved) = rates_of(&[1.0, 3.0, 0.5])? {
        require!(
            differ(&some[1], &moved[1])
                || !differ(&some[0], &moved[0]) && !differ(&some[2], &moved[2]),
            "if there were 3 groups, another would get the learning rate of `{}`",
            GROUPS[0]
        );
    }
    Ok("one group and three get rates of their own".into())
}

/// Each column shows the highest rate among its steps.
fn plot(rates: &[f64]) -> Vec<String> {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let highest = |rates: &[f64]| rates.iter().copied().fold(0.0, f64::max);
    let (top, count) = (highest(rates), rates.len().min(PLOT_COLUMNS));
    let edge = |column| column * rates.len() / count;
    let eighths = Vec::from_iter((0..count).map(|column| {
        (highest(&rates[edge(column)..edge(column + 1)]) / top * 8.0 * PLOT_ROWS as f64).ceil()
            as usize
    }));
    let row = |row: usize| {
        let bars =
            String::from_iter(eighths.iter().map(|it| BARS[it.saturating_sub(8 * row).min(8)]));
        let label = if row + 1 == PLOT_ROWS { format!("{top:.2e}") } else { String::new() };
        format!("{label:>8} │{}", bars.trim_end())
    };
    (0..PLOT_ROWS).rev().map(row).collect()
}

fn probe(call: StatefulCall) -> Option<Probe<'static, Scheduler>> {
    Some(match call {
        StatefulCall::Decide(progress) => {
            let title = format!("`decide` for step {}", progress.step + 1);
            Probe::new(title, move |it: &mut Scheduler| it.decide(progress))
        }
        StatefulCall::ObserveEvaluation(evaluation) => {
            let title = format!("`observe` after step {}", evaluation.step);
            Probe::new(title, move |it: &mut Scheduler| it.observe(evaluation.clone()))
        }
        _ => return None,
    })
}
