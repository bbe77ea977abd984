//! Checks that a model's graphs run in every mode and size, and train every parameter.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::graph::{Init, VariableKind};
use trainer_core::{Batch, Dependence, Key, Mode, Tensor};
use trainer_executor::PlanKey;
use trainer_sandbox::Model;

use super::independence::Independence;
use super::probe::{Probe, silence};
use super::report::{Check, CheckLog, CheckResult, unless_declared};
use super::stateless::Stateless;
use super::table;
use crate::batches::{is_label, numbers};
use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;

const MODES: [Mode; 3] = [Mode::Train, Mode::Evaluate, Mode::Predict];

pub fn examine(harness: &Harness, keys: &Keys, log: &mut CheckLog) -> Result<(), Fault> {
    let mut training = harness.data(Mode::Train)?;
    let batches = harness.batches(&mut training, &[2, 5])?;
    let mut evaluation = harness.data(Mode::Evaluate)?;
    let evaluated = harness.batches(&mut evaluation, &[2, 5])?;
    let of_mode = |mode| if mode == Mode::Train { &batches } else { &evaluated };
    let cases = Vec::from_iter(
        MODES.iter().flat_map(|&mode| of_mode(mode).iter().map(move |it| (mode, it))),
    );

    let (subject, data) = (Network::binding(harness, &training), training.description());
    if table::open(log, &subject, keys, |it| Model::open(it, data)).is_none() {
        return Ok(());
    }
    let network = log.obtain(Check::Graph, || {
        let mut network = Network::open(harness, &training, &batches[0])?;
        runs(&mut network, &cases)?;
        network.move_off_zero()?;
        Ok((network, "it runs in each mode, on 2 samples and on 5".into()))
    });
    if let Some(mut network) = network {
        let _quiet = silence();
        log.check(Check::Parameters, || learns(&mut network, &batches[0], &evaluated[1]));
        let mut it =
            Independence { network, data: evaluation.description(), fields: &evaluated[1] };
        log.check(Check::Twice, || {
            unless_declared(keys, Dependence::Randomness).and_then(|()| it.twice())
        });
        // Whatever is drawn at random differs in any other case too.
        if log.has_passed(Check::Twice) {
            log.check(Check::Alone, || {
                unless_declared(keys, Dependence::Batch).and_then(|()| it.alone())
            });
            log.check(Check::Padding, || {
                unless_declared(keys, Dependence::Padding)?;
                if data.fields.iter().all(|it| is_label(&it.name) || !it.shape.contains(&None)) {
                    return Err(Failure::Skip("no input is padded"));
                }
                let many = harness.batches(&mut harness.data(Mode::Evaluate)?, &[32])?;
                it.padding(&many[0], harness.timer())
            });
        }
        log.check(Check::Labels, || {
            unless_declared(keys, Dependence::Target)
                .and_then(|()| it.labels(!harness.is_synthetic))
        });
    }

    let builds = cases.iter().map(|&(mode, batch)| {
        let title = format!("`build` to {mode:?} on {} samples", batch.size).to_lowercase();
        Probe::new(title, move |it: &mut Model| Ok(it.build(mode, batch.types())?.into_graph()))
    });
    let (open, probes) = (|| Model::open(&subject, data), builds.collect());
    Stateless { open: &open, memory: Model::memory, probes }.examine(None, log);
    Ok(())
}

fn runs(network: &mut Network, cases: &[(Mode, &Batch)]) -> Result<(), Failure> {
    for &(mode, fields) in cases {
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

fn learns(network: &mut Network, fields: &Batch, evaluated: &Batch) -> CheckResult {
    let plans = &mut network.executor.plans;
    let plan = &plans.get(&PlanKey::whole(Mode::Train, fields))?.plan;
    let count = plans.layout().parameters().len();
    require!(count > 0, "it has no parameter to train");
    require!(plan.unreached().is_empty(), "no output depends on {:?}", plan.unreached());

    let slots = plans.layout().slots().iter().filter(|it| it.variable.shape.len() > 1);
    let matrices = Vec::from_iter(slots.filter(|it| it.variable.kind == VariableKind::Parameter));
    let are_constant = matrices
        .iter()
        .all(|it| matches!(it.variable.init, Init::Constant(_)) && it.attributes.file.is_none());
    require!(
        !are_constant || matrices.len() <= network.learned.len(),
        "all {} of its matrices start as constants, so the units of a layer would stay alike",
        matrices.len()
    );

    let rows_differ = |tensor: &Tensor| {
        let all = numbers(tensor);
        let mut rows = all.chunks((all.len() / evaluated.size).max(1));
        tensor.shape.first() != Some(&evaluated.size) || rows.any(|row| row != &all[..row.len()])
    };
    let outputs = network.outputs(Mode::Evaluate, evaluated, Key(0))?;
    require!(
        !evaluated.tensor("input").is_ok_and(rows_differ)
            || outputs.iter().any(|(_, it)| rows_differ(it)),
        "it gives the same outputs for {} different inputs",
        evaluated.size
    );
    Ok(format!("each of {count} gets a gradient"))
}
