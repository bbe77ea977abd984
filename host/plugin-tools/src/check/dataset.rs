//! Checks a dataset's samples, whichever call returns them and whatever the set is for.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Description, Field, Joined, Key, Mode, Named};
use trainer_executor::LossRunner;
use trainer_loader::Pipeline;
use trainer_sandbox::{Binding, Dataset};

use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::samples::read_all;
use super::stateless::Stateless;
use super::{masking, table};
use crate::batches::is_label;
use crate::failure::{Failure, require, unless_refused};
use crate::harness::{Harness, TRAIN, spread};
use crate::network::Network;

/// A larger set is not indexed again for each edge value, which it may well accept.
const SMALL_SET: u64 = 10_000;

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
    log.check(Check::Padding, || padding(harness, &data));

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
    let trained = harness.pipeline(TRAIN, 0)?.description().clone();
    for (mode, case) in [(Mode::Evaluate, "in evaluation"), (Mode::Predict, "in prediction")] {
        let read = || {
            let is_own = harness.key != TRAIN && mode == Mode::Evaluate;
            let source = match is_own {
                true => harness.source(harness.set(), 0)?,
                false => harness.index(&harness.subject, mode)?,
            };
            let mut pipeline = Pipeline::of_dataset(&source)?;
            harness.batches(&mut pipeline, &[8])?;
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

/// A `target` may be padded with a class only if the config's loss goes by its lengths.
fn padding(harness: &Harness, data: &Description) -> CheckResult {
    let is_padded = |it: &&Field| it.shape.contains(&None) && !it.classes.is_empty();
    let target = data.field("target").ok().filter(is_padded);
    let Field { padding, classes, .. } = target.ok_or(Failure::Skip("no class is padded"))?;
    if !(0.0..classes.len() as f64).contains(padding) {
        return Ok(format!("`target` is padded with {padding}, which is no class"));
    }
    let _quiet = silence();
    let open = || -> Result<_, Fault> {
        let mut set = harness.data(Mode::Train)?;
        let (fields, data) = (harness.batches(&mut set, &[4])?.remove(0), set.description());
        let batch = Network::open(harness, &set, &fields)?.run(Mode::Train, &fields)?;
        let loss = LossRunner::open(&harness.bind("loss"), data, harness.limits())?;
        Ok((masking::with_more_padding(&batch, data), batch, loss))
    };
    let (more, batch, mut loss) =
        open().map_err(|_| Failure::Skip("the config's model and loss do not take its samples"))?;
    let mut totals = |it: &Batch| {
        let all = loss.evaluate(it.clone(), Key(0), &[])?.totals;
        Ok(all.into_iter().map(|(name, total)| (name, total.into())).collect())
    };
    let case = format!("`target` is padded with class {padding}, which the loss counts");
    masking::padding(&batch, more.as_ref(), &mut totals).map_err(|failure| failure.when(case))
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
