//! The step loop, and the other things that a rank can be told to do.

use std::os::unix::fs::FileExt;
use std::rc::Rc;

use sha2::{Digest, Sha256};
use trainer_base::text::with_suggestion;
use trainer_base::watch::note_progress;
use trainer_base::{Fault, FaultKind, SharedFile};
use trainer_collective::Exchange;
use trainer_control::{MicroBatch, Order, Outcome, Pass, Phase, Task};
use trainer_core::{Batch, Error, Form, Key, LossValue, Mode, Observation, ensure};
use trainer_graph::Device;
use trainer_loader::Loaded;
use trainer_sandbox::Metric;

use super::link::Link;
use super::pass_key;
use crate::programs::{Program, Programs, Purpose};

pub struct Worker<D> {
    pub link: &'static Link,
    pub key: Key,
    pub programs: Programs,
    pub metrics: Vec<Metric>,
    pub device: D,
    pub exchange: Exchange,
    pub export: SharedFile,
}

/// A micro-batch that has been through the model and the loss.
struct Forward {
    program: Rc<Program>,
    sandbox_loss: Option<LossValue>,
    pass: Pass,
}

impl<D: Device<Sums = [f32]>> Worker<D> {
    pub fn carry_out(&mut self, order: &Order, batches: Vec<Loaded>) -> Result<Outcome, Fault> {
        match &order.task {
            Task::Train { rates, .. } => self.step(order, batches, rates),
            Task::Evaluate | Task::Score { .. } | Task::Predict => {
                let work = order.work.micro_batches.iter().zip(batches);
                let passes =
                    work.map(|(micro, loaded)| Ok(self.forward(order, micro, loaded)?.pass));
                Ok(Outcome { passes: passes.collect::<Result<_, Fault>>()?, ..Outcome::default() })
            }
            // The loader applies it, to the orders that follow.
            Task::Revise { .. } => Ok(Outcome::default()),
            Task::Export { hand_over } => self.export(*hand_over),
        }
    }

    /// Nothing that outlives the step changes before `update`, and that changes all or nothing.
    fn step(
        &mut self,
        order: &Order,
        batches: Vec<Loaded>,
        rates: &[f64],
    ) -> Result<Outcome, Fault> {
        let mut passes = Vec::new();
        for (micro, loaded) in order.work.micro_batches.iter().zip(batches) {
            let Forward { program, sandbox_loss, pass } = self.forward(order, micro, loaded)?;
            let gradient = self.exchange.next_leaf();
            self.device.backward(&program.plan, sandbox_loss.as_ref(), gradient).map_err(
                |error| {
                    if sandbox_loss.is_some() {
                        self.programs.blame_loss(error)
                    } else {
                        on_device(error)
                    }
                },
            )?;
            self.exchange
                .push(micro.leaf, |into, from| self.device.add(into, from))
                .map_err(on_device)?;
            passes.push(pass);
        }

        self.link.enter(Phase::Reducing);
        let sums = self.exchange.reduce(&order.work.edges)?;

        self.link.enter(Phase::Updating);
        let mut totals = vec![0.0; self.programs.layout().total_names().len()];
        let result = self.device.update(sums, rates, &mut totals).map_err(on_device)?;
        if !result.applied {
            let message = "the loss or its gradient is not finite; try a lower optimizer.lr, \
                           optimizer.clip_norm, or normalised inputs";
            return Err(Fault::new(FaultKind::NonFinite, message));
        }
        Ok(Outcome { passes, totals, gradient_norm: result.gradient_norm, ..Outcome::default() })
    }

    fn forward(
        &mut self,
        order: &Order,
        micro: &MicroBatch,
        loaded: Loaded,
    ) -> Result<Forward, Fault> {
        self.link.enter(Phase::Loading);
        let mut batch = loaded.take()?;
        self.link.enter(Phase::Computing);

        let (mode, wanted, for_metrics) = match &order.task {
            Task::Train { observe, .. } => (Mode::Train, &observe[..], false),
            Task::Score { tensors } => (Mode::Evaluate, &tensors[..], false),
            Task::Predict => (Mode::Predict, &[][..], true),
            _ => (Mode::Evaluate, &[][..], true),
        };
        let all_outputs = for_metrics && !self.metrics.is_empty();
        let purpose = Purpose { mode, inputs: batch.types(), all_outputs, wanted: wanted.to_vec() };
        let program = self.programs.get(&purpose)?;
        let key = pass_key(self.key, order).named("graph").at(micro.position);
        self.device.forward(&program.plan, &batch, key).map_err(on_device)?;
        for name in &program.fetch {
            batch.set(name, self.device.fetch(&program.plan, name).map_err(on_device)?);
        }

        let (mut pass, mut sandbox_loss) = (Pass::default(), None);
        if program.loss == Some(Form::Sandbox) {
            let (value, totals) = self.programs.compute_loss(batch.clone(), mode)?;
            (sandbox_loss, pass.totals) = (Some(value), totals);
        } else if order.task == Task::Evaluate {
            pass.totals = vec![0.0; self.programs.layout().total_names().len()];
            self.device.totals(&program.plan, &mut pass.totals).map_err(on_device)?;
        }
        if for_metrics {
            let records = self.metrics.iter_mut().map(|metric| metric.records(batch.clone()));
            pass.records = records.collect::<Result<_, _>>()?;
        }
        if !wanted.is_empty() {
            let per_sample = sandbox_loss.iter().flat_map(|value| &value.per_sample);
            per_sample.for_each(|(name, tensor)| batch.set(name, tensor.clone()));
            pass.observation = Some(observe(&batch, wanted, micro).map_err(for_sampler)?);
        }
        Ok(Forward { program, sandbox_loss, pass })
    }

    fn export(&mut self, hand_over: bool) -> Result<Outcome, Fault> {
        const PIECE: usize = 16 << 20;
        self.link.enter(Phase::Computing);
        let state: &[u8] = bytemuck::cast_slice(self.device.state().map_err(on_device)?);
        let mut digest = Sha256::new();
        for (piece, offset) in state.chunks(PIECE).zip((0..).step_by(PIECE)) {
            digest.update(piece);
            if hand_over {
                self.export
                    .file()
                    .write_all_at(piece, offset)
                    .map_err(|error| on_device(error.into()))?;
            }
            note_progress();
        }
        Ok(Outcome { digest: digest.finalize().to_vec(), ..Outcome::default() })
    }
}

fn observe(batch: &Batch, wanted: &[String], micro: &MicroBatch) -> Result<Observation, Error> {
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
    Ok(Observation { indices: micro.indices.clone(), tensors })
}

fn for_sampler(error: Error) -> Fault {
    let cause = with_suggestion(&error.message, &[]);
    Fault::new(
        FaultKind::Contract,
        format_args!("the sampler asked for a tensor it cannot have: {cause}"),
    )
}

fn on_device(error: Error) -> Fault {
    Fault::new(FaultKind::Device, error)
}
