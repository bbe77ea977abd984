//! Finds the samples that make a step non-finite.

use std::sync::Arc;

use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use trainer_control::{MicroBatch, Order, Outcome, TRAINING_SET};
use trainer_core::Revision;
use trainer_executor::{
    Backend, Executor, Input, RunSpec, TrainOptions, load_for, not_finite, on_device, state,
};
use trainer_graph::{Buffer, ElementType, Place, StateLayout};
use trainer_loader::Pipeline;
use trainer_sandbox::{Restartable, SampleRead};

pub struct Probe<'a, D: Backend> {
    pub run_spec: &'a RunSpec,
    pub order: &'a Order,
    pub rates: &'a [f64],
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
        let RunSpec { optimizer, limits, .. } = self.run_spec;
        let own =
            state::new_copy(StateLayout::new(plans.layout(), &optimizer.method).bytes, limits)
                .map_err(no_room)?;
        let digested = device
            .state_reader()
            .and_then(|it| state::digest(it, plans.layout(), 0, Some(own.handle())));
        digested.map_err(on_device)?;
        let (place, count) = (Place::State(0), plans.layout().variables_len());
        let variables = |copy: &_| {
            state::read_floats(copy, Buffer { place, element: ElementType::Float32, count })
        };
        let first = SharedFile::open(first).and_then(|it| variables(&it)).map_err(no_room)?;
        let present = variables(&own).map_err(no_room)?;
        let outcome = self.find(&first, &present);
        state::restore(&mut self.executor.device, own.handle()).map_err(on_device)?;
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

    /// By the same test as a training step. `None` if a plugin rejects these samples together.
    fn is_finite(&mut self, micro: &MicroBatch, weights: &[f32]) -> Result<Option<bool>, Fault> {
        let mut attempt = || {
            let load = load_for(self.run_spec.key, self.order, micro, self.revision);
            let batch = self
                .pipeline
                .call(|it| it.load(&load).inspect(|_| self.reads.extend(it.take_reads())))?;
            let input = Input::new(self.run_spec.key, self.order, micro, batch);
            let options = TrainOptions { frozen: self.frozen, wanted: &[] };
            self.executor.device.set_variables(weights).map_err(on_device)?;
            self.executor.train_step(vec![input], options, self.grads, &drop)?;
            self.executor.optimizer_step(self.grads, self.rates)
        };
        match attempt() {
            Ok(_) => Ok(Some(true)),
            Err(fault) if fault.kind == FaultKind::NonFinite => Ok(Some(false)),
            Err(fault) if fault.may_be_the_inputs() => Ok(None),
            Err(fault) => Err(fault),
        }
    }
}
