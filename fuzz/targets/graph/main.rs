//! A plugin's graph: checked, laid out, planned and, if it is small, run on the CPU.

#![no_main]

mod case;
mod mutate;
mod seeds;
mod settings;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use libfuzzer_sys::{Corpus, fuzz_mutator, fuzz_target};
use trainer_core::graph::{CheckedGraph, Node, Operation};
use trainer_core::op::{Op, Reduce};
use trainer_core::{Batch, DType, Form, Key, LossValue, Result, Tensor};
use trainer_cpu::Cpu;
use trainer_graph::{Device, Layout, LossSource, Plan, PlanRequest};

use crate::case::{Case, MOST_ELEMENTS};
use crate::settings::Settings;

const KEY: Key = Key(7);
const MOST_BYTES: usize = 2 << 20;
const MOST_ITEMS: usize = 64;
/// Of an element of the queries and one of the keys.
const MOST_PAIRS: usize = 1 << 22;

static PROGRESS: AtomicU64 = AtomicU64::new(0);

fn decode(bytes: &[u8]) -> Option<Case> {
    let case: Case = serde_json::from_slice(bytes).ok()?;
    (1..=MOST_ITEMS).contains(&case.items.len()).then_some(case)
}

/// Each seed with and without bfloat16 and a backward pass.
fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let cases = seeds::CASES.iter();
    let cases = cases.flat_map(|it| (0..4).map(|settings| Case { settings, ..it.clone() }));
    cases.map(|case| serde_json::to_vec(&case).unwrap())
}

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| -> Corpus {
    let Some(case) = decode(bytes) else { return Corpus::Reject };
    _ = plan_and_run(&case);
    Corpus::Keep
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    let mut case = decode(&bytes[..length]).unwrap_or_else(|| seeds::CASES[0].clone());
    mutate::mutate(&mut case, &mut Key(seed.into()).stream());
    let json = serde_json::to_vec(&case).unwrap();
    trainer_fuzz::mutate::replace(&mut bytes[..most], &json).unwrap_or(length.min(most))
});

fn plan_and_run(case: &Case) -> Result<()> {
    let (model, settings) = (case.model().0, Settings::new(case.settings));
    let layout = Arc::new(Layout::with(&model, &settings.objective, &settings.layout)?);
    let (loss, form) = (summing_loss(&model, &layout)?, settings.objective.form);
    let outputs = model.output_types().into_iter().map(|(name, _)| name);
    let fetch = Vec::from_iter(outputs.filter(|_| settings.fetches || form == Form::Sandbox));
    let plan = Plan::new(&PlanRequest {
        layout: &layout,
        transforms: &[],
        model: &model,
        loss: if form == Form::Graph { LossSource::Graph(&loss) } else { LossSource::Sandbox },
        backward: settings.backward,
        frozen: &[],
        fetch: &fetch,
        max_bytes: 1 << 40,
        options: &settings.options,
    })?;
    if !is_small(&model) || plan.arena_bytes() > MOST_BYTES || !plan.buckets().is_empty() {
        return Ok(());
    }
    layout.check_size(MOST_BYTES)?;
    run(&plan, &layout, &settings, &case.batch(), &fetch)
}

/// Attention stores no scores, so its tensors may be small and its work not.
fn is_small(model: &CheckedGraph) -> bool {
    let types = model.types();
    let is_quick = |node: &Node| match node {
        Node::Operation(Operation { op: Op::Attention { .. }, inputs }) => {
            types[inputs[0]].count() * types[inputs[1]].count() <= MOST_PAIRS
        }
        _ => true,
    };
    types.iter().all(|it| it.count() <= MOST_ELEMENTS) && model.graph().nodes.iter().all(is_quick)
}

/// Every total is the sum of all the outputs' sums.
fn summing_loss(model: &CheckedGraph, layout: &Layout) -> Result<CheckedGraph> {
    let mut loss = CheckedGraph::new(model.output_types());
    let mut total = loss.push(Node::Constant(Tensor::scalar(1f32)))?;
    for (name, output) in model.output_types() {
        let input = loss.push(Node::Input(name))?;
        let mut apply = |op, inputs| loss.push(Node::Operation(Operation { op, inputs }));
        let floats = apply(Op::Cast { to: DType::Float32 }, vec![input])?;
        let axes = (0..output.shape.len()).collect();
        let sum =
            apply(Op::Reduce { function: Reduce::Sum, axes, keep_axes: false }, vec![floats])?;
        total = apply(Op::Binary { function: trainer_core::op::Binary::Add }, vec![total, sum])?;
    }
    layout.total_names().iter().try_for_each(|name| loss.set_output(name, total))?;
    Ok(loss)
}

fn run(
    plan: &Plan,
    layout: &Arc<Layout>,
    settings: &Settings,
    batch: &Batch,
    fetch: &[String],
) -> Result<()> {
    let mut cpu = Cpu::new(layout.clone(), settings.optimizer.clone(), 1, &PROGRESS)?;
    cpu.set_frozen(Arc::new(vec![0; layout.frozen_bytes()]))?;
    if layout.frozen_bytes() == 0 && layout.masters().is_none() {
        cpu.set_variables(&layout.initial_variables(KEY))?;
    }
    let totals = layout.total_names().iter().map(|name| (name.clone(), 1.0)).collect();
    let mut value = LossValue { totals, ..LossValue::default() };
    let is_sandboxed = settings.objective.form == Form::Sandbox;
    if settings.fuses_batches && settings.backward && !is_sandboxed && cpu.max_fused(plan) > 1 {
        let batches = vec![(batch, KEY); cpu.max_fused(plan)];
        cpu.forward_fused(plan, &batches)?;
    } else {
        cpu.forward(plan, batch, KEY)?;
        for name in fetch {
            let output = cpu.fetch(plan, name)?;
            if output.dtype() == DType::Float32 {
                value = value.gradient("sum", name, output);
            }
        }
    }
    if settings.backward {
        let mut grads = vec![0.0; layout.grad_len()];
        cpu.backward(plan, is_sandboxed.then_some(&value), &mut grads)?;
        cpu.update(&grads, &[0.1], &mut vec![0.0; layout.total_names().len()])?;
    }
    Ok(())
}
