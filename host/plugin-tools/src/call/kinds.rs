//! The call of each kind. What it needs is opened first, so that a profile is of the call alone.

use trainer_base::Fault;
use trainer_core::{Batch, Figure, Key, LossValue, Mode, Stage, Tensor};
use trainer_executor::LossRunner;
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::{Binding, Kind, Metric, Sampler, Scheduler, Transform};

use super::arrays::{Array, Arrays};
use crate::batches::{unstack, without_labels};
use crate::epochs::{Epochs, POSITIONS, sampler_in};
use crate::failure::{Failure, require};
use crate::harness::Harness;
use crate::network::Network;
use crate::schedule::Run;

const USUAL_SAMPLES: u64 = 4;

pub struct Request<'a> {
    /// If there are none, the first few.
    pub samples: &'a [u64],
    /// In place of the samples.
    pub given: Option<Batch>,
    pub epoch: u64,
    pub mode: Option<Mode>,
    /// Whether a model's parameters are wanted, which are too many to read as text.
    pub has_parameters: bool,
}

pub type Call<'a> = Box<dyn FnMut() -> Result<Arrays, Failure> + 'a>;

pub fn prepare<'a>(
    kind: Kind,
    harness: &'a Harness,
    request: &'a Request,
) -> Result<Call<'a>, Failure> {
    match (kind, &request.given) {
        (Kind::Transform, Some(given)) => transform(harness, request, given),
        (Kind::Dataset | Kind::Transform, _) => samples(harness, request),
        (Kind::Model, _) => model(harness, request),
        (Kind::Loss, _) => loss(harness, request),
        (Kind::Metric, _) => metric(harness, request),
        (Kind::Sampler, _) => sampler(harness, request.epoch),
        (Kind::Scheduler, _) => scheduler(harness),
    }
}

impl Request<'_> {
    fn load(&self, harness: &Harness, set: &Pipeline) -> Result<Load, Failure> {
        let length = set.description().length;
        let last = self.samples.iter().copied().max().unwrap_or(0);
        require!(last < length, "--samples has {last}, and the set's are 0 to {}", length - 1);
        let usual = Vec::from_iter(0..length.min(USUAL_SAMPLES));
        let load = harness.load(if self.samples.is_empty() { &usual } else { self.samples });
        Ok(Load { epoch_key: load.epoch_key.at(self.epoch), position: 0, ..load })
    }

    fn fields(&self, harness: &Harness, mode: Mode) -> Result<Batch, Failure> {
        if let Some(given) = &self.given {
            return Ok(given.clone());
        }
        let mut set = harness.data(mode)?;
        let load = self.load(harness, &set)?;
        let fields = loaded(&mut set, &load)?;
        Ok(if mode == Mode::Predict { without_labels(&fields) } else { fields })
    }

    /// What a loss or a metric gets, and the outputs in it that train.
    fn with_outputs(
        &self,
        harness: &Harness,
        training: &mut Pipeline,
        usual: Mode,
    ) -> Result<(Batch, Vec<String>), Failure> {
        let mode = self.mode.unwrap_or(usual);
        let fields = self.fields(harness, mode)?;
        if self.given.is_none() {
            let mut network = network(harness, training)?;
            return Ok((network.run(mode, &fields)?, network.learned));
        }
        let data = training.description();
        let outputs = fields
            .tensors
            .iter()
            .filter(|(name, it)| it.values::<f32>().is_ok() && data.field(name).is_err());
        let learned = outputs.map(|(name, _)| name.clone()).collect();
        Ok((fields, learned))
    }
}

fn loaded(set: &mut Pipeline, load: &Load) -> Result<Batch, Fault> {
    set.load(load).map_err(|mut fault| {
        fault.sample = fault.index.and_then(|index| set.name(index, None).ok());
        fault
    })
}

fn network(harness: &Harness, training: &mut Pipeline) -> Result<Network, Failure> {
    let first = harness.batches(training, &[2])?.remove(0);
    Network::pretrained(harness, training, &first)
}

/// As the dataset gives them, and after each of its transforms.
fn samples<'a>(harness: &Harness, request: &Request) -> Result<Call<'a>, Failure> {
    let stages = 0..=harness.resolved.table(harness.set()).transforms.len();
    let stages = stages.map(|transforms| harness.pipeline(harness.set(), transforms));
    let mut stages = stages.collect::<Result<Vec<_>, _>>()?;
    let load = request.load(harness, &stages[0])?;
    Ok(Box::new(move || {
        let mut arrays = Arrays::default();
        for (transforms, stage) in stages.iter_mut().enumerate() {
            let name = transforms
                .checked_sub(1)
                .map_or("dataset".into(), |nth| format!("transforms.{nth}"));
            arrays.add_batch(&name, loaded(stage, &load)?);
        }
        let names = load.indices().into_iter().map(|index| stages[0].name(index, None));
        arrays.add("names", Array::Texts(names.collect::<Result<_, _>>()?));
        Ok(arrays)
    }))
}

fn transform<'a>(
    harness: &Harness,
    request: &Request,
    given: &'a Batch,
) -> Result<Call<'a>, Failure> {
    let (before, place) = (harness.pipeline(harness.set(), harness.place())?, harness.place());
    let subject = Binding { fields: before.attributes().clone(), ..harness.subject.clone() };
    let (mut transform, stage, _) = Transform::open(&subject, before.description())?;
    let key = harness.seed().at(request.epoch);
    let keys = Vec::from_iter((0..given.size as u64).map(|row| key.at(row).0));
    Ok(Box::new(move || {
        let made = match stage {
            Stage::Batch => transform.map_batch(given.clone(), key)?,
            Stage::Collate => transform.collate(unstack(given), key)?,
            Stage::Sample | Stage::Either => {
                let stacked = Batch::stack(&transform.map_samples(unstack(given), &keys)?);
                stacked.ok_or(Failure::Skip(
                    "it gives these samples different shapes; pass one at a time",
                ))?
            }
        };
        let mut arrays = Arrays::default();
        arrays.add_batch("given", given.clone());
        arrays.add_batch(&format!("transforms.{place}"), made);
        Ok(arrays)
    }))
}

fn model<'a>(harness: &'a Harness, request: &'a Request) -> Result<Call<'a>, Failure> {
    let (mode, mut training) = (request.mode.unwrap_or(Mode::Evaluate), harness.data(Mode::Train)?);
    let fields = request.fields(harness, mode)?;
    // A model's own work is to build its graph, which a network does only once.
    Ok(Box::new(move || {
        let (mut arrays, mut network) = (Arrays::default(), network(harness, &mut training)?);
        arrays.add_batch("batch", fields.clone());
        arrays.add_tensors("outputs", network.outputs(mode, &fields, Key(0))?);
        if request.has_parameters {
            arrays.add_tensors("parameters", network.parameters()?);
        }
        Ok(arrays)
    }))
}

fn loss<'a>(harness: &Harness, request: &Request) -> Result<Call<'a>, Failure> {
    let mut training = harness.data(Mode::Train)?;
    let (batch, learned) = request.with_outputs(harness, &mut training, Mode::Train)?;
    let mut runner = LossRunner::open(&harness.subject, training.description(), harness.limits())?;
    Ok(Box::new(move || {
        let LossValue { totals, gradients, per_sample } =
            runner.evaluate(batch.clone(), Key(0), &learned)?;
        let mut arrays = Arrays::default();
        arrays.add_batch("batch", batch.clone());
        arrays.add_tensors(
            "totals",
            totals.into_iter().map(|(name, it)| (name, Tensor::scalar(it))).collect(),
        );
        let gradients =
            gradients.into_iter().map(|it| (format!("{}/{}", it.term, it.output), it.tensor));
        arrays.add_tensors("gradients", gradients.collect());
        arrays.add_tensors("per_sample", per_sample);
        Ok(arrays)
    }))
}

fn metric<'a>(harness: &Harness, request: &Request) -> Result<Call<'a>, Failure> {
    let mut training = harness.data(Mode::Train)?;
    let (batch, _) = request.with_outputs(harness, &mut training, Mode::Evaluate)?;
    let mut metric = Metric::open(&harness.subject, training.description())?;
    let predicts = request.mode == Some(Mode::Predict);
    Ok(Box::new(move || {
        let (mut arrays, records) = (Arrays::default(), metric.records(batch.clone())?);
        arrays.add_batch("batch", batch.clone());
        let figures = if predicts {
            Vec::new()
        } else {
            metric.fold(&records).and_then(|()| metric.finish())?
        };
        arrays.add("records", Array::Texts(records));
        for Figure { name, value, .. } in figures {
            arrays.add(format_args!("figures/{name}"), Array::Float64(Vec::new(), vec![value]));
        }
        Ok(arrays)
    }))
}

/// A row a step. The last is filled with -1.
fn sampler(harness: &Harness, epoch: u64) -> Result<Call<'_>, Failure> {
    let ((binding, data), batch) = (sampler_in(harness)?, harness.resolved.config.train.batch);
    Ok(Box::new(move || {
        let mut epochs = Epochs::new(harness, Sampler::open(&binding, &data)?, harness.seed())?;
        for earlier in 0..epoch {
            epochs.run(earlier, POSITIONS)?;
            epochs.calls.clear();
        }
        let (plan, indices) = epochs.run(epoch, POSITIONS)?;
        if plan.length > POSITIONS {
            tracing::warn!(
                "these are the first {POSITIONS} of the epoch's {} positions",
                plan.length
            );
        }
        let (steps, indices) =
            (indices.len().div_ceil(batch), indices.into_iter().map(u64::cast_signed));
        let filled = indices.chain(std::iter::repeat(-1)).take(steps * batch).collect();
        let sizes = binding.micro_batches.iter().map(|&size| size as i64).collect();
        let mut arrays = Arrays::default();
        arrays.add("batches", Array::Tensor(Tensor::new([steps, batch], filled)?));
        arrays.add("micro_batches", Array::Tensor(Tensor::vector(sizes)));
        Ok(arrays)
    }))
}

fn scheduler(harness: &Harness) -> Result<Call<'_>, Failure> {
    let (run, (groups, _)) =
        (Run::of_config(harness)?, harness.resolved.config.optimizer.all_groups());
    Ok(Box::new(move || {
        let schedule =
            run.follow(&mut Scheduler::open(&harness.subject, &groups)?, groups.len(), || true)?;
        let mut arrays = Arrays::default();
        for (group, rates) in groups.iter().zip(schedule.rates) {
            arrays.add(
                format_args!("rates/{}", group.name),
                Array::Float64(vec![rates.len()], rates),
            );
        }
        Ok(arrays)
    }))
}
