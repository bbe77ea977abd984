//! A user's own `Dataset`, `collate_fn` and loss, in CPython processes that are supervised as plugins are.
//!
//! `python/trainer/_worker.py` is the other end.

pub mod message;
mod server;
mod worker;

use serde_json::{Value as Json, json};
use trainer_base::{Fault, Limits};
use trainer_core::{Batch, Gradient, Key, LossValue, Tensor, TensorType};
use trainer_sandbox::{Binding, Kind};

use self::worker::Worker;
use crate::load::Load;

/// It starts a worker at its first call, and again after a fault.
pub struct Python {
    command: Vec<String>,
    /// The plugin's table.
    config: Json,
    kind: Kind,
    limits: Limits,
    worker: Option<Worker>,
}

impl Python {
    pub fn new(command: Vec<String>, config: Json, kind: Kind, limits: Limits) -> Self {
        Self { command, config, kind, limits, worker: None }
    }

    /// If it is the standard `python` plugin.
    pub fn of(binding: &Binding, kind: Kind) -> Option<Self> {
        let config = || serde_json::from_str(&binding.config).unwrap_or_default();
        Some(Self::new(binding.python.clone()?, config(), kind, *binding.limits()))
    }

    /// A micro-batch, collated. A fault has the index of the sample that the worker was on.
    pub fn load(&mut self, load: &Load) -> Result<Batch, Fault> {
        let filled = (0..load.places.len()).filter(|&place| load.places[place].is_some());
        let keys = Vec::from_iter(filled.map(|place| load.key(0, place).0));
        let request = json!({ "indices": load.indices(), "keys": keys, "key": load.key(1, 0).0 });
        self.call(request, &Batch::default()).map_err(|(fault, place)| load.at(fault, place))
    }

    /// The loss of a whole batch. The worker gives it as `loss`, and each gradient under its output's name.
    pub fn compute(
        &mut self,
        batch: &Batch,
        key: Key,
        wants_gradients: bool,
    ) -> Result<LossValue, Fault> {
        let request = json!({ "key": key.0, "is_training": wants_gradients });
        let reply = self.call(request, batch).map_err(|(fault, _)| fault)?;
        let mut value = LossValue::default();
        for (name, tensor) in reply.tensors {
            match as_number(&tensor).filter(|_| name == "loss") {
                Some(total) => value.totals.push((name, total)),
                None => {
                    value.gradients.push(Gradient { term: "loss".into(), output: name, tensor })
                }
            }
        }
        Ok(value)
    }

    fn call(&mut self, request: Json, batch: &Batch) -> Result<Batch, (Fault, Option<usize>)> {
        let start = || Worker::start(&self.command, self.kind, self.limits);
        let mut worker =
            self.worker.take().map_or_else(start, Ok).map_err(|it| (it.in_opening(), None))?;
        let head = json!({ "kind": self.kind, "config": self.config, "request": request });
        let reply = worker.call(&head, batch).map_err(|fault| (fault, worker.place()))?;
        self.worker = Some(worker);
        Ok(reply)
    }
}

fn as_number(tensor: &Tensor) -> Option<f32> {
    tensor.values().ok().filter(|_| tensor.tensor_type() == TensorType::float([])).map(|it| it[0])
}
