//! Checks that the tensors which a sampler observes in training exist.

use trainer_base::ConfigError;
use trainer_core::{Batch, Description, Epoch, Form, Key, Mode, Request};
use trainer_executor::{PlanKey, Plans};
use trainer_sandbox::{Binding, Loss, Sampler};

use crate::datasets::OpenData;
use crate::resolve::Resolved;
use crate::trials::with_zero_outputs;

/// How many calls of `prepare` a trial waits for the first epoch's plan.
const REQUESTS: usize = 4;

/// Whatever fails in the trial itself is left for the run to report.
pub(crate) fn check_observed(
    resolved: &Resolved,
    (sampler, sampled): (Binding, &Description),
    plans: &mut Plans,
    train: &OpenData,
) -> Result<(), ConfigError> {
    let data = train.pipeline.description();
    let mut wanted = first_observed(resolved, sampler, sampled).unwrap_or_default();
    // The trial's sample may lack an optional field, or its `.lengths`.
    wanted.retain(|name| data.field(name.split('.').next().unwrap_or_default()).is_err());
    if wanted.is_empty() {
        return Ok(());
    }
    let Some(known) = observable(resolved, plans, data, &train.batch) else { return Ok(()) };
    let Some(missing) = wanted.iter().find(|&name| !known.contains(name)) else { return Ok(()) };
    let (sampler, loss) = (&resolved.config.sampler.plugin, &resolved.config.loss.plugin);
    let why = format!(
        "`{sampler}` observes `{missing}`, and neither the samples, the model nor the loss \
         `{loss}` give that"
    );
    let given = format!("They give {}", known.join(", "));
    Err(resolved.source.refuse("sampler", why).with_lines([given]))
}

/// Earlier requests go unanswered, since one may take a pass over the whole set.
fn first_observed(
    resolved: &Resolved,
    sampler: Binding,
    data: &Description,
) -> Option<Vec<String>> {
    let mut sampler = Sampler::open(&sampler.muted(), data).ok()?;
    let epoch = Epoch {
        number: 0,
        dataset_length: data.length,
        batch: resolved.config.train.batch,
        key: Key(resolved.config.seed).named("sampler").at(0),
    };
    for _ in 0..REQUESTS {
        if let Request::Begin(plan) = sampler.prepare(epoch).ok()? {
            return Some(plan.observe);
        }
    }
    None
}

/// The fields, the model's outputs and the loss's tensors; `None` if those are not known.
fn observable(
    resolved: &Resolved,
    plans: &mut Plans,
    data: &Description,
    fields: &Batch,
) -> Option<Vec<String>> {
    let program = plans.get(&PlanKey::training(fields, &[], &[])).ok()?;
    let batch = with_zero_outputs(fields, &program.outputs);
    let mut names = Vec::from_iter(batch.tensors.iter().map(|(name, _)| name.clone()));
    match program.loss? {
        Form::Graph => {
            let (mut loss, _) = Loss::open(&resolved.bind("loss").muted(), data).ok()?;
            let outputs = loss.build(batch.types()).ok()?.output_types();
            let per_sample = outputs.into_iter().filter(|(_, it)| !it.shape.is_empty());
            names.extend(per_sample.map(|(name, _)| name));
        }
        Form::Sandbox if plans.is_loss_sandboxed() => {
            let value = plans.compute_loss(batch, Key(0), Mode::Train).ok()?;
            names.extend(value.per_sample.into_iter().map(|(name, _)| name));
        }
        Form::Sandbox => return None,
    }
    Some(names)
}
