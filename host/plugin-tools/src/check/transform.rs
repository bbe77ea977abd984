//! Checks that a transform gives what its description says, from its input and key alone.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Description, Form, Objective, Stage};
use trainer_executor::{Criterion, Executor, Input, ModelSource, Plans};
use trainer_graph::Layout;
use trainer_loader::Pipeline;
use trainer_sandbox::Transform;

use super::dataset::as_described;
use super::harness::{Harness, spread};
use super::invariants::{Invariants, Probe};
use super::report::{Check, CheckLog, Failure, require};
use super::table;

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (set, nth) = harness.key.split_once(".transforms.").expect("the key of a transform");
    let mut before = harness.pipeline(set, nth.parse().expect("the key of a transform"))?;
    let data = before.description().clone();
    let Some((_, stage, gives)) =
        table::open(log, &harness.subject, keys, |it| Transform::open(it, &data))
    else {
        return Ok(());
    };
    let probes = probes(harness, &mut before, stage)?;
    log.check(Check::Samples, || {
        if stage == Stage::Either && data.is_uniform() && gives.is_uniform() {
            stages_agree(harness, &mut before)?;
        }
        let load = harness.load(&spread(data.length, &[4])[0]);
        let given =
            (data.is_uniform() && gives.is_uniform()).then(|| before.load(&load)).transpose()?;
        before.push(&harness.subject)?;
        if let Some(given) = given {
            // Calls that differ from one another are for other checks to find.
            let made = before.load(&load)?;
            if made == before.load(&load)? {
                graph_agrees(harness, &data, [given, made])?;
            }
        }
        as_described(harness, &mut before)
    });
    let open = || Ok(Transform::open(&harness.subject, &data)?.0);
    Invariants { open: &open, memory: Transform::memory, save_restore: None, probes }.examine(log);
    Ok(())
}

/// A micro-batch gets the same from `map_batch` as from `map_samples`, where the host may choose.
fn stages_agree(harness: &Harness, before: &mut Pipeline) -> Result<(), Failure> {
    let data = before.description().clone();
    let open = || Transform::open(&harness.subject, &data).map(|(transform, ..)| transform);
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
    data: &Description,
    [given, made]: [Batch; 2],
) -> Result<(), Failure> {
    let (mut transform, ..) = Transform::open(&harness.subject, data)?;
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
