//! Tries the model, the loss and the metrics on a micro-batch, before any rank starts.

use trainer_base::{ConfigError, Fault};
use trainer_control::{EvalTotals, LossFormula, Pass};
use trainer_core::{
    Batch, Description, Element, Figure, Form, Key, Mode, Named, Tensor, TensorType, with_dtype,
};
use trainer_executor::{PlanKey, Plans};
use trainer_sandbox::{Metric, PluginSpec};

use crate::datasets::OpenData;
use crate::resolve::Resolved;

pub(crate) fn check_network(
    resolved: &Resolved,
    plans: &mut Plans,
    train: &OpenData,
    eval: Option<&OpenData>,
) -> Result<(), ConfigError> {
    let refuse = |fault| resolved.refuse_network(&fault);
    let config = &resolved.config;
    if plans.layout().objective().coupled && config.train.micro_batch.is_none() {
        let why = "this loss couples the samples of a micro-batch, so set `micro_batch`";
        return Err(resolved.source.refuse("train", why));
    }

    train.try_out(|fields| dry_run(resolved, plans, Mode::Train, fields)).map_err(refuse)?;
    let reads =
        plans.get(&PlanKey::training(&train.batch, &[], &[])).map_err(refuse)?.reads.clone();
    let mut needed = train
        .pipeline
        .attributes()
        .iter()
        .filter(|(name, it)| it.must_be_read && train.batch.tensor(name).is_ok());
    if let Some((name, _)) = needed.find(|(name, _)| !reads.contains(name)) {
        let why = format!(
            "it does not read the field `{name}`, without which these samples would be taken wrongly"
        );
        return Err(resolved.source.refuse("model", why));
    }
    eval.map(|eval| check_fit(resolved, plans, Mode::Evaluate, eval)).transpose().map(drop)
}

/// Gives the model's outputs for a micro-batch of the evaluation set.
pub fn check_fit(
    resolved: &Resolved,
    plans: &mut Plans,
    mode: Mode,
    eval: &OpenData,
) -> Result<Named<TensorType>, ConfigError> {
    let tried = eval.try_out(|fields| dry_run(resolved, plans, mode, fields));
    tried.map(|(_, outputs)| outputs).map_err(|mut fault| {
        fault.key = None;
        fault.message = format!("these samples do not fit the trained model: {}", fault.message);
        resolved.refuse("data.eval", &fault)
    })
}

/// Opens each metric, and tries it on the evaluation set if there is one.
pub fn check_metrics(
    resolved: &Resolved,
    plans: &mut Plans,
    data: &Description,
    eval: Option<(Mode, &OpenData)>,
) -> Result<Vec<PluginSpec>, ConfigError> {
    let specs = resolved.config.metrics.iter().enumerate().map(|(nth, table)| {
        let key = format!("metrics.{nth}");
        resolved.open(&key, |plugin| {
            let Some((mode, eval)) = eval else { return Metric::open(plugin, data).map(drop) };
            eval.try_out(|fields| {
                let (batch, _) = dry_run(resolved, plans, mode, fields)?;
                let mut metric = Metric::open(plugin, data)?;
                let records = metric.records(batch)?;
                // Another plugin's `fold` may refuse the records of outputs that are all zero.
                let folds = table.built_in && mode == Mode::Evaluate;
                if folds { metric.fold(&records) } else { Ok(()) }
            })
        })?;
        Ok(resolved.spec(&key).clone())
    });
    specs.collect()
}

/// Only a standard metric plugin is known to report the same names for any data.
pub(crate) fn trial_metrics(
    resolved: &Resolved,
    plans: &mut Plans,
    data: &Description,
    eval: &OpenData,
    loss_formula: &LossFormula,
) -> Option<Vec<Figure>> {
    let mut eval_totals = EvalTotals::default();
    eval_totals.add(&Pass { totals: vec![1.0; loss_formula.names.len()], ..Pass::default() });
    let mut figures = eval_totals.metrics(loss_formula);
    for (nth, table) in resolved.config.metrics.iter().enumerate() {
        let binding = table.built_in.then(|| resolved.bind(&format!("metrics.{nth}")))?;
        let mut metric = Metric::open(&binding.muted(), data).ok()?;
        let (batch, _) = dry_run(resolved, plans, Mode::Evaluate, &eval.batch).ok()?;
        let own =
            metric.records(batch).and_then(|it| metric.fold(&it)).and_then(|()| metric.finish());
        let own = own.ok().filter(|own| !own.is_empty())?;
        // `iou` has a metric for each class that it sees.
        let classes = data.field("target").ok().filter(|_| table.is_standard("iou"));
        let of_class = |name| Figure { name: format!("iou_{name}"), ..own[0].clone() };
        figures.extend(classes.iter().flat_map(|target| &target.classes).map(of_class));
        figures.extend(own);
    }
    Some(figures)
}

/// Plans a pass and, with zeros for the model's outputs, tries a loss in sandbox form on it. One in
/// Python has been tried on real outputs, and may well refuse zeros.
fn dry_run(
    resolved: &Resolved,
    plans: &mut Plans,
    mode: Mode,
    fields: &Batch,
) -> Result<(Batch, Named<TensorType>), Fault> {
    // As the run will plan it: outputs that nothing reads, such as whole logits, are not stored.
    let all_outputs = match mode {
        Mode::Train => false,
        Mode::Evaluate => !resolved.config.metrics.is_empty(),
        Mode::Predict => true,
    };
    let program = plans.get(&PlanKey { all_outputs, ..PlanKey::whole(mode, fields) })?;
    let batch = with_zero_outputs(fields, &program.outputs);
    if program.loss == Some(Form::Sandbox) && plans.is_loss_sandboxed() {
        plans.compute_loss(batch.clone(), Key(0), mode)?;
    }
    if let (Mode::Train, unreached @ [_, ..]) = (mode, program.plan.unreached()) {
        tracing::warn!("the loss does not depend on {unreached:?}, so they will not be trained");
    }
    Ok((batch, program.outputs.clone()))
}

pub(crate) fn with_zero_outputs(fields: &Batch, outputs: &[(String, TensorType)]) -> Batch {
    let mut batch = fields.clone();
    for (name, output) in outputs {
        let elements = with_dtype!(output.dtype, T => T::wrap(vec![T::default(); output.count()]));
        batch.set(name, Tensor { shape: output.shape.clone(), elements });
    }
    batch
}
