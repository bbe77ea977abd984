//! Checks that a model's graphs run in every mode and size, and train every parameter.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Mode};
use trainer_executor::PlanKey;
use trainer_sandbox::Model;

use super::harness::Harness;
use super::invariants::{Invariants, Probe};
use super::network::Network;
use super::report::{Check, CheckLog, CheckResult, Failure, require};
use super::table;

const MODES: [Mode; 3] = [Mode::Train, Mode::Evaluate, Mode::Predict];

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let (data, batches) = harness.batches(&[2, 5])?;
    if table::open(log, &harness.subject, keys, |it| Model::open(it, &data)).is_none() {
        return Ok(());
    }
    let network = log.obtain(Check::Graph, || {
        let mut network = Network::open(harness, &data, &batches[0])?;
        runs(&mut network, &batches)?;
        Ok((network, "it runs in each mode, on 2 samples and on 5".into()))
    });
    log.check(Check::Parameters, || {
        reaches_all(&mut network.ok_or(Failure::Skip("the graph does not run"))?, &batches[0])
    });

    let builds = batches.iter().flat_map(|batch| {
        MODES.map(|mode| {
            let title = format!("`build` to {mode:?} on {} samples", batch.size).to_lowercase();
            Probe::new(title, move |it: &mut Model| Ok(it.build(mode, batch.types())?.into_graph()))
        })
    });
    let (open, probes) = (|| Model::open(&harness.subject, &data), builds.collect());
    Invariants { open: &open, memory: Model::memory, save_restore: None, probes }.examine(log);
    Ok(())
}

fn runs(network: &mut Network, batches: &[Batch]) -> Result<(), Failure> {
    for (fields, mode) in batches.iter().flat_map(|fields| MODES.map(|mode| (fields, mode))) {
        let batch = network.run(mode, fields)?;
        for name in &network.learned {
            let values = batch.tensor(name).and_then(|it| it.values::<f32>()).unwrap_or_default();
            let has_nan = values.iter().any(|value| value.is_nan());
            require!(
                !has_nan,
                "with its initial weights, its output `{name}` has a NaN ({mode:?})"
            );
        }
    }
    Ok(())
}

fn reaches_all(network: &mut Network, fields: &Batch) -> CheckResult {
    let plans = &mut network.executor.plans;
    let plan = &plans.get(&PlanKey::whole(Mode::Train, fields))?.plan;
    let count = plans.layout().parameters().len();
    require!(count > 0, "it has no parameter to train");
    require!(plan.unreached().is_empty(), "no output depends on {:?}", plan.unreached());
    Ok(format!("each of {count} gets a gradient"))
}
