//! Checks that a transform gives what its description says, from its input and key alone.

use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::{Batch, Description, Form, Key, Objective, Stage};
use trainer_executor::{Criterion, Executor, Input, ModelSource, Plans};
use trainer_graph::Layout;
use trainer_loader::{Load, Pipeline, Source, check_batch, check_sample};
use trainer_sandbox::{Binding, Transform};

use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult};
use super::samples::{Variety, read_all};
use super::stateless::Stateless;
use super::{collation, geometry, table};
use crate::batches::{is_label, unstack, without_labels};
use crate::failure::{Failure, require};
use crate::harness::{EVAL, Harness, spread};

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let upstream = harness.source(harness.set(), harness.place())?;
    let source = harness.source(harness.set(), harness.place() + 1)?;
    let mut before = Pipeline::open(&upstream)?;
    let data = before.description().clone();
    let subject = Binding { fields: before.attributes().clone(), ..harness.subject.clone() };
    let Some((mut transform, stage, gives)) =
        table::open(log, &subject, keys, |it| Transform::open(it, &data))
    else {
        return Ok(());
    };
    let probes = probes(harness, &mut before, stage)?;
    let load = harness.load(&spread(data.length, &[8])[0]);
    log.check(Check::Samples, || {
        let tried = read_all(harness, &source, Some(&upstream))?;
        if data.is_uniform() && gives.is_uniform() {
            if stage == Stage::Either {
                stages_agree(harness, &subject, &mut before)?;
            }
            // Calls that differ from one another are for other checks to find.
            let mut after = Pipeline::open(&source)?;
            let made = after.load(&load)?;
            if made == after.load(&load)? {
                graph_agrees(harness, (&subject, &data), [before.load(&load)?, made])?;
            }
        }
        if matches!(stage, Stage::Collate | Stage::Batch) {
            collation::rows(harness, &mut Pipeline::open(&source)?)?;
        }
        follows_its_input(harness, [&upstream, &source]).map(|()| tried)
    });
    let padding_in = |data: &Description| data.field("target").ok().map(|it| it.padding.to_bits());
    if padding_in(&gives) != padding_in(&data) {
        log.check(Check::Padding, || collation::padding(harness, &gives));
    }
    log.check(Check::Geometry, || {
        if matches!(stage, Stage::Collate | Stage::Batch) {
            return Err(Failure::Skip("it works on micro-batches"));
        }
        let map = |sample, key: Key| Ok(transform.map_samples(vec![sample], &[key.0])?.remove(0));
        geometry::check(&before.samples(&load)?, &data, map, harness.timer())
    });

    let is_random = log.halted_by.is_none() && source.ends_at_random();
    log.check(Check::Modes, || {
        let predicts =
            harness.set() == EVAL || harness.evaluates_with_training_transforms() && !is_random;
        if !predicts {
            return Err(Failure::Skip("this table is for training alone"));
        }
        unlabelled(harness, &subject, &mut before, &load)
    });
    let open = || Ok(Transform::open(&subject, &data)?.0);
    Stateless { open: &open, memory: Transform::memory, probes }.examine(None, log);
    if log.halted_by.is_none() {
        let uses = if is_random {
            "changes with its key"
        } else {
            "is the same for every key that was tried"
        };
        log.note("key", format_args!("what it gives {uses}"), Vec::new());
    }
    Ok(())
}

/// Noise in place of the input would differ from sample to sample too, but not under one key.
fn follows_its_input(harness: &Harness, sources: [&Source; 2]) -> Result<(), Failure> {
    let _quiet = silence();
    let varies = |source: &Source| -> Result<bool, Fault> {
        let mut pipeline = Pipeline::open(source)?;
        for position in 0..8 {
            let mut variety = Variety::default();
            for index in spread(pipeline.description().length, &[8]).concat() {
                let batch = pipeline.load(&Load { position, ..harness.load(&[index]) })?;
                unstack(&batch).iter().for_each(|sample| variety.add(sample));
            }
            if variety.of("input") != 1 {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let [before, after] = sources;
    require!(
        varies(after)? || !varies(before)?,
        "under one key, it gives every sample the same `input`"
    );
    Ok(())
}

/// As in prediction.
fn unlabelled(
    harness: &Harness,
    subject: &Binding,
    before: &mut Pipeline,
    load: &Load,
) -> CheckResult {
    let (_quiet, mut data) = (silence(), before.description().clone());
    if !before.raw_description().fields.iter().any(|field| is_label(&field.name)) {
        return Err(Failure::Skip("the dataset has no labels to leave out"));
    }
    data.fields.retain(|field| !is_label(&field.name));
    let (mut samples, batch) = (before.samples(load)?, without_labels(&before.load(load)?));
    for sample in &mut samples {
        sample.tensors.retain(|(name, _)| !is_label(name));
        sample.texts.retain(|(name, _)| !is_label(name));
    }
    let (mut transform, stage, gives) = match Transform::open(subject, &data) {
        // Only its author's config can tell that it is meant for prediction too.
        Err(fault)
            if harness.is_synthetic
                && harness.set() != EVAL
                && fault.kind == FaultKind::PluginError =>
        {
            return Err(Failure::Skip("it refuses samples without labels"));
        }
        opened => opened.map_err(|fault| Failure::from(fault).when("without labels"))?,
    };
    let (key, keys) = (Key(0), Vec::from_iter(0..samples.len() as u64));
    let map = || -> Result<(), Failure> {
        if stage == Stage::Batch
            || stage == Stage::Either && data.is_uniform() && gives.is_uniform()
        {
            check_batch(&transform.map_batch(batch, key)?, &gives)?;
        }
        match stage {
            Stage::Batch => {}
            Stage::Collate => check_batch(&transform.collate(samples, key)?, &gives)?,
            Stage::Sample | Stage::Either => {
                let made = transform.map_samples(samples, &keys)?;
                made.iter().try_for_each(|sample| check_sample(sample, &gives))?;
            }
        }
        Ok(())
    };
    map().map_err(|failure| failure.when("without labels"))?;
    Ok("it takes samples without labels, as in prediction".into())
}

/// A micro-batch gets the same from `map_batch` as from `map_samples`, where the host may choose.
fn stages_agree(
    harness: &Harness,
    subject: &Binding,
    before: &mut Pipeline,
) -> Result<(), Failure> {
    let data = before.description().clone();
    let open = || Transform::open(subject, &data).map(|(transform, ..)| transform);
    for (indices, nth) in spread(data.length, &[4; 4]).into_iter().zip(0..) {
        let (load, key) = (harness.load(&indices), harness.seed().at(nth));
        let keys: Vec<_> = (0..indices.len() as u64).map(|place| key.at(place).0).collect();
        let samples = open()?.map_samples(before.samples(&load)?, &keys)?;
        let batch = open()?.map_batch(before.load(&load)?, key)?;
        for ((sample, index), row) in samples.iter().zip(indices).zip(0..) {
            for (name, alone) in &sample.tensors {
                let stacked = batch.rows(row..row + 1).tensor(name)?.elements.clone();
                let is_same = format!("{stacked:?}") == format!("{:?}", alone.elements);
                require!(
                    is_same,
                    "`map_batch` and `map_samples` differ in `{name}` of sample {index}"
                );
            }
        }
    }
    Ok(())
}

/// A graph, if it has one, makes of the `given` micro-batch what its calls have `made`.
fn graph_agrees(
    harness: &Harness,
    (subject, data): (&Binding, &Description),
    [given, made]: [Batch; 2],
) -> Result<(), Failure> {
    let (mut transform, ..) = Transform::open(subject, data)?;
    let Some(graph) = transform.build(given.types())? else { return Ok(()) };
    let layout = Layout::new(&graph, &Objective::new(Form::Sandbox).term("loss", 1.0, "count"))?;
    let plans = Plans::new(ModelSource::Graph(graph), Criterion::Zero, layout, harness.limits());
    let mut executor = Executor::on_cpu(plans)?;
    let mut found = executor.eval_step(Input::standalone(given), &drop)?.batch;
    for (name, mut wanted) in made.tensors {
        let found = found.tensor_mut(&name)?;
        let is_alike = found.tensor_type() == wanted.tensor_type();
        let mut pairs = found.make_float().iter().zip(wanted.make_float());
        let is_near = pairs
            .all(|(a, b)| a.to_bits() == b.to_bits() || (*a - *b).abs() <= 1e-5 * (1.0 + b.abs()));
        require!(is_alike && is_near, "its graph gives another `{name}` than its calls do");
    }
    Ok(())
}

fn probes<'a>(
    harness: &Harness,
    before: &mut Pipeline,
    stage: Stage,
) -> Result<Vec<Probe<'a, Transform>>, Fault> {
    let groups = spread(before.description().length, &[4; 4]);
    let probe = |(indices, nth): (Vec<u64>, u64)| {
        let (load, key) = (harness.load(&indices), harness.seed().at(nth));
        let title = |call: &str| format!("`{call}` of {indices:?}");
        if stage == Stage::Batch {
            let batch = before.load(&load)?;
            let map = move |it: &mut Transform| it.map_batch(batch.clone(), key);
            return Ok(Probe::new(title("map_batch"), map));
        }
        let samples = before.samples(&load)?;
        if stage == Stage::Collate {
            let collate = move |it: &mut Transform| it.collate(samples.clone(), key);
            return Ok(Probe::new(title("collate"), collate));
        }
        let keys: Vec<_> = (0..samples.len() as u64).map(|place| key.at(place).0).collect();
        Ok(Probe::divisible(title("map_samples"), keys.len(), move |it: &mut Transform, part| {
            it.map_samples(samples[part.clone()].to_vec(), &keys[part])
        }))
    };
    groups.into_iter().zip(0..).map(probe).collect()
}
