//! Metric plugins. Ranks make a record of each sample, and one accumulator folds those in dataset
//! order.

use std::rc::Rc;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_core::{Batch, DType, Element, Field, Figure, with_elements};
use trainer_sandbox::{Metric, Note, Restartable, retry_by_sample};

use crate::confusion;
use crate::journal::Journaled;
use crate::library::Library;
use crate::micro_batch::{Output, rows};
use crate::replay_record::{Call, StatefulCall};
use crate::run_spec::RunSpec;

/// The per-sample half, which runs on ranks.
#[derive(Default)]
pub(crate) struct BatchMetrics {
    plugins: Vec<Restartable<Metric>>,
    /// The number of classes, for a confusion matrix.
    classes: Option<usize>,
    ignored_class: Option<i64>,
    target_scale: Option<[f64; 2]>,
}

impl BatchMetrics {
    pub fn new(library: &Library, spec: &RunSpec) -> Self {
        let classes = confusion::classes(&spec.network.data).map(<[_]>::len);
        Self {
            plugins: library.metrics(spec),
            classes,
            ignored_class: spec.network.ignored_class,
            target_scale: spec.network.target_scale(),
        }
    }

    pub fn need_all_outputs(&self) -> bool {
        !self.plugins.is_empty()
    }

    /// The outputs that an evaluation needs even with no plugin.
    pub fn wanted(&self) -> Vec<String> {
        self.classes.iter().map(|_| confusion::OUTPUT.into()).collect()
    }

    pub fn add_records(
        &mut self,
        output: &mut Output,
        on_retry: &dyn Fn(Note),
    ) -> Result<(), Fault> {
        let Output { batch, indices, pass, .. } = output;
        self.ignored_class.into_iter().for_each(|class| unlabel(batch, class));
        self.target_scale.into_iter().for_each(|scale| unscale(batch, scale));
        for (metric, plugin) in self.plugins.iter_mut().enumerate() {
            pass.records.push(retry_by_sample(indices, on_retry, |row| {
                let records = plugin.call(|plugin| plugin.records(rows(batch, row)));
                records
                    .map_err(|it| Call::Records { metric, batch: rows(batch, row) }.attach_to(it))
            })?);
        }
        Ok(())
    }

    /// After [`add_records`](Self::add_records), which takes out the ignored labels.
    pub fn add_confusion(&self, Output { batch, pass, .. }: &mut Output) {
        pass.confusion =
            self.classes.and_then(|it| confusion::count(batch, it)).unwrap_or_default();
    }
}

/// A label that the loss ignores is ignored by metrics too.
fn unlabel(batch: &mut Batch, class: i64) {
    let Ok(target) = batch.tensor_mut("target") else { return };
    let labels = match target.dtype() {
        DType::Float32 => return,
        _ => {
            with_elements!(&target.elements, all => Vec::from_iter(all.iter().map(|it| it.to_f64() as i64)))
        }
    };
    let labels = labels.into_iter().map(|it| if it == class { Field::NO_CLASS } else { it });
    target.elements = i64::wrap(labels.collect());
}

/// Metrics and predictions are in the label's own units.
fn unscale(batch: &mut Batch, [mean, std]: [f64; 2]) {
    for (_, tensor) in
        batch.tensors.iter_mut().filter(|(name, _)| name == "output" || name == "target")
    {
        tensor.make_float().iter_mut().for_each(|it| *it = (f64::from(*it) * std + mean) as f32);
    }
}

/// The half that sees a whole evaluation, in training and in `trainer eval`.
pub struct MetricAccumulators(Vec<Journaled<Metric>>);

impl MetricAccumulators {
    pub fn new(library: &Library, spec: &RunSpec, on_retry: &Rc<dyn Fn(Note)>) -> Self {
        let journaled = |(nth, plugin)| {
            Journaled::new(
                &format!("metrics.{nth}"),
                plugin,
                on_retry.clone(),
                spec.limits.observed,
            )
        };
        Self(library.metrics(spec).into_iter().enumerate().map(journaled).collect())
    }

    /// Takes one micro-batch's records, by metric.
    pub fn update(&mut self, records: Vec<Vec<String>>) -> Result<(), Fault> {
        self.0.iter_mut().zip(records).try_for_each(|(metric, records)| {
            let records: Arc<[String]> = records.into();
            metric.change(StatefulCall::Fold(records.clone()), |it| it.fold(&records))
        })
    }

    /// Ends the evaluation.
    pub fn compute(&mut self) -> Result<Vec<Figure>, Fault> {
        let mut values = Vec::new();
        for metric in &mut self.0 {
            values.extend(metric.read(&StatefulCall::Finish, Metric::finish)?);
            metric.begin_from(None);
        }
        Ok(values)
    }

    pub fn reset(&mut self) {
        self.0.iter_mut().for_each(|metric| metric.rewind(None));
    }
}
