use std::rc::Rc;
use std::sync::Arc;

use trainer_base::output::{say_json, say_table};
use trainer_base::{Fault, Refusal};
use trainer_checkpoint::Record;
use trainer_control::{Subtotals, Task};
use trainer_core::{Evaluation, Mode};
use trainer_executor::{Ask, Journaled};
use trainer_sandbox::Metric;
use trainer_setup::Compute;
use trainer_telemetry::{figure, with_evaluation};

use crate::args::EvalArgs;
use crate::exit::exit_status;
use crate::passes::{Passes, tell};
use crate::trained::Trained;

pub fn eval(args: &EvalArgs) -> Result<u8, Refusal> {
    let trained = Arc::new(Trained::open(&args.inference, Mode::Evaluate)?);
    let evaluated = evaluate(&trained, &args.inference.compute);
    Ok(exit_status(evaluated.map(|(evaluation, samples)| {
        let skipped = trained.length - samples;
        if args.json {
            let record = Record::default().with("step", evaluation.step);
            return say_json(&with_evaluation(record, &evaluation, samples, skipped));
        }
        let counts = [("samples", samples), ("skipped", skipped)];
        let counts = counts.map(|(name, count)| [name.into(), count.to_string()]);
        let figures = evaluation.figures.into_iter().map(|it| [it.name, figure(it.value)]);
        say_table("", counts.into_iter().chain(figures));
    })))
}

/// With the number of samples that it is of.
fn evaluate(trained: &Arc<Trained>, compute: &Compute) -> Result<(Evaluation, u64), Fault> {
    let blueprint = &trained.blueprint;
    let metrics = trained.resolved.library.metrics(blueprint).into_iter();
    let metrics =
        metrics.map(|it| Journaled::new("metrics", it, Rc::new(tell), blueprint.limits.observed));
    let (mut metrics, mut subtotals) = (metrics.collect::<Vec<_>>(), Subtotals::default());
    Passes { trained: trained.clone(), compute: *compute, task: Task::Evaluate }.run(
        |done, _| {
            subtotals.add(&done.pass);
            subtotals.samples +=
                done.samples.iter().filter(|(_, fault)| fault.is_none()).count() as u64;
            metrics.iter_mut().zip(done.pass.records).try_for_each(|(metric, records)| {
                let records: Arc<[String]> = records.into();
                metric.change(Ask::Fold(records.clone()), |it| it.fold(&records))
            })
        },
    )?;
    let mut figures = subtotals.figures(&trained.tally);
    for metric in &mut metrics {
        figures.extend(metric.read(&Ask::Finish, Metric::finish)?);
    }
    Ok((Evaluation { step: trained.step, epoch: 0, figures }, subtotals.samples))
}
