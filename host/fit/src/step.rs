//! One step of a capture on the CPU, with all that the package compares with PyTorch.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use trainer_base::watch::PROGRESS;
use trainer_base::{ConfigError, Fault, FaultKind, Limits};
use trainer_control::{EvalTotals, LossFormula, Pass, Task};
use trainer_core::{Batch, Description, Key, Mode, Named, Tensor};
use trainer_cpu::Cpu;
use trainer_executor::state::HostState;
use trainer_executor::{
    Executor, Input, Library, NetworkSpec, Plans, TrainOptions, cannot_start, on_device,
};
use trainer_graph::{Device, OptimizerSpec, PlanOptions, StateLayout, read_variables};
use trainer_sandbox::{Grants, PluginSpec};
use trainer_setup::catalog::Catalog;

use crate::pipes::{next_request, reply};

const PLUGIN: &str = "torch";

/// It comes with a micro-batch. The step is taken at the last.
#[derive(Deserialize)]
struct Request {
    is_training: bool,
    is_last: bool,
    /// The outputs to send back.
    wanted: Vec<String>,
}

struct Network {
    executor: Executor<Cpu>,
    state: HostState,
}

/// The first request must be for training.
pub fn serve(folder: &Path) -> Result<(), ConfigError> {
    let refuse = |fault: Fault| ConfigError::new("the captured graph", &fault.message);
    let (mut network, mut inputs) = (None, Vec::new());
    while let Some((Request { is_training, is_last, wanted }, batch)) = next_request()? {
        let network = match &mut network {
            Some(network) => network,
            None => network.insert(Network::open(folder, &batch).map_err(refuse)?),
        };
        let key = Key(inputs.len() as u64);
        inputs.push((inputs.len(), Input { key, ..Input::standalone(batch) }));
        if is_last {
            let mode = if is_training { Mode::Train } else { Mode::Evaluate };
            let (loss, tensors) =
                network.step(std::mem::take(&mut inputs), mode, wanted).map_err(refuse)?;
            reply(&json!({ "loss": loss }), &Batch { tensors, ..Batch::default() })?;
        }
    }
    Ok(())
}

impl Network {
    fn open(folder: &Path, first: &Batch) -> Result<Self, Fault> {
        let (limits, unable) =
            (Limits::default(), |why: String| Fault::new(FaultKind::Startup, why));
        let sandbox =
            trainer_setup::sandbox(limits, &Arc::default()).map_err(|it| unable(it.to_string()))?;
        let catalog = Catalog::new(&[], limits.io).map_err(|it| unable(it.to_string()))?;
        let mut library = Library::new(sandbox);
        library.add(PLUGIN, &catalog.read(PLUGIN).map_err(unable)?).map_err(unable)?;
        let folder = folder.canonicalize().map_err(|it| unable(it.to_string()))?;
        let plugin = PluginSpec {
            name: PLUGIN.into(),
            config: json!({ "path": folder.to_string_lossy() }).to_string(),
            grants: Grants { roots: vec![folder], ..Grants::default() },
            fields: Default::default(),
            python: None,
        };
        let spec = NetworkSpec {
            transforms: Vec::new(),
            model: plugin.clone(),
            lora: None,
            loss: plugin,
            data: Description::default(),
            first_inputs: first.types(),
            layout: Default::default(),
            ignored_class: None,
            options: PlanOptions::default(),
        };
        let plans = Plans::open(&library, &spec, limits)?;
        let layout = plans.layout().clone();
        let state =
            HostState::new(&StateLayout::new(&layout, &OptimizerSpec::PLAIN.method), &limits);
        let state = state.map_err(cannot_start)?;
        state.initialize(
            (&layout, Key(0), Some(&library.bind(&spec.model))),
            &HashSet::new(),
            |_| true,
        )?;
        let mut executor = Executor::on_cpu(plans)?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        executor.device =
            Cpu::new(layout, OptimizerSpec::PLAIN, threads, &PROGRESS).map_err(on_device)?;
        Ok(Self { executor, state })
    }

    /// Gives the loss, and `output/PLACE/NAME`, `gradient/NAME` and `state/NAME`.
    fn step(
        &mut self,
        mut inputs: Vec<(usize, Input)>,
        mode: Mode,
        wanted: Vec<String>,
    ) -> Result<(f64, Named<Tensor>), Fault> {
        let Self { executor, state } = self;
        state.load_into(&mut executor.device).map_err(on_device)?;
        let layout = executor.plans.layout().clone();
        let task = match mode {
            Mode::Train => Task::Train {
                step: 0,
                rates: Vec::new(),
                frozen: Vec::new(),
                observe: wanted.clone(),
            },
            _ => Task::Score { tensors: wanted.clone() },
        };
        if layout.objective().is_whole_batch() {
            let parts = inputs
                .iter()
                .map(|(leaf, input)| executor.part_of_batch(&task, *leaf, input, &drop));
            let parts = parts.collect::<Result<Vec<_>, _>>()?;
            executor.share_loss(&task, &parts, inputs.iter_mut(), &drop)?;
        }
        let (mut totals, mut tensors, mut sum) =
            (EvalTotals::default(), Vec::new(), None::<Vec<f32>>);
        for (leaf, input) in inputs {
            let output = if mode == Mode::Train {
                let (mut grads, options) =
                    (vec![0.0; layout.grad_len()], TrainOptions { frozen: &[], wanted: &wanted });
                let output = executor.train_step(vec![input], options, &mut grads, &drop)?;
                totals.add(&Pass { totals: grads[layout.totals()].into(), ..Pass::default() });
                sum.iter()
                    .try_for_each(|earlier| executor.device.add(&mut grads, earlier))
                    .map_err(on_device)?;
                sum = Some(grads);
                output
            } else {
                executor
                    .score_step(input, &wanted, &drop)
                    .inspect(|output| totals.add(&output.pass))?
            };
            let outputs =
                output.batch.tensors.into_iter().filter(|(name, _)| wanted.contains(name));
            tensors.extend(outputs.map(|(name, tensor)| (format!("output/{leaf}/{name}"), tensor)));
        }
        tensors.extend(
            sum.map(|grads| self.results(&grads))
                .transpose()
                .map_err(on_device)?
                .into_iter()
                .flatten(),
        );
        let formula = LossFormula {
            objective: layout.objective().clone(),
            names: layout.total_names().into(),
        };
        Ok((totals.metrics(&formula)[0].value, tensors))
    }

    /// The gradients, and what the update rules make of their variables.
    fn results(&mut self, grads: &[f32]) -> trainer_core::Result<Named<Tensor>> {
        let Executor { plans, device, .. } = &mut self.executor;
        let (layout, mut tensors) = (plans.layout(), Vec::new());
        let mut totals = grads[layout.totals()].to_vec();
        for parameter in layout.parameters().iter().filter(|it| grads[it.flag] > 0.0) {
            let slot = &layout.slots()[parameter.slot];
            let mut gradient = vec![0.0; slot.buffer.count];
            for sum in layout.gradients().iter().filter(|sum| sum.divisor(&totals) != 0.0) {
                let (parts, divisor) =
                    (&grads[sum.offset + parameter.gradient..], sum.divisor(&totals));
                gradient.iter_mut().zip(parts).for_each(|(all, part)| *all += part / divisor);
            }
            let gradient = Tensor::new(slot.variable.shape.clone(), gradient)?;
            tensors.push((format!("gradient/{}", slot.variable.name), gradient));
        }
        device.update(grads, &[0.0], &mut totals)?;
        let variables = read_variables(device, layout)?;
        for slot in layout.updates().iter().map(|update| &layout.slots()[update.slot]) {
            let values =
                Tensor::new(slot.variable.shape.clone(), variables[slot.range()].to_vec())?;
            tensors.push((format!("state/{}", slot.variable.name), values));
        }
        Ok(tensors)
    }
}
