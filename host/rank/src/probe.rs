//! Finds the samples that keep a step from being finite.

use std::sync::Arc;

use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use trainer_control::{MicroBatch, Order, Outcome, TRAINING_SET, Task};
use trainer_core::Revision;
use trainer_executor::{Backend, Executor, load_for, on_device, state};
use trainer_loader::{Pipeline, Source};
use trainer_sandbox::{Restartable, SampleRead};

pub struct Probe<'a, D: Backend> {
    /// The step itself.
    order: Order,
    executor: &'a mut Executor<D>,
    grads: &'a mut D::GradBuffer,
    pipeline: Restartable<Pipeline>,
    revision: Option<&'a Arc<Revision>>,
    reads: &'a mut Vec<SampleRead>,
}

impl<'a, D: Backend> Probe<'a, D> {
    /// What it reads is added to `reads`.
    pub fn new(
        order: &Order,
        executor: &'a mut Executor<D>,
        grads: &'a mut D::GradBuffer,
        (source, revision, reads): (&Source, Option<&'a Arc<Revision>>, &'a mut Vec<SampleRead>),
    ) -> Self {
        let Task::Probe { step, rates, frozen } = order.task.clone() else {
            unreachable!("it is a probe")
        };
        let order = Order {
            task: Task::Train { step, rates, frozen, observe: Vec::new() },
            ..order.clone()
        };
        Self {
            order,
            executor,
            grads,
            pipeline: Pipeline::restartable(source.clone()),
            revision,
            reads,
        }
    }

    /// The device has its own state again afterwards, whatever happens.
    pub fn run(mut self, first_weights: Option<Handle>) -> Result<Outcome, Fault> {
        let no_room =
            |error| Fault::new(FaultKind::Device, format_args!("cannot copy the state: {error}"));
        let first = first_weights.expect("a probe names a copy");
        let first = SharedFile::open(first).and_then(|it| it.freeze()).map_err(no_room)?;
        let (own, Executor { device, plans, .. }) =
            (SharedFile::new("state").map_err(no_room)?, &mut *self.executor);
        state::digest_state(device, plans.layout(), 0, Some(own.handle())).map_err(on_device)?;
        let (count, present) = (plans.layout().variables_len(), own.freeze().map_err(no_room)?);
        let [first, present] =
            [&first, &present].map(|image| &bytemuck::cast_slice(image)[..count]);
        let outcome = self.find(first, present);
        state::restore(&mut self.executor.device, own.handle()).map_err(on_device)?;
        outcome
    }

    /// The first weights go first, so that a run which has diverged costs two passes a micro-batch.
    fn find(&mut self, first: &[f32], present: &[f32]) -> Result<Outcome, Fault> {
        let mut outcome = Outcome::default();
        for micro in self.order.work.micro_batches.clone() {
            let tried = if self.is_finite(&micro, first)? == Some(false) { usize::MAX } else { 1 };
            for index in micro.indices().take(tried) {
                // Repeated, since batch norm takes no lone sample, and a plan has its shape.
                let places = micro.places.iter().map(|place| place.and(Some(index))).collect();
                let alone = MicroBatch { places, ..micro.clone() };
                let is_finite = self.is_finite(&alone, first)?;
                outcome.has_finite_sample |= is_finite == Some(true);
                if tried > 1
                    && is_finite == Some(false)
                    && self.is_finite(&alone, present)? == Some(false)
                {
                    let mut fault =
                        Fault::new(FaultKind::NonFinite, "the loss or its gradient is not finite");
                    (fault.set, fault.index, fault.sample_is_bad) =
                        (Some(TRAINING_SET), Some(index), true);
                    outcome.not_finite.push(fault);
                }
            }
        }
        Ok(outcome)
    }

    /// As the step itself judges it. `None` if a plugin does not take these samples together.
    fn is_finite(&mut self, micro: &MicroBatch, weights: &[f32]) -> Result<Option<bool>, Fault> {
        let Self { order, executor, grads, pipeline, revision, reads } = self;
        let Task::Train { rates, .. } = &order.task else { unreachable!("it was made a step") };
        let mut attempt = || {
            let load = load_for(executor.key, order, micro, *revision);
            let batch =
                pipeline.call(|it| it.load(&load).inspect(|_| reads.extend(it.take_reads())))?;
            executor.device.set_variables(weights).map_err(on_device)?;
            let forward = executor.forward(order, micro, batch, &drop)?;
            executor.backward(&forward, grads)?;
            let mut totals = vec![0.0; executor.plans.layout().total_names().len()];
            executor.device.update(grads, rates, &mut totals).map_err(on_device)
        };
        match attempt() {
            Err(fault) if fault.may_be_the_inputs() => Ok(None),
            updated => updated.map(|it| Some(it.applied)),
        }
    }
}
