//! Checks a dataset's samples, whichever call returns them and whatever the set is for.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Description, Field, Joined, Mode, Named};
use trainer_loader::Pipeline;
use trainer_sandbox::{Binding, Dataset};

use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::samples::read_all;
use super::stateless::Stateless;
use super::{collation, table};
use crate::batches::{is_label, numbers, unstack};
use crate::failure::{Failure, require, unless_refused};
use crate::harness::{Harness, TRAIN, spread};

/// A larger set is not indexed again for each edge value, which it may well accept.
const SMALL_SET: u64 = 10_000;
/// Inputs that differ by this factor are in other units, as bytes and shares of 255 are.
const OTHER_SCALE: f64 = 100.0;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let mode = if harness.key == TRAIN { Mode::Train } else { Mode::Evaluate };
    if mode != Mode::Train {
        harness.source(TRAIN, 0)?;
    }
    let describe =
        |source| Pipeline::of_dataset(&source).map(|it| (it.description().clone(), source));
    let own = |_: &Binding| describe(harness.source(harness.set(), 0)?);
    let Some((data, source)) = table::open_once(log, &harness.subject, own) else { return Ok(()) };
    let length = data.length;
    log.check(Check::Config, || {
        let open = |it: &Binding| describe(harness.index(it, mode)?);
        table::bad_tables(&harness.subject, keys, length <= SMALL_SET, open)
    });

    let open = || Dataset::open(&source.dataset, &source.role, source.index.bytes.clone());
    log.check(Check::Samples, || {
        let tried = read_all(harness, &source, None)?;
        agree(&mut open()?, &data).map(|()| tried)
    });
    log.check(Check::Modes, || other_modes(harness));
    log.check(Check::Padding, || collation::padding(harness, &data));

    let groups = spread(length, &[4; 4]);
    let gets = groups.iter().map(|indices| {
        let title = format!("`get` of {indices:?}");
        Probe::divisible(title, indices.len(), |it: &mut Dataset, part| it.get(&indices[part]))
    });
    let probes = gets.chain([Probe::new("`describe`".into(), Dataset::describe)]).collect();
    // New samples each time, so that a cache of them shows as growth.
    let next = std::cell::Cell::new(0);
    let roam = Probe::new(String::new(), |it: &mut Dataset| {
        let first = next.replace(next.get() + 16);
        let indices: Vec<_> = (first..first + 16).map(|index| index % length).collect();
        // A bad sample is not this check's to report.
        unless_refused(it.get(&indices)).map(drop)
    });
    Stateless { open: &open, memory: Dataset::memory, probes }.examine(Some(roam), log);
    Ok(())
}

/// `eval` and `predict` read their files with the evaluation table, or else with the training one.
fn other_modes(harness: &Harness) -> CheckResult {
    let (_quiet, data) = (silence(), &harness.resolved.config.data);
    if harness.key == TRAIN && data.eval.is_some() && data.holdout().is_none() {
        return Err(Failure::Skip("evaluation and prediction have a table of their own"));
    }
    let mut training = harness.pipeline(TRAIN, 0)?;
    let (usual, trained) = (magnitude(harness, &mut training)?, training.description());
    let are_alike = |(one, other): (f64, f64)| {
        one == 0.0 || other == 0.0 || (1.0 / OTHER_SCALE..OTHER_SCALE).contains(&(one / other))
    };
    for (mode, case) in [(Mode::Evaluate, "in evaluation"), (Mode::Predict, "in prediction")] {
        let read = || {
            let is_own = harness.key != TRAIN && mode == Mode::Evaluate;
            let source = match is_own {
                true => harness.source(harness.set(), 0)?,
                false => harness.index(&harness.subject, mode)?,
            };
            let mut pipeline = Pipeline::of_dataset(&source)?;
            let found = magnitude(harness, &mut pipeline)?;
            // Each set's own transforms may make up for it.
            let seen = |mode| magnitude(harness, &mut harness.data(mode).ok()?).ok();
            let is_undone = || is_own && seen(Mode::Train).zip(seen(mode)).is_none_or(are_alike);
            require!(
                are_alike((usual, found)) || is_undone(),
                "`input` reaches about {found:.3}, and in training {usual:.3}"
            );
            // Another table may well ask for other fields.
            let is_needed = |it: &&Field| {
                harness.key == TRAIN && (mode == Mode::Evaluate || !is_label(&it.name))
            };
            for Field { name, dtype, shape, .. } in trained.fields.iter().filter(is_needed) {
                let own = pipeline.description().field(name)?;
                let is_alike = own.dtype == *dtype && own.shape.len() == shape.len();
                require!(is_alike, "`{name}` has another type or rank than in training");
            }
            Ok(())
        };
        read().map_err(|failure: Failure| failure.when(case))?;
    }
    Ok("it opens and gives samples for evaluation and for prediction".into())
}

/// The median of some samples' largest values in `input`, or 0 if those are no measurements.
fn magnitude(harness: &Harness, set: &mut Pipeline) -> Result<f64, Fault> {
    let samples = unstack(&harness.batches(set, &[9])?[0]);
    let is_measured = set.description().field("input").is_ok_and(|it| it.classes.is_empty());
    let inputs = samples.iter().filter_map(|it| it.tensor("input").ok().filter(|_| is_measured));
    let largest = inputs.map(|it| numbers(it).into_iter().map(f64::abs).fold(0.0, f64::max));
    let mut largest = Vec::from_iter(largest);
    largest.sort_by(f64::total_cmp);
    Ok(largest.get(largest.len() / 2).copied().unwrap_or(0.0))
}

/// `name`, `peek` and `stacks` give what `get` does.
fn agree(dataset: &mut Dataset, description: &Description) -> Result<(), Failure> {
    let indices = spread(description.length, &[3]).concat();
    for &index in &indices {
        let sample = dataset.get(&[index])?.remove(0);
        if format!("{sample:?}") != format!("{:?}", dataset.get(&[index])?[0]) {
            // It does not agree with itself, which `fresh` will say.
            return Ok(());
        }
        let (named, name) = (&sample.name, dataset.name(index)?);
        require!(*named == name, "`get` calls sample {index} {named:?}, and `name` {name:?}");
        for (field, tensor) in &sample.tensors {
            let peeked = dataset.peek(&[index], std::slice::from_ref(field))?.remove(0);
            let is_same =
                format!("{:?}", peeked.tensor(field).ok()) == format!("{:?}", Some(tensor));
            require!(is_same, "`peek` and `get` differ in field `{field}` of sample {index}");
        }
    }
    let expected = contents(Joined::Loose(dataset.get(&indices)?));
    let is_same = contents(dataset.get_joined(&indices)?) == expected;
    require!(is_same, "`stacks` and `get` differ in samples {indices:?}");
    Ok(())
}

/// The fields by name, stacked if they can be, and written out so that a NaN equals itself.
fn contents(joined: Joined) -> String {
    fn sort<T>(fields: &mut Named<T>) {
        fields.sort_by(|left, right| left.0.cmp(&right.0));
    }
    match joined {
        Joined::Stacked(mut batch) => {
            sort(&mut batch.tensors);
            format!("{batch:?}")
        }
        Joined::Loose(mut samples) => {
            for sample in &mut samples {
                sample.name.clear();
                sort(&mut sample.tensors);
                sort(&mut sample.texts);
            }
            Batch::stack(&samples).map_or_else(|| format!("{samples:?}"), |it| format!("{it:?}"))
        }
    }
}
