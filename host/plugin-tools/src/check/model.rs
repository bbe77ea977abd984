//! A model's graphs can be run in every mode and size, and train every parameter.

use trainer_base::Fault;
use trainer_config::schema::Keys;
use trainer_core::{Batch, Mode};
use trainer_sandbox::Model;

use super::habits::{Habits, Probe};
use super::network::Network;
use super::report::{Check, Exam, Flaw, Verdict, demand};
use super::rig::Rig;
use super::table;

const MODES: [Mode; 3] = [Mode::Train, Mode::Evaluate, Mode::Predict];

pub fn examine(rig: &Rig, keys: &Keys, exam: &mut Exam) -> Result<(), Fault> {
    let (data, batches) = rig.batches(&[2, 5])?;
    if table::open(exam, &rig.subject, keys, |it| Model::open(it, &data)).is_none() {
        return Ok(());
    }
    let network = exam.obtain(Check::Graph, || {
        let mut network = Network::open(rig, &data, &batches[0])?;
        runs(&mut network, &batches)?;
        Ok((network, "it runs in each mode, on 2 samples and on 5".into()))
    });
    exam.check(Check::Parameters, || {
        reaches_all(&mut network.ok_or(Flaw::Skip("the graph does not run"))?, &batches[0])
    });

    let builds = batches.iter().flat_map(|batch| {
        MODES.map(|mode| {
            let title = format!("`build` to {mode:?} on {} samples", batch.size).to_lowercase();
            Probe::new(title, move |it: &mut Model| Ok(it.build(mode, batch.types())?.into_graph()))
        })
    });
    let (open, probes) = (|| Model::open(&rig.subject, &data), builds.collect());
    Habits { open: &open, memory: Model::memory, keeping: None, probes }.examine(exam);
    Ok(())
}

fn runs(network: &mut Network, batches: &[Batch]) -> Result<(), Flaw> {
    for (fields, mode) in batches.iter().flat_map(|fields| MODES.map(|mode| (fields, mode))) {
        let batch = network.run(mode, fields)?;
        for name in &network.learned {
            let values = batch.tensor(name).and_then(|it| it.values::<f32>()).unwrap_or_default();
            let has_nan = values.iter().any(|value| value.is_nan());
            demand!(!has_nan, "with its first weights, its output `{name}` has a NaN ({mode:?})");
        }
    }
    Ok(())
}

fn reaches_all(network: &mut Network, fields: &Batch) -> Verdict {
    let ((plan, _), count) =
        (network.plan(Mode::Train, fields)?, network.layout.parameters().len());
    demand!(count > 0, "it has no parameter to train");
    demand!(plan.unreached().is_empty(), "no output depends on {:?}", plan.unreached());
    Ok(format!("each of {count} gets a gradient"))
}
