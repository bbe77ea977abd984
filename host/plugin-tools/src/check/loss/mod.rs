//! Checks a loss on what the config's model gives: its totals, its gradient, and what must not
//! change them.

mod gradient;
mod runner;

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::{Batch, DType, Dependence, Description, Field, Form, Mode, Tensor, Term, find};
use trainer_executor::LossRunner;
use trainer_graph::{check_objective, total_names};
use trainer_sandbox::Loss;

pub use self::runner::Runner;
use self::runner::total;
use super::masking::{self, difference, is_near};
use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult, unless_declared};
use super::stateless::Stateless;
use super::table;
use super::targets::{Targets, ignoring, target_of};
use crate::batches::{numbers, resized, select, select_rows};
use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;

const MAGNIFICATION: f32 = 4.0;
/// Every row moves, and the order is not its own inverse.
const SHUFFLED: [usize; 8] = [3, 7, 5, 6, 0, 1, 4, 2];

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let mut training = harness.data(Mode::Train)?;
    let fields = harness.batches(&mut training, &[3, SHUFFLED.len()])?;
    let data = training.description();
    let open = |it: &_| LossRunner::open(it, data, harness.limits());
    let Some(inner) = table::open(log, &harness.subject, keys, open) else { return Ok(()) };
    let mut network = Network::open(harness, &training, &fields[0])?;
    let mut runner = Runner { inner, learned: network.learned.clone() };
    _ = network.move_off_zero();
    let (small, mut large) =
        (network.run(Mode::Train, &fields[0])?, network.run(Mode::Train, &fields[1])?);
    let targets = Targets::of(&large, data);
    if let Some(targets) =
        targets.filter(|_| runner.couples() && target_of(&large).len() == large.size)
    {
        // So that a sample meets its own class, and others.
        large = targets.relabelled(&large, |row| row % 3);
    }
    // Near 0 every margin is violated and nothing saturates, which hides half of many losses.
    let magnified = Vec::from_iter((0..2).map_while(|_| {
        network.magnify(MAGNIFICATION).ok()?;
        network.run(Mode::Train, &fields[1]).ok()
    }));

    log.check(Check::Totals, || totals(&mut runner, [&small, &large], targets));
    if log.has_passed(Check::Totals) {
        let (_quiet, runner) = (silence(), &mut runner);
        log.check(Check::Gradient, || {
            let batches = Vec::from_iter([&large].into_iter().chain(magnified.first()));
            gradient::check(runner, &batches, targets, harness.timer())
        });
        let is_right = log.has_passed(Check::Gradient);
        log.check(Check::Large, || {
            let trained = targets.map_or(large.clone(), |it| it.answered(&large, |at| at % 2 == 0));
            gradient::at_large_scores(runner, &trained, &unbounded(runner, &magnified), is_right)
        });
        log.check(Check::Sums, || sums(runner, &large));
        log.check(Check::Ignored, || {
            unless_declared(keys, Dependence::Unlabelled)?;
            match targets {
                Some(it) => ignored(runner, (&large, it), harness.resolved.config.ignore_index()),
                None => missing_floats(runner, &large),
            }
        });
        log.check(Check::Padding, || {
            unless_declared(keys, Dependence::Padding)?;
            padding(runner, &large, data)
        });
        log.check(Check::Shuffle, || shuffle(runner, &large));
    }

    let probes = [&small, &large].map(|batch| match runner.objective().form {
        Form::Graph => Probe::new(format!("`build` on {} samples", batch.size), |it: &mut Loss| {
            Ok(it.build(batch.types())?.into_graph())
        }),
        Form::Sandbox => {
            let title = format!("`compute` on {} samples", batch.size);
            Probe::new(title, |it: &mut Loss| it.compute(batch.clone(), true))
        }
    });
    let (open, probes) = (|| Ok(Loss::open(&harness.subject, data)?.0), probes.into());
    Stateless { open: &open, memory: Loss::memory, probes }.examine(None, log);
    Ok(())
}

/// The outputs that take either sign, and grow with the weights.
fn unbounded(runner: &Runner, magnified: &[Batch]) -> Vec<String> {
    let [lesser, greater] = magnified else { return Vec::new() };
    let grows = |name: &&String| {
        let [lesser, greater] =
            [lesser, greater].map(|it| it.tensor(name).map_or(Vec::new(), numbers));
        let largest = |all: &[f64]| all.iter().map(|it| it.abs()).fold(0.0, f64::max);
        largest(&greater) > (2.0 * largest(&lesser)).max(1.0)
            && greater.iter().any(|&it| it < 0.0)
            && greater.iter().any(|&it| it > 0.0)
    };
    runner.learned.iter().filter(grows).cloned().collect()
}

fn totals(runner: &mut Runner, batches: [&Batch; 2], targets: Option<Targets>) -> CheckResult {
    check_objective(runner.objective())?;
    let names = total_names(runner.objective());
    for batch in batches {
        let (value, evaluated) = (runner.differentiated(batch)?, runner.value(batch)?);
        for name in &names {
            let (training, evaluating) = (total(&value, name)?, total(&evaluated, name)?);
            require!(
                is_near(training, evaluating),
                "its total `{name}` is {training} with gradients, and {evaluating} without"
            );
        }
    }
    // Any run may meet these, at the end of an epoch or with a sampler that repeats.
    let [_, batch] = batches;
    let rare = [
        (Some(batch.rows(0..1)), "with one sample"),
        (Some(select(batch, &[0, 0, 1, 2])), "with a sample twice"),
        (targets.map(|it| it.relabelled(batch, |_| 0)), "with targets of one class"),
    ];
    for (batch, case) in rare.into_iter().filter_map(|(batch, case)| Some((batch?, case))) {
        match runner.differentiated(&batch) {
            Err(Failure::Fault(fault))
                if runner.couples() && fault.kind == FaultKind::PluginError => {}
            value => _ = value.map_err(|failure| failure.when(case))?,
        }
    }
    Ok(format!("{} are finite, with a lone or a repeated sample too", names.join(", ")))
}

fn sums(runner: &mut Runner, batch: &Batch) -> CheckResult {
    if runner.objective().coupled {
        return Err(Failure::Skip("it declares that it couples samples"));
    }
    if runner.objective().is_whole_batch() {
        return Err(Failure::Skip("it takes the whole batch"));
    }
    let whole = runner.value(batch)?;
    let parts = [0..1, 1..4, 4..batch.size].map(|rows| runner.value(&batch.rows(rows)));
    let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
    for name in total_names(runner.objective()).into_iter().filter(|name| name != Term::SUM) {
        let each = parts.iter().map(|part| total(part, &name)).collect::<Result<Vec<_>, _>>()?;
        let (whole, sum) = (total(&whole, &name)?, each.iter().sum::<f64>());
        let scale: f64 = each.iter().map(|part| part.abs()).sum();
        require!(
            (whole - sum).abs() <= 1e-4 * scale + 1e-6,
            "`{name}` is {whole:.6} for {} samples, and {sum:.6} for the same in three parts",
            batch.size
        );
    }
    Ok(format!("{} samples give the totals of their parts", batch.size))
}

fn ignored(
    runner: &mut Runner,
    (batch, targets): (&Batch, Targets),
    label: Option<i64>,
) -> CheckResult {
    let dependent = masking::target_dependent(batch, targets, &mut |it| runner.totals(it))?;
    let watched = runner.with_denominators(|name| dependent.contains(name));
    let tried = masking::ignored((batch, targets), label, &watched, &mut |it| runner.totals(it))?;

    let mark = label.unwrap_or(Field::NO_CLASS);
    let terms = runner.objective().terms.clone();
    for batch in tried.iter().chain([&ignoring(batch, label, |_| true)]) {
        let case = |it: Failure| it.when(format_args!("with targets of {mark}"));
        let (value, labels) = (runner.differentiated(batch).map_err(case)?, target_of(batch));
        for (name, values) in &value.per_sample {
            let has_nan = numbers(values).into_iter().any(f64::is_nan);
            require!(!has_nan, "with targets of {mark}, the per-sample `{name}` has a NaN");
        }
        for Term { name, .. } in terms.iter().filter(|term| watched.contains(&term.name)) {
            let all = gradient::claimed(&value, (name, "output"), batch.tensor("output")?.count());
            let is_ignored = |element: usize| labels[targets.place_of(element)] == mark as f64;
            if let Some(element) =
                (0..all.len()).find(|&it| is_ignored(it) && !is_near(0.0, all[it]))
            {
                return Err(Failure::Wrong(format!(
                    "where the target is {mark}, it gives `{name}` a gradient of {:.2e}",
                    all[element]
                )));
            }
        }
    }
    add_nothing(runner, &ignoring(batch, label, |_| true), &watched)?;
    Ok(format!("targets of {mark} add nothing to totals or gradients"))
}

/// A micro-batch may well have no target at all, and its totals are added to the others'.
fn add_nothing(runner: &mut Runner, batch: &Batch, watched: &[String]) -> Result<(), Failure> {
    if runner.couples() {
        return Ok(());
    }
    for (name, total) in runner.totals(batch)? {
        let is_idle = !watched.contains(&name) || name == Term::SUM || is_near(0.0, total);
        require!(is_idle, "with every target ignored, `{name}` is {total:.6}");
    }
    Ok(())
}

/// Targets of several labels are floats. They can be ignored only if the data's own sometimes are.
fn missing_floats(runner: &mut Runner, batch: &Batch) -> CheckResult {
    let (mark, all) = (Field::NO_CLASS as f64, target_of(batch));
    let is_float = batch.tensor("target").is_ok_and(|it| it.dtype() == DType::Float32);
    let are_labels = all.iter().all(|it| *it == mark || (0.0..=1.0).contains(it));
    if !is_float || !are_labels || !all.contains(&mark) {
        return Err(Failure::Skip("its targets are not classes to be ignored"));
    }
    let unlabelled = ignoring(batch, None, |_| true);
    let (plain, other) = (runner.totals(batch)?, runner.totals(&unlabelled)?);
    let depends = |name: &String| difference(&plain, &other, |it| it == name).is_some();
    let watched = runner.with_denominators(depends);
    add_nothing(runner, &unlabelled, &watched)?;
    Ok(format!("targets of {mark} add nothing to totals"))
}

fn padding(runner: &mut Runner, batch: &Batch, data: &Description) -> CheckResult {
    let more = masking::with_more_padding(batch, data);
    let told = masking::padding(batch, more.as_ref(), &mut |it| runner.totals(it))?;
    let (plain, padded) =
        (runner.differentiated(batch)?, runner.differentiated(more.as_ref().unwrap_or(batch))?);
    for (plain, padded) in plain.gradients.iter().zip(&padded.gradients) {
        require!(
            are_near(&resized(&plain.tensor, &padded.tensor.shape, 0.0), &padded.tensor),
            "more padding changes the gradient of `{}` for `{}`",
            plain.term,
            plain.output
        );
    }
    for (name, plain) in plain.per_sample.iter().filter(|(_, it)| it.shape == [batch.size]) {
        require!(
            are_near(plain, find(&padded.per_sample, name)?),
            "more padding changes the per-sample `{name}`"
        );
    }
    Ok(told)
}

fn shuffle(runner: &mut Runner, batch: &Batch) -> CheckResult {
    let shuffled = select(batch, &SHUFFLED);
    if let Some((name, plain, found)) =
        difference(&runner.totals(batch)?, &runner.totals(&shuffled)?, |_| true)
    {
        return Err(match runner.couples() {
            true => Failure::Skip("it couples samples by their places"),
            false => {
                Failure::Wrong(format!("`{name}` is {plain:.6}, and in another order {found:.6}"))
            }
        });
    }
    let some = [1, 2, 3];
    let mut cases = vec![(&SHUFFLED[..], "in another order")];
    cases.extend((!runner.couples()).then_some((&some[..], "among fewer")));
    let (plain, is_graph) =
        (runner.value(batch)?.per_sample, runner.objective().form == Form::Graph);
    for (rows, how) in cases {
        let other = runner.value(&select(batch, rows))?.per_sample;
        // A graph may give more scalars than its objective names.
        for (name, all) in plain.iter().filter(|(_, it)| !is_graph || !it.shape.is_empty()) {
            let (shape, size) = (&all.shape, batch.size);
            require!(
                shape.first() == Some(&size),
                "the per-sample `{name}` is {shape:?}, for {size} samples"
            );
            let (wanted, found) = (select_rows(all, size, rows), find(&other, name)?);
            // One with a column for each other sample is not this check's to follow.
            let is_square = shape[1..].contains(&size) && runner.couples();
            require!(
                is_square || are_near(&wanted, found),
                "{how}, samples get other values of the per-sample `{name}`"
            );
        }
    }
    Ok("totals stay, and per-sample values follow their samples".into())
}

fn are_near(wanted: &Tensor, found: &Tensor) -> bool {
    numbers(wanted).into_iter().zip(numbers(found)).all(|(wanted, found)| is_near(wanted, found))
}
