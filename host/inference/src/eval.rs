use std::rc::Rc;
use std::sync::Arc;

use trainer_base::output::{print_json, print_table};
use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::Record;
use trainer_control::{EvalTotals, Task};
use trainer_core::{Evaluation, Mode};
use trainer_executor::{Journaled, StatefulCall};
use trainer_sandbox::Metric;
use trainer_setup::Compute;
use trainer_telemetry::{format_metric, with_evaluation};

use crate::args::EvalArgs;
use crate::exit::exit_status;
use crate::passes::{Passes, on_retry};
use crate::trained::Trained;

pub fn eval(args: &EvalArgs) -> Result<u8, ConfigError> {
    let trained = Arc::new(Trained::open(&args.inference, Mode::Evaluate)?);
    let evaluated = evaluate(&trained, &args.inference.compute);
    Ok(exit_status(evaluated.map(|(evaluation, samples)| {
        let skipped = trained.length - samples;
        if args.json {
            let record = Record::default().with("step", evaluation.step);
            return print_json(&with_evaluation(record, &evaluation, samples, skipped));
        }
        let counts = [("samples", samples), ("skipped", skipped)];
        let counts = counts.map(|(name, count)| [name.into(), count.to_string()]);
        let figures = evaluation.figures.into_iter().map(|it| [it.name, format_metric(it.value)]);
        print_table("", counts.into_iter().chain(figures));
    })))
}

/// With the number of samples that it is of.
fn evaluate(trained: &Arc<Trained>, compute: &Compute) -> Result<(Evaluation, u64), Fault> {
    let run_spec = &trained.run_spec;
    let metrics = trained.resolved.library.metrics(run_spec).into_iter();
    let metrics = metrics
        .map(|it| Journaled::new("metrics", it, Rc::new(on_retry), run_spec.limits.observed));
    let (mut metrics, mut eval_totals) = (metrics.collect::<Vec<_>>(), EvalTotals::default());
    Passes { trained: trained.clone(), compute: *compute, task: Task::Evaluate }.run(
        |done, _| {
            eval_totals.add(&done.pass);
            eval_totals.samples +=
                done.samples.iter().filter(|(_, fault)| fault.is_none()).count() as u64;
            metrics.iter_mut().zip(done.pass.records).try_for_each(|(metric, records)| {
                let records: Arc<[String]> = records.into();
                metric.change(StatefulCall::Fold(records.clone()), |it| it.fold(&records))
            })
        },
    )?;
    let mut figures = eval_totals.figures(&trained.loss_formula);
    for metric in &mut metrics {
        figures.extend(metric.read(&StatefulCall::Finish, Metric::finish)?);
    }
    Ok((Evaluation { step: trained.step, epoch: 0, figures }, eval_totals.samples))
}
