//! `trainer eval`.

use std::rc::Rc;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use trainer_base::output::{print_json, print_table};
use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::Metrics;
use trainer_control::{EvalTotals, Task};
use trainer_core::{Evaluation, Mode};
use trainer_executor::MetricAccumulators;
use trainer_setup::Compute;
use trainer_telemetry::format_metric;

use crate::args::EvalArgs;
use crate::exit::exit_status;
use crate::passes::{Passes, on_retry};
use crate::trained::Trained;

#[derive(Serialize)]
struct Json {
    step: u64,
    samples: u64,
    skipped: u64,
    #[serde(flatten, serialize_with = "serialize_metrics")]
    metrics: Metrics,
}

fn serialize_metrics<S: Serializer>(metrics: &Metrics, to: S) -> Result<S::Ok, S::Error> {
    metrics.serialize_beside("step samples skipped", to)
}

pub fn eval(args: &EvalArgs) -> Result<u8, ConfigError> {
    let trained = Arc::new(Trained::open(&args.inference, Mode::Evaluate)?);
    let evaluated = evaluate(&trained, &args.inference.compute);
    Ok(exit_status(evaluated.map(|(evaluation, samples)| {
        let skipped = trained.length - samples;
        if args.json {
            let (step, metrics) = (evaluation.step, Metrics::new(&evaluation.figures));
            return print_json(&Json { step, samples, skipped, metrics });
        }
        let counts = [("samples", samples), ("skipped", skipped)];
        let counts = counts.map(|(name, count)| [name.into(), count.to_string()]);
        let figures = evaluation.figures.into_iter().map(|it| [it.name, format_metric(it.value)]);
        print_table("", counts.into_iter().chain(figures));
    })))
}

/// Also returns the number of samples evaluated.
fn evaluate(trained: &Arc<Trained>, compute: &Compute) -> Result<(Evaluation, u64), Fault> {
    let on_retry: Rc<dyn Fn(_)> = Rc::new(on_retry);
    let mut metrics =
        MetricAccumulators::new(&trained.resolved.library, &trained.run_spec, &on_retry);
    let mut totals = EvalTotals::default();
    let passes = Passes { trained: trained.clone(), compute: *compute, task: Task::Evaluate };
    passes.run(|done, _| {
        totals.add(&done.pass);
        totals.samples += done.samples.iter().filter(|(_, fault)| fault.is_none()).count() as u64;
        metrics.update(done.pass.records)
    })?;
    let figures = [totals.metrics(&trained.loss_formula), metrics.compute()?].concat();
    Ok((Evaluation { step: trained.step, epoch: 0, figures }, totals.samples))
}
