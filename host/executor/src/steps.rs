//! Takes one micro-batch through the model, the loss and the metrics.

use std::rc::Rc;
use std::sync::Arc;

use trainer_base::profile::span;
use trainer_base::text::with_suggestion;
use trainer_base::{Fault, FaultKind};
use trainer_control::{MicroBatch, Order, Pass, Task};
use trainer_core::{
    Batch, DType, Element, Error, Field, Form, Key, LossValue, Mode, Observation, Revision, ensure,
    with_elements,
};
use trainer_loader::Load;
use trainer_sandbox::{Metric, Note, Restartable, retry_by_sample, with_retry};

use crate::backend::Backend;
use crate::confusion;
use crate::library::Library;
use crate::plans::{PlanKey, Plans, StepPlan};
use crate::replay_record::Call;
use crate::run_spec::RunSpec;

pub struct Executor<D: Backend> {
    pub key: Key,
    /// How many there are, for a confusion matrix.
    classes: Option<usize>,
    ignored_class: Option<i64>,
    pub plans: Plans,
    pub metrics: Vec<Restartable<Metric>>,
    pub device: D,
    checks: D::Checks,
}

/// A micro-batch that has been through the model and the loss.
pub struct Forward {
    /// `None` if it was all holes.
    program: Option<Rc<StepPlan>>,
    sandbox_loss: Option<LossValue>,
    pub pass: Pass,
}

/// What a task asks of the model.
struct Demands<'a> {
    mode: Mode,
    /// The tensors that go back to the supervisor.
    wanted: &'a [String],
    for_metrics: bool,
}

impl<'a> Demands<'a> {
    fn of(task: &'a Task) -> Self {
        let (mode, wanted, for_metrics) = match task {
            Task::Train { observe, .. } => (Mode::Train, &observe[..], false),
            Task::Score { tensors } => (Mode::Evaluate, &tensors[..], false),
            Task::Predict { tensors } => (Mode::Predict, &tensors[..], true),
            _ => (Mode::Evaluate, &[][..], true),
        };
        Self { mode, wanted, for_metrics }
    }
}

impl<D: Backend> Executor<D> {
    pub fn open(library: &Library, run_spec: &RunSpec, place: &D::Place) -> Result<Self, Fault> {
        let RunSpec { key, limits, network, .. } = run_spec;
        let plans = Plans::open(library, network, *limits)?;
        let device = D::open(plans.layout().clone(), run_spec, place).map_err(on_device)?;
        let classes = confusion::classes(&network.data).map(<[_]>::len);
        let (checks, metrics) =
            (device.checks(run_spec, place).map_err(on_device)?, library.metrics(run_spec));
        let ignored_class = network.ignored_class();
        Ok(Self { key: *key, classes, ignored_class, plans, metrics, device, checks })
    }

    /// How many micro-batches like this one [`forward_all`](Self::forward_all) may be given.
    pub fn max_fused(
        &mut self,
        order: &Order,
        batch: &Batch,
        on_retry: &impl Fn(Note),
    ) -> Result<usize, Fault> {
        if batch.size == 0 || order.task.gathers() || order.work.micro_batches.len() == 1 {
            return Ok(1);
        }
        let program = self.program(&order.task, batch, on_retry)?;
        let is_on_device = program.loss == Some(Form::Graph);
        Ok(if is_on_device { self.device.max_fused(&program.plan) } else { 1 })
    }

    /// As [`forward`](Self::forward), for one micro-batch or several of one shape.
    pub fn forward_all(
        &mut self,
        order: &Order,
        mut members: Vec<(&MicroBatch, Batch)>,
        on_retry: &impl Fn(Note),
    ) -> Result<Forward, Fault> {
        if members.len() == 1 {
            let (micro, batch) = members.remove(0);
            return self.forward(order, micro, batch, on_retry);
        }
        let program = self.program(&order.task, &members[0].1, on_retry)?;
        let keyed: Vec<_> =
            members.iter().map(|(micro, batch)| (batch, self.graph_key(order, micro))).collect();
        span("forward", || self.device.forward_fused(&program.plan, &keyed)).map_err(on_device)?;
        Ok(Forward { program: Some(program), sandbox_loss: None, pass: Pass::default() })
    }

    pub fn forward(
        &mut self,
        order: &Order,
        micro: &MicroBatch,
        mut batch: Batch,
        on_retry: &impl Fn(Note),
    ) -> Result<Forward, Fault> {
        if batch.size == 0 {
            return Ok(Forward { program: None, sandbox_loss: None, pass: Pass::default() });
        }
        let indices: Vec<_> = micro.indices().collect();
        if let Task::Read { tensors } = &order.task {
            let observation = Some(observe(&batch, tensors, indices).map_err(for_sampler)?);
            let pass = Pass { observation, ..Pass::default() };
            return Ok(Forward { program: None, sandbox_loss: None, pass });
        }
        let (Demands { mode, wanted, for_metrics }, classes) =
            (Demands::of(&order.task), self.classes_for(&order.task));
        let program = self.program(&order.task, &batch, on_retry)?;
        let key = self.graph_key(order, micro);
        span("forward", || self.device.forward(&program.plan, &batch, key)).map_err(on_device)?;
        for name in &program.fetch {
            batch.set(name, self.device.fetch(&program.plan, name).map_err(on_device)?);
        }

        if mode == Mode::Predict {
            check_finite(&batch, &program.fetch, &indices)?;
        }

        let (mut pass, mut sandbox_loss) = (Pass::default(), None);
        if program.loss == Some(Form::Sandbox) {
            let (value, totals) = retry_by_sample(&indices, on_retry, |row| {
                let computed = self.plans.compute_loss(rows(&batch, row), mode);
                computed
                    .map_err(|fault| Call::Loss { batch: rows(&batch, row), mode }.attach_to(fault))
            })?;
            (sandbox_loss, pass.totals) = (Some(value), totals);
        } else if order.task == Task::Evaluate {
            pass.totals = vec![0.0; self.plans.layout().total_names().len()];
            self.device.totals(&program.plan, &mut pass.totals).map_err(on_device)?;
        }
        if let Some(class) = self.ignored_class.filter(|_| for_metrics) {
            unlabel(&mut batch, class);
        }
        pass.confusion = classes.and_then(|it| confusion::count(&batch, it)).unwrap_or_default();
        for (metric, plugin) in self.metrics.iter_mut().enumerate().filter(|_| for_metrics) {
            pass.records.push(retry_by_sample(&indices, on_retry, |row| {
                let records = plugin.call(|plugin| plugin.records(rows(&batch, row)));
                records.map_err(|fault| {
                    Call::Records { metric, batch: rows(&batch, row) }.attach_to(fault)
                })
            })?);
        }
        if !wanted.is_empty() {
            let per_sample = sandbox_loss.iter().flat_map(|value| &value.per_sample);
            per_sample.for_each(|(name, tensor)| batch.set(name, tensor.clone()));
            pass.observation = Some(observe(&batch, wanted, indices).map_err(for_sampler)?);
        }
        Ok(Forward { program: Some(program), sandbox_loss, pass })
    }

    /// Overwrites `sums` with the share of what went forward.
    pub fn backward(&mut self, forward: &Forward, grads: &mut D::GradBuffer) -> Result<(), Fault> {
        let Some(program) = &forward.program else {
            return self.device.clear(grads).map_err(on_device);
        };
        let loss = forward.sandbox_loss.as_ref();
        // Checked here first, so that the loss is not blamed for the device, nor the device for it.
        if let Some(loss) = loss {
            let accepted = program.plan.accept(self.plans.layout(), loss, &mut []);
            accepted.map_err(|error| self.plans.blame_loss(error))?;
        }
        span("backward", || self.device.backward(&program.plan, loss, grads)).map_err(on_device)
    }

    fn program(
        &mut self,
        task: &Task,
        batch: &Batch,
        on_retry: &impl Fn(Note),
    ) -> Result<Rc<StepPlan>, Fault> {
        let Demands { mode, wanted, for_metrics } = Demands::of(task);
        let all_outputs = for_metrics && !self.metrics.is_empty();
        let frozen =
            if let Task::Train { frozen, .. } = task { frozen.clone() } else { Vec::new() };
        let scores = self.classes_for(task).map(|_| confusion::OUTPUT.into());
        let wanted = wanted.iter().cloned().chain(scores).collect();
        let plan_key = PlanKey { mode, inputs: batch.types(), all_outputs, wanted, frozen };
        let blame = |fault| Call::Build(plan_key.clone()).attach_to(fault);
        let program = with_retry(on_retry, || self.plans.get(&plan_key).map_err(blame))?;
        self.device.check(&mut self.checks, &program.plan).map(|()| program)
    }

    fn classes_for(&self, task: &Task) -> Option<usize> {
        self.classes.filter(|_| *task == Task::Evaluate)
    }

    fn graph_key(&self, order: &Order, micro: &MicroBatch) -> Key {
        pass_key(self.key, order).named("graph").at(micro.position)
    }
}

/// What the loader must do for one micro-batch of an order.
pub fn load_for(
    key: Key,
    order: &Order,
    micro: &MicroBatch,
    revision: Option<&Arc<Revision>>,
) -> Load {
    Load {
        places: micro.places.clone(),
        epoch_key: pass_key(key, order).named("transforms"),
        position: micro.position,
        revision: revision.filter(|_| order.task.set() == trainer_control::TRAINING_SET).cloned(),
        only: if let Task::Read { tensors } = &order.task { Some(tensors.clone()) } else { None },
    }
}

/// The key of all that is random in a pass over the data. Every evaluation has the same one, so
/// that two of them differ by the weights alone.
fn pass_key(key: Key, order: &Order) -> Key {
    match order.task {
        Task::Train { .. } => key.named("train").at(order.work.epoch),
        Task::Score { .. } => key.named("score").at(order.work.epoch),
        _ => key.named("evaluate"),
    }
}

/// A prediction made from NaN would look like any other. Minus infinity is a score, of a masked class.
fn check_finite(batch: &Batch, outputs: &[String], indices: &[u64]) -> Result<(), Fault> {
    for name in outputs {
        let tensor = batch.tensor(name).ok().filter(|it| it.shape.first() == Some(&batch.size));
        let Some(rows) = tensor.and_then(|it| it.each_row::<f32>().ok()) else { continue };
        let is_spoilt = |row: &[f32]| row.iter().any(|&it| it.is_nan() || it == f32::INFINITY);
        if let Some((_, &index)) = rows.zip(indices).find(|(row, _)| is_spoilt(row)) {
            let message = format_args!("the model's `{name}` is not finite");
            let mut fault = Fault::new(FaultKind::NonFinite, message);
            (fault.index, fault.sample_is_bad) = (Some(index), true);
            return Err(fault);
        }
    }
    Ok(())
}

/// What the loss ignores has no class for any metric either.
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

/// The whole batch, or one sample of it.
fn rows(batch: &Batch, row: Option<usize>) -> Batch {
    row.map_or_else(|| batch.clone(), |row| batch.rows(row..row + 1))
}

pub fn observe(batch: &Batch, wanted: &[String], indices: Vec<u64>) -> Result<Observation, Error> {
    let mut tensors = Vec::new();
    for name in wanted {
        let tensor = batch.tensor(name)?;
        let shape = &tensor.shape;
        ensure!(
            shape.first() == Some(&batch.size),
            "`{name}` is {shape:?}, without a row a sample"
        );
        tensors.push((name.clone(), tensor.clone()));
    }
    Ok(Observation { indices, tensors })
}

fn for_sampler(error: Error) -> Fault {
    let cause = with_suggestion(&error.message, &[]);
    Fault::new(
        FaultKind::Contract,
        format_args!("the sampler asked for a tensor it cannot have: {cause}"),
    )
}

pub fn on_device(error: Error) -> Fault {
    Fault::new(FaultKind::Device, error)
}

pub fn cannot_start(cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Startup, format_args!("the rank cannot start: {cause}"))
}
