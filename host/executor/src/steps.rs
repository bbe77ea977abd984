//! `train_step`, `eval_step` and `predict_step`: a micro-batch through the model, the loss and the metrics.

use std::rc::Rc;

use trainer_base::profile::span;
use trainer_base::watch::PROGRESS;
use trainer_base::{Fault, FaultKind};
use trainer_control::{Outcome, Pass, Task};
use trainer_core::{Batch, Form, Key, LossValue, Mode, find};
use trainer_cpu::Cpu;
use trainer_graph::{Buffer, OptimizerSpec, StepResult};
use trainer_sandbox::{Note, retry_by_sample, with_retry};

use crate::backend::{Backend, on_device};
use crate::library::Library;
use crate::metrics::BatchMetrics;
use crate::micro_batch::{Input, Output, rows};
use crate::plans::{PlanKey, Plans, StepPlan};
use crate::replay_record::Call;
use crate::run_spec::RunSpec;
use crate::whole_batch::{self, Part};

/// Called for each plugin call that is retried.
pub type OnRetry<'a> = &'a dyn Fn(Note);

pub struct Executor<D: Backend> {
    pub plans: Plans,
    pub device: D,
    checks: D::Checks,
    metrics: BatchMetrics,
    /// The plan and the key of a forward pass for the whole batch, if no other has followed it.
    paused: Option<(u64, Key)>,
}

#[derive(Clone, Copy, Default)]
pub struct TrainOptions<'a> {
    /// The parameter groups that get no gradient.
    pub frozen: &'a [usize],
    /// Outputs of the model or the loss to read back.
    pub wanted: &'a [String],
}

/// What is left of a training step after its forward pass.
pub struct Backward {
    step: Rc<StepPlan>,
    loss: Option<LossValue>,
}

impl Executor<Cpu> {
    /// On one thread, with no metrics and plain SGD. Its variables are all zero.
    pub fn on_cpu(plans: Plans) -> Result<Self, Fault> {
        let device = Cpu::new(plans.layout().clone(), OptimizerSpec::PLAIN, 1, &PROGRESS);
        Ok(Self {
            plans,
            device: device.map_err(on_device)?,
            checks: (),
            metrics: <_>::default(),
            paused: None,
        })
    }
}

impl<D: Backend> Executor<D> {
    pub fn open(library: &Library, spec: &RunSpec, place: &D::Place) -> Result<Self, Fault> {
        let plans = Plans::open(library, &spec.network, spec.limits)?;
        // A sharded rank learns which moments are its own when it joins its peers.
        let held = if spec.is_sharded() {
            plans.layout().shard(0..0).into()
        } else {
            plans.layout().clone()
        };
        let device = D::open(held, spec, place).map_err(on_device)?;
        let checks = device.checks(spec, place).map_err(on_device)?;
        Ok(Self { plans, device, checks, metrics: BatchMetrics::new(library, spec), paused: None })
    }

    /// Forward and backward, for one micro-batch or up to [`max_fused`](Self::max_fused) of one
    /// shape. Their gradient overwrites `grads`, and no weight changes.
    pub fn train_step(
        &mut self,
        inputs: Vec<Input>,
        options: TrainOptions,
        grads: &mut D::GradBuffer,
        on_retry: OnRetry,
    ) -> Result<Output, Fault> {
        let (output, backward) = self.train_forward(inputs, options, on_retry)?;
        self.backward(backward.as_ref(), grads).map(|()| output)
    }

    /// The first half of a [`train_step`](Self::train_step). With no samples there is no second.
    pub fn train_forward(
        &mut self,
        mut inputs: Vec<Input>,
        options: TrainOptions,
        on_retry: OnRetry,
    ) -> Result<(Output, Option<Backward>), Fault> {
        if inputs[0].batch.size == 0 {
            return Ok(Default::default());
        }
        let step = self
            .plan(PlanKey::training(&inputs[0].batch, options.frozen, options.wanted), on_retry)?;
        let (output, loss) = if inputs.len() == 1 {
            self.forward(&step, inputs.remove(0), on_retry)?
        } else {
            let batches: Vec<_> = inputs.iter().map(|input| (&input.batch, input.key)).collect();
            span("forward", || self.device.forward_fused(&step.plan, &batches))
                .map_err(on_device)?;
            Default::default()
        };
        // Checked here first, so that the loss is not blamed for the device, nor the device for it.
        if let Some(loss) = &loss {
            let accepted = step.plan.accept(self.plans.layout(), loss, &mut []);
            accepted.map_err(|error| self.plans.blame_loss(error))?;
        }
        Ok((output, Some(Backward { step, loss })))
    }

    pub fn backward(
        &mut self,
        backward: Option<&Backward>,
        grads: &mut D::GradBuffer,
    ) -> Result<(), Fault> {
        let done = match backward {
            Some(Backward { step, loss }) => {
                span("backward", || self.device.backward(&step.plan, loss.as_ref(), grads))
            }
            None => self.device.clear(grads),
        };
        done.map_err(on_device)
    }

    /// In a sharded run: goes backward until that bucket of the gradient is made, and says where it lies.
    pub fn backward_bucket(
        &mut self,
        Backward { step, loss }: &Backward,
        nth: usize,
    ) -> Result<Buffer, Fault> {
        span("backward", || self.device.backward_bucket(&step.plan, loss.as_ref(), nth))
            .map_err(on_device)?;
        Ok(step.plan.buckets()[nth].buffer)
    }

    /// Applies the whole batch's gradient. If that is not finite, nothing changes.
    pub fn optimizer_step(
        &mut self,
        grads: &D::GradBuffer,
        rates: &[f64],
    ) -> Result<Outcome, Fault> {
        let mut totals = vec![0.0; self.plans.layout().total_names().len()];
        let result = self.device.update(grads, rates, &mut totals).map_err(on_device)?;
        outcome(result, totals)
    }

    /// The loss's totals, each metric's records and the confusion counts.
    pub fn eval_step(&mut self, input: Input, on_retry: OnRetry) -> Result<Output, Fault> {
        let key = self.plan_key(&Task::Evaluate, &input.batch);
        let mut output = self.evaluate(key, input, on_retry)?;
        self.metrics.add_records(&mut output, on_retry)?;
        self.metrics.add_confusion(&mut output);
        Ok(output)
    }

    /// As [`eval_step`](Self::eval_step), with the `wanted` tensors in place of the metrics.
    pub fn score_step(
        &mut self,
        input: Input,
        wanted: &[String],
        on_retry: OnRetry,
    ) -> Result<Output, Fault> {
        self.evaluate(PlanKey::evaluation(&input.batch, wanted), input, on_retry)
    }

    /// Every output of the model, and each metric's records. It needs no labels.
    pub fn predict_step(&mut self, input: Input, on_retry: OnRetry) -> Result<Output, Fault> {
        let step = self.plan(PlanKey::whole(Mode::Predict, &input.batch), on_retry)?;
        let (mut output, _) = self.forward(&step, input, on_retry)?;
        output.check_finite(&step.fetch)?;
        self.metrics.add_records(&mut output, on_retry)?;
        Ok(output)
    }

    /// The step that a task other than training asks for.
    pub fn run(&mut self, task: &Task, input: Input, on_retry: OnRetry) -> Result<Pass, Fault> {
        match task {
            _ if input.batch.size == 0 => Ok(Pass::default()),
            Task::Read { tensors } => Output::from(input).into_pass(tensors),
            Task::Score { tensors } => {
                self.score_step(input, tensors, on_retry)?.into_pass(tensors)
            }
            Task::Predict { tensors } => self.predict_step(input, on_retry)?.into_pass(tensors),
            _ => Ok(self.eval_step(input, on_retry)?.pass),
        }
    }

    /// A first forward pass, for a loss that needs the whole batch.
    pub fn part_of_batch(
        &mut self,
        task: &Task,
        leaf: usize,
        input: &Input,
        on_retry: OnRetry,
    ) -> Result<Part, Fault> {
        let step = self.plan(self.plan_key(task, &input.batch), on_retry)?;
        span("forward", || self.device.forward(&step.plan, &input.batch, input.key))
            .map_err(on_device)?;
        self.paused = Some((step.plan.id(), input.key));
        let mut batch = input.batch.clone();
        self.fetch(&step, &mut batch)?;
        let batch = with_retry(on_retry, || self.plans.for_loss(batch.clone()))?;
        Ok(Part { leaf, indices: input.indices.clone(), key: input.key, batch })
    }

    /// Runs the loss on all of a batch's parts, and gives each of the `own` inputs its share.
    pub fn share_loss<'a>(
        &mut self,
        task: &Task,
        parts: &[Part],
        own: impl Iterator<Item = &'a mut (usize, Input)>,
        on_retry: OnRetry,
    ) -> Result<(), Fault> {
        let mut own = own.filter(|(_, input)| input.batch.size > 0).peekable();
        if own.peek().is_none() {
            return Ok(());
        }
        let batch = whole_batch::join(parts).map_err(|error| self.plans.blame_loss(error))?;
        let indices = Vec::from_iter(parts.iter().flat_map(|part| &part.indices).copied());
        let mode = if let Task::Train { .. } = task { Mode::Train } else { Mode::Evaluate };
        let value = self.compute_loss((&batch, &indices), (parts[0].key, mode), on_retry)?;
        for (leaf, input) in own {
            let start = parts.iter().filter(|it| it.leaf < *leaf).map(|it| it.batch.size).sum();
            input.loss =
                Some(whole_batch::share(&value, batch.size, start..start + input.batch.size));
        }
        Ok(())
    }

    fn plan_key(&self, task: &Task, batch: &Batch) -> PlanKey {
        match task {
            Task::Train { frozen, observe, .. } => PlanKey::training(batch, frozen, observe),
            Task::Score { tensors } => PlanKey::evaluation(batch, tensors),
            _ => PlanKey {
                all_outputs: self.metrics.need_all_outputs(),
                ..PlanKey::evaluation(batch, &self.metrics.wanted())
            },
        }
    }

    /// How many micro-batches like this one a [`train_step`](Self::train_step) may take at once.
    pub fn max_fused(
        &mut self,
        batch: &Batch,
        options: TrainOptions,
        on_retry: OnRetry,
    ) -> Result<usize, Fault> {
        if batch.size == 0 || !options.wanted.is_empty() {
            return Ok(1);
        }
        let step = self.plan(PlanKey::training(batch, options.frozen, &[]), on_retry)?;
        Ok(if step.loss == Some(Form::Graph) { self.device.max_fused(&step.plan) } else { 1 })
    }

    fn plan(&mut self, key: PlanKey, on_retry: OnRetry) -> Result<Rc<StepPlan>, Fault> {
        let blame = |fault| Call::Build(key.clone()).attach_to(fault);
        let step = with_retry(on_retry, || self.plans.get(&key).map_err(blame))?;
        self.device.check(&mut self.checks, &step.plan).map(|()| step)
    }

    fn evaluate(&mut self, key: PlanKey, input: Input, on_retry: OnRetry) -> Result<Output, Fault> {
        let step = self.plan(key, on_retry)?;
        let (mut output, loss) = self.forward(&step, input, on_retry)?;
        if loss.is_none() {
            output.pass.totals = vec![0.0; self.plans.layout().total_names().len()];
            self.device.totals(&step.plan, &mut output.pass.totals).map_err(on_device)?;
        }
        Ok(output)
    }

    /// Also gives the value of a loss in sandbox form.
    fn forward(
        &mut self,
        step: &StepPlan,
        mut input: Input,
        on_retry: OnRetry,
    ) -> Result<(Output, Option<LossValue>), Fault> {
        let (key, share) = (input.key, input.loss.take());
        if self.paused.take().filter(|_| share.is_some()) != Some((step.plan.id(), key)) {
            span("forward", || self.device.forward_input(&step.plan, &mut input))
                .map_err(on_device)?;
        }
        let mut output = Output::from(input);
        self.fetch(step, &mut output.batch)?;
        if step.loss != Some(Form::Sandbox) {
            return Ok((output, None));
        }
        let samples = (&output.batch, &output.indices[..]);
        let value =
            share.map_or_else(|| self.compute_loss(samples, (key, step.mode), on_retry), Ok)?;
        let totals =
            self.plans.layout().total_names().iter().flat_map(|name| find(&value.totals, name));
        (output.pass.totals, output.per_sample) =
            (totals.copied().collect(), value.per_sample.clone());
        Ok((output, Some(value)))
    }

    fn fetch(&mut self, step: &StepPlan, into: &mut Batch) -> Result<(), Fault> {
        for name in &step.fetch {
            into.set(name, self.device.fetch(&step.plan, name).map_err(on_device)?);
        }
        Ok(())
    }

    fn compute_loss(
        &mut self,
        (batch, indices): (&Batch, &[u64]),
        (key, mode): (Key, Mode),
        on_retry: OnRetry,
    ) -> Result<LossValue, Fault> {
        retry_by_sample(indices, on_retry, |row| {
            let computed = self.plans.compute_loss(rows(batch, row), key, mode);
            computed.map_err(|fault| Call::Loss { batch: rows(batch, row), mode }.attach_to(fault))
        })
    }
}

pub(crate) fn outcome(result: StepResult, totals: Vec<f32>) -> Result<Outcome, Fault> {
    let outcome = Outcome { totals, gradient_norm: result.gradient_norm, ..Outcome::default() };
    result.applied.then_some(outcome).ok_or_else(not_finite)
}

pub fn not_finite() -> Fault {
    Fault::new(FaultKind::NonFinite, "the loss or its gradient is not finite")
}

pub fn cannot_start(cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Startup, format_args!("the rank cannot start: {cause}"))
}
