//! Finds the samples that make a step non-finite.

use std::sync::Arc;

use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use trainer_control::{MicroBatch, Order, Outcome, TRAINING_SET};
use trainer_core::Revision;
use trainer_executor::{
    Backend, Executor, Input, RunSpec, TrainOptions, load_for, not_finite, on_device, state,
};
use trainer_graph::{Buffer, Layout, Place, read_variables};
use trainer_loader::Pipeline;
use trainer_sandbox::{Restartable, SampleRead};

/// The floats that are brought to the host at a time.
const PIECE: usize = 1 << 20;

/// All of a gradient buffer that decides whether an update would be applied.
struct Extremes<'a> {
    layout: &'a Layout,
    /// The largest magnitude in each gradient sum, as bits, in whose order a NaN is the largest.
    largest: Vec<u32>,
    tail: Vec<f32>,
}

impl Extremes<'_> {
    /// The tail must come in order.
    fn note(&mut self, offset: usize, values: &[f32]) {
        if offset >= self.layout.tail().start {
            return self.tail.extend(values);
        }
        let sum = self.layout.gradients().partition_point(|sum| sum.offset <= offset) - 1;
        self.largest[sum] =
            values.iter().map(|it| it.abs().to_bits()).fold(self.largest[sum], u32::max);
    }

    fn are_finite(&self) -> bool {
        let totals = &self.tail[self.tail.len() - self.layout.total_names().len()..];
        let mut sums =
            self.layout.gradients().iter().map(|sum| sum.divisor(totals)).zip(&self.largest);
        self.tail.iter().all(|it| it.is_finite())
            && sums.all(|(total, &it)| {
                total == 0.0 || (f32::from_bits(it) * total.recip()).is_finite()
            })
    }
}

pub struct Probe<'a, D: Backend> {
    pub run_spec: &'a RunSpec,
    pub order: &'a Order,
    pub frozen: &'a [usize],
    pub executor: &'a mut Executor<D>,
    pub grads: &'a mut D::GradBuffer,
    pub pipeline: Restartable<Pipeline>,
    pub revision: Option<&'a Arc<Revision>>,
    /// What it reads is added to these.
    pub reads: &'a mut Vec<SampleRead>,
}

impl<D: Backend> Probe<'_, D> {
    /// The device has its own state again afterwards, whatever happens.
    pub fn run(mut self, first_weights: Option<Handle>) -> Result<Outcome, Fault> {
        let no_room =
            |error| Fault::new(FaultKind::Device, format_args!("cannot copy the state: {error}"));
        let first = first_weights.expect("a probe names a copy");
        let Executor { device, plans, .. } = &mut *self.executor;
        let variables = Buffer::floats(Place::State(0), plans.layout().variables_len());
        let first = SharedFile::open(first)
            .and_then(|it| state::read_floats(&it, variables))
            .map_err(no_room)?;
        let present = read_variables(device, plans.layout()).map_err(on_device)?;
        let outcome = self.find(&first, &present);
        self.executor.device.set_variables(&present).map_err(on_device)?;
        outcome
    }

    /// The initial weights go first, so that a run which has diverged costs two passes per
    /// micro-batch.
    fn find(&mut self, first: &[f32], present: &[f32]) -> Result<Outcome, Fault> {
        let mut outcome = Outcome::default();
        for micro in &self.order.work.micro_batches {
            let tried = if self.is_finite(micro, first)? == Some(false) { usize::MAX } else { 1 };
            for index in micro.indices().take(tried) {
                // Repeated, since batch norm cannot take a single sample, and a plan has a fixed
                // shape.
                let places = micro.places.iter().map(|place| place.and(Some(index))).collect();
                let alone = MicroBatch { places, ..micro.clone() };
                let is_finite = self.is_finite(&alone, first)?;
                outcome.has_finite_sample |= is_finite == Some(true);
                if tried > 1
                    && is_finite == Some(false)
                    && self.is_finite(&alone, present)? == Some(false)
                {
                    let mut fault = not_finite();
                    (fault.set, fault.index, fault.sample_is_bad) =
                        (Some(TRAINING_SET), Some(index), true);
                    outcome.not_finite.push(fault);
                }
            }
        }
        Ok(outcome)
    }

    /// `None` if a plugin rejects these samples together.
    fn is_finite(&mut self, micro: &MicroBatch, weights: &[f32]) -> Result<Option<bool>, Fault> {
        let mut attempt = || {
            let load = load_for(self.run_spec.key, self.order, micro, self.revision);
            let batch = self
                .pipeline
                .call(|it| it.load(&load).inspect(|_| self.reads.extend(it.take_reads())))?;
            let input = Input::new(self.run_spec.key, self.order, micro, batch);
            self.executor.device.set_variables(weights).map_err(on_device)?;
            self.has_finite_gradient(input)
        };
        match attempt() {
            Ok(is_finite) => Ok(Some(is_finite)),
            Err(fault) if fault.kind == FaultKind::NonFinite => Ok(Some(false)),
            Err(fault) if fault.may_be_the_inputs() => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// On the host, since a sharded rank cannot measure the gradients that it does not own.
    fn has_finite_gradient(&mut self, input: Input) -> Result<bool, Fault> {
        let Self { executor, grads, frozen, run_spec, .. } = self;
        let options = TrainOptions { frozen, wanted: &[] };
        let (layout, chunk) =
            (executor.plans.layout().clone(), run_spec.chunk(executor.plans.layout()));
        let (_, Some(backward)) = executor.train_forward(vec![input], options, &drop)? else {
            return Ok(true);
        };
        let mut extremes = Extremes {
            layout: &layout,
            largest: vec![0; layout.gradients().len()],
            tail: Vec::new(),
        };
        if chunk.is_none() {
            executor.backward(Some(&backward), grads)?;
        }
        for (nth, bucket) in layout.buckets().into_iter().enumerate() {
            let made = chunk.map(|_| executor.backward_bucket(&backward, nth)).transpose()?;
            let whole =
                made.unwrap_or(Buffer::floats(Place::GradBuffer(bucket.start), bucket.len()));
            let (device, mut offset) = (&mut executor.device, bucket.start);
            for piece in whole.pieces(chunk.unwrap_or(PIECE)) {
                let values = match made {
                    Some(_) => device
                        .copy_out(piece, grads)
                        .and_then(|()| device.download(grads, 0..piece.count)),
                    None => device.download(grads, offset..offset + piece.count),
                };
                extremes.note(offset, &values.map_err(on_device)?);
                offset += piece.count;
            }
        }
        Ok(extremes.are_finite())
    }
}
