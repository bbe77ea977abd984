//! Tests of the memory plan.

use std::ops::Range;

use trainer_core::graph::{Init, Node, Operation, Variable, VariableKind};
use trainer_core::op::{Binary, Op, Pool, Reduce, Unary};
use trainer_core::{Form, Objective};

use super::*;
use crate::{Kernel, Place};

struct Model(CheckedGraph);

impl Model {
    /// A model, and its input of this shape.
    fn new(shape: &[usize]) -> (Self, usize) {
        let mut graph = CheckedGraph::new(vec![("x".into(), TensorType::float(shape))]);
        let x = graph.push(Node::Input("x".into())).unwrap();
        (Self(graph), x)
    }

    fn parameter(&mut self, name: &str, shape: &[usize]) -> usize {
        let (kind, init) = (VariableKind::Parameter, Init::Constant(1.0));
        let variable = Variable { name: name.into(), kind, shape: shape.into(), init };
        self.0.push(Node::Variable(variable)).unwrap()
    }

    fn op(&mut self, op: Op, inputs: &[usize]) -> usize {
        self.0.push(Node::Operation(Operation { op, inputs: inputs.into() })).unwrap()
    }

    fn conv(&mut self, x: usize, name: &str, padding: usize) -> usize {
        let weight = self.parameter(name, &[3, 3, 3, 3]);
        let conv =
            Op::Conv2d { stride: [1; 2], padding: [padding; 2], dilation: [1; 2], groups: 1 };
        self.op(conv, &[x, weight])
    }

    fn plan(mut self, output: usize, max_bytes: usize) -> Result<Plan> {
        self.0.set_output("y", output)?;
        let layout = Layout::new(&self.0, &Objective::new(Form::Sandbox).term("loss", 1.0, "n"))?;
        let (model, loss, fetch) = (&self.0, LossSource::Sandbox, &["y".into()]);
        Plan::new(&PlanRequest {
            transforms: &[],
            layout: &layout,
            model,
            loss,
            backward: true,
            frozen: &[],
            fetch,
            max_bytes,
            options: &PlanOptions::default(),
        })
    }
}

fn convolutional_plan() -> Plan {
    let (mut model, x) = Model::new(&[2, 3, 8, 8]);
    let first = model.conv(x, "first", 1);
    let [weight, bias] = ["weight", "bias"].map(|name| model.parameter(name, &[3]));
    let normal = model.op(Op::BatchNorm { epsilon: 1e-5 }, &[first, weight, bias]);
    let active = model.op(Op::Unary { function: Unary::Relu }, &[normal]);
    let dropped = model.op(Op::Dropout { probability: 0.5 }, &[active]);
    let second = model.conv(dropped, "second", 1);
    let joined = model.op(Op::Binary { function: Binary::Add }, &[second, first]);
    let pool = Op::Pool2d { function: Pool::Max, size: [2; 2], stride: [2; 2], padding: [0; 2] };
    let pooled = model.op(pool, &[joined]);
    let mean = Op::Reduce { function: Reduce::Mean, axes: vec![2, 3], keep_axes: false };
    let y = model.op(mean, &[pooled]);
    model.parameter("unused", &[5]);
    model.plan(y, usize::MAX).unwrap()
}

#[test]
fn images_are_transposed_once() {
    let plan = convolutional_plan();
    let copies = plan.forward.iter().filter(|each| matches!(&each.kernel, Kernel::Chain(chain) if chain.links.is_empty() && chain.folds.is_empty()));
    assert_eq!(copies.count(), 1);
    assert_eq!(plan.unreached(), ["unused"]);
}

#[test]
fn no_instruction_reads_what_another_has_overwritten() {
    let plan = convolutional_plan();
    let range = |buffer: &Buffer| match buffer.place {
        Place::Arena(offset) => Some(offset..offset + buffer.bytes()),
        _ => None,
    };
    let mut intact: Vec<Range<usize>> = Vec::new();
    let write = |intact: &mut Vec<Range<usize>>, buffer: &Buffer| {
        if let Some(new) = range(buffer) {
            assert!(new.end <= plan.arena_bytes());
            intact.retain(|old| old.end <= new.start || new.end <= old.start);
            intact.push(new);
        }
    };
    let uploads: Vec<_> = plan.uploads().iter().map(|upload| upload.buffer).collect();
    let seeds: Vec<_> = plan.seeds().iter().map(|seed| seed.buffer).collect();
    for (sources, part) in [(uploads, plan.forward()), (seeds, plan.backward().unwrap())] {
        sources.iter().for_each(|buffer| write(&mut intact, buffer));
        for instruction in part {
            let mut read = instruction.inputs.iter().filter_map(range);
            assert!(read.all(|input| intact.contains(&input)), "{instruction:?}");
            instruction.outputs.iter().for_each(|output| write(&mut intact, output));
        }
    }
}

#[test]
fn a_deep_chain_needs_neither_stack_nor_memory() {
    let (mut model, _) = Model::new(&[1]);
    let mut y = model.parameter("p", &[16]);
    for _ in 0..50_000 {
        y = model.op(Op::Unary { function: Unary::Neg }, &[y]);
    }
    assert_eq!(model.plan(y, usize::MAX).unwrap().arena_bytes(), 64);
}

#[test]
fn padding_counts_against_the_memory_limit() {
    let (mut model, x) = Model::new(&[1, 3, 1, 1]);
    let weight = model.parameter("weight", &[1, 3, 1, 1]);
    let conv = Op::Conv2d { stride: [4096; 2], padding: [4096; 2], dilation: [1; 2], groups: 1 };
    let y = model.op(conv, &[x, weight]);
    assert!(model.plan(y, 1 << 20).unwrap_err().message.contains("limits.plan_memory"));
}
