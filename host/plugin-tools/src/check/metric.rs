//! Checks that a metric makes a record of each sample, and that its figures follow from the labelled
//! samples alone, in any order.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Better, Dependence, Figure, Key, Mode, Named};
use trainer_sandbox::Metric;

use super::masking::{self, Measure, difference, is_near};
use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult, unless_declared};
use super::stateless::Stateless;
use super::table;
use super::targets::{Targets, ignoring, target_of};
use crate::batches::{numbers, rewrite, without_labels};
use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let mut training = harness.data(Mode::Train)?;
    let first = harness.batches(&mut training, &[2])?.remove(0);
    let data = training.description();
    let Some(mut metric) = table::open(log, &harness.subject, keys, |it| Metric::open(it, data))
    else {
        return Ok(());
    };
    let mut network = Network::open(harness, &training, &first)?;
    let fields = harness.batches(&mut harness.data(Mode::Evaluate)?, &[5, 59])?;
    let mut run = |fields| {
        let mut batch = network.run(Mode::Evaluate, fields)?;
        // As in a run, a metric knows only one label for what the loss ignores.
        let (label, targets) = (harness.resolved.config.ignore_index(), target_of(&batch));
        if let Some(label) = label.filter(|_| Targets::of(&batch, data).is_some()) {
            batch = ignoring(&batch, None, |place| targets[place] == label as f64);
        }
        // An untrained model may get nothing right, and then most mistakes change no figure.
        Ok(Targets::of(&batch, data).map_or(batch.clone(), |it| it.answered(&batch, is_lucky)))
    };
    let batches = fields.iter().map(&mut run).collect::<Result<Vec<_>, Fault>>()?;
    let Some(records) = log.obtain(Check::Records, || evaluate(&mut metric, &batches)) else {
        return Ok(());
    };

    let (quiet, batch, targets) = (silence(), &batches[1], Targets::of(&batches[1], data));
    let open = || Metric::open(&harness.subject, data);
    let mut measure = |batch: &Batch| figures(&mut open()?, batch).map(values);
    log.check(Check::Modes, || {
        let tried = open()?.records(without_labels(batch));
        tried.map_err(|fault| Failure::from(fault).when("without labels"))?;
        Ok("it makes records of samples without labels, as in prediction".into())
    });
    log.check(Check::Shuffle, || {
        unless_declared(keys, Dependence::Order)?;
        shuffle(&open, &records)
    });
    log.check(Check::Ignored, || {
        unless_declared(keys, Dependence::Unlabelled)?;
        let targets = targets.ok_or(Failure::Skip("its targets are not classes to be ignored"))?;
        let watched = masking::target_dependent(batch, targets, &mut measure)?;
        masking::ignored((batch, targets), None, &watched, &mut measure)?;
        Ok("samples with an ignored target change no figure that uses targets".into())
    });
    log.check(Check::Padding, || {
        unless_declared(keys, Dependence::Padding)?;
        let mut padding = |it: &Batch| {
            masking::padding(it, masking::with_more_padding(it, data).as_ref(), &mut measure)
        };
        // Only where a whole sequence is right can padding spoil an exact match.
        let perfect = targets.map(|it| it.answered(batch, |_| true));
        perfect.iter().try_for_each(|it| padding(it).map(drop)).and_then(|()| padding(batch))
    });
    log.check(Check::Large, || extremes(batch, targets, &mut measure));
    log.check(Check::Direction, || direction(&open, batch, targets));
    drop(quiet);

    let recordings = batches.iter().map(|batch| {
        let title = format!("`records` of {} samples", batch.size);
        Probe::divisible(title, batch.size, |it: &mut Metric, part| it.records(batch.rows(part)))
    });
    // Different sets of records, so that an accumulator that outlives `finish` shows in a mean as
    // well as in a count.
    let (early, late) = records.split_at(batches[0].size);
    let tallies = [early, late, &records].map(|records| {
        let title = format!("`finish` after {} records", records.len());
        Probe::new(title, |it| accumulate(it, records, records.len()))
            .or_else(|it| accumulate(it, records, 1))
    });
    let probes = recordings.chain(tallies).collect();
    Stateless { open: &open, memory: Metric::memory, probes }.examine(None, log);
    Ok(())
}

type Open<'a> = &'a dyn Fn() -> Result<Metric, Fault>;

fn is_lucky(place: usize) -> bool {
    Key(1).uniform(place as u64) < 0.6
}

fn figures(metric: &mut Metric, batch: &Batch) -> Result<Vec<Figure>, Fault> {
    let records = metric.records(batch.clone())?;
    accumulate(metric, &records, records.len())
}

fn values(figures: Vec<Figure>) -> Named<f64> {
    figures.into_iter().map(|it| (it.name, it.value)).collect()
}

fn shuffle(open: Open, records: &[String]) -> CheckResult {
    let of = |records: &[String]| accumulate(&mut open()?, records, records.len()).map(values);
    let (plain, mut shuffled) = (of(records)?, records.to_vec());
    for nth in 0..8 {
        Key(0).at(nth).stream().shuffle(&mut shuffled);
        if let Some((name, plain, found)) = difference(&plain, &of(&shuffled)?, |_| true) {
            let how =
                format!("`{name}` is {plain:.6}, and with the samples in another order {found:.6}");
            return Err(Failure::Wrong(how));
        }
    }
    Ok("its figures are the same in 8 other orders".into())
}

/// Scores as a long or a failed training leaves them.
fn extremes(batch: &Batch, targets: Option<Targets>, measure: Measure) -> CheckResult {
    let scores = numbers(batch.tensor("output")?);
    let are_logits = scores.iter().any(|&it| it < 0.0) && scores.iter().any(|&it| it > 0.0);
    let targets = targets.filter(|it| it.has_scores() && it.classes > 1 && are_logits);
    let targets = targets.ok_or(Failure::Skip("the model's outputs are not scores of classes"))?;
    let largest = scores.iter().fold(0.0, |most, it| it.abs().max(most));
    let mut with = |case: &str, score: &dyn Fn(usize, f64) -> f64| {
        let mut batch = batch.clone();
        rewrite(batch.tensor_mut("output")?, score);
        let figures = measure(&batch).map_err(|fault| Failure::from(fault).when(case))?;
        // A perplexity has a right to overflow.
        let undefined = figures.iter().find(|(_, value)| value.is_nan());
        require!(undefined.is_none(), "{case}, `{}` is NaN", undefined.map_or("", |it| &it.0));
        Ok(figures)
    };
    with("with scores up to 128", &|_, was| was / largest * 128.0)?;
    let first_class = |element, _| f64::from(targets.class_of(element) == Some(0));
    with("when one class is always predicted", &first_class)?;

    // A figure that raising every score does not change goes by their differences alone.
    let [plain, raised, lowered] = [0.0, 2.0, -2.0]
        .map(|by| with("with all scores moved alike", &|_, was| was + by * largest));
    let (plain, raised, lowered) = (plain?, raised?, lowered?);
    let watched = masking::target_dependent(batch, targets, measure)?;
    let is_relative = |name: &String| {
        watched.contains(name) && difference(&plain, &raised, |it| it == name).is_none()
    };
    let change = difference(&plain, &lowered, is_relative);
    let (name, plain, found) = change.unwrap_or_default();
    require!(
        change.is_none(),
        "`{name}` is {plain:.6}, and with all scores lowered below 0 {found:.6}"
    );
    Ok("its figures hold for large scores, negative ones, and one predicted class".into())
}

/// No figure may get steadily better, by its own word, as the outputs get steadily worse.
fn direction(open: Open, batch: &Batch, targets: Option<Targets>) -> CheckResult {
    let (output, wanted) = (batch.tensor("output")?, target_of(batch));
    let is_quantity =
        batch.tensor("target").is_ok_and(|it| it.tensor_type() == output.tensor_type());
    let series = match targets.filter(|it| it.has_scores() && it.classes > 1) {
        Some(targets) => {
            let by: [fn(usize) -> bool; 3] = [|_| true, is_lucky, |_| false];
            vec![by.map(|is_right| targets.answered(batch, is_right))]
        }
        // Errors of either sign, since a bias grows with one of them.
        None if is_quantity => Vec::from([1.0, -1.0].map(|sign| {
            [0.01, 0.3, 3.0].map(|size| {
                let mut guess = output.clone();
                rewrite(&mut guess, |at, _| {
                    wanted[at] + sign * size * f64::from(Key(0).normal(at as u64))
                });
                batch.clone().with("output", guess)
            })
        })),
        None => return Err(Failure::Skip("it is not known which outputs would be right")),
    };
    let mut wrong: Option<Vec<(String, [f64; 3])>> = None;
    for batches in &series {
        let each = batches.iter().map(|batch| figures(&mut open()?, batch));
        let Ok(each) = each.collect::<Result<Vec<_>, _>>() else {
            return Err(Failure::Skip("it refuses outputs that were made up"));
        };
        let improving = each[0].iter().filter_map(|Figure { name, better, .. }| {
            let value =
                |nth: usize| each[nth].iter().find(|it| it.name == *name).map(|it| it.value);
            let all = [value(0)?, value(1)?, value(2)?];
            let sign = if *better == Better::WhenHigher { 1.0 } else { -1.0 };
            let gains = |from: f64, to: f64| sign * (to - from) > 0.0 && !is_near(from, to);
            (gains(all[0], all[1]) && gains(all[1], all[2])).then(|| (name.clone(), all))
        });
        let so_far =
            |name: &String| wrong.as_ref().is_none_or(|all| all.iter().any(|it| it.0 == *name));
        wrong = Some(improving.filter(|(name, _)| so_far(name)).collect());
    }
    if let Some((name, [best, _, worst])) = wrong.into_iter().flatten().next() {
        return Err(Failure::Wrong(format!(
            "`{name}` is {best:.3} for right outputs and {worst:.3} for wrong ones, and it calls the latter better"
        )));
    }
    Ok("no figure prefers wrong outputs".into())
}

fn accumulate(metric: &mut Metric, records: &[String], each: usize) -> Result<Vec<Figure>, Fault> {
    records.chunks(each).try_for_each(|some| metric.fold(some))?;
    metric.finish()
}

fn evaluate(metric: &mut Metric, batches: &[Batch]) -> Result<(Vec<String>, String), Failure> {
    let mut records = Vec::new();
    for batch in batches {
        records.extend(metric.records(batch.clone())?);
    }
    for record in &records {
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(record).is_ok();
        require!(is_json, "a record is not JSON: {}", trainer_base::text::clipped(record.clone()));
    }
    let mut names = Vec::new();
    for Figure { name, value, .. } in accumulate(metric, &records, records.len())? {
        require!(value.is_finite(), "its metric `{name}` is {value}");
        require!(!names.contains(&name), "it gave two metrics named `{name}`");
        names.push(name);
    }
    let told = format!("{} give the metrics [{}]", records.len(), names.join(", "));
    Ok((records, told))
}
