//! Fused micro-batches give the bits that they give one by one.

use trainer_core::graph::{CheckedGraph, VariableKind};
use trainer_core::op::{Binary, Op, Unary};
use trainer_core::{Batch, Form, Key, Tensor};
use trainer_cpu::Cpu;
use trainer_graph::{Device, Plan};

use crate::check::{assert_same_bits, each_case};
use crate::support::{Case, Harness, Net, SGD, noise, one_term};

/// The same shapes with other numbers, which round when they are added.
fn varied(batch: &Batch, leaf: usize) -> Batch {
    let mut batch = batch.clone();
    for (_, tensor) in &mut batch.tensors {
        let Ok(values) = tensor.values_mut::<f32>() else {
            tensor.values_mut::<i64>().into_iter().for_each(<[_]>::reverse);
            continue;
        };
        let factor = |at: usize| 1.0 + ((at + 3 * leaf) % 11) as f32 / 37.0;
        values.iter_mut().enumerate().for_each(|(at, value)| *value *= factor(at));
    }
    batch
}

fn one_by_one(harness: &mut Harness<Cpu>, plan: &Plan, batches: &[(&Batch, Key)]) -> Vec<f32> {
    if let [(batch, key)] = batches {
        harness.device.forward(plan, batch, *key).unwrap();
        return harness.backward(plan, None);
    }
    let (left, right) = batches.split_at(batches.len() / 2);
    let [mut left, right] = [left, right].map(|half| one_by_one(harness, plan, half));
    harness.device.add(&mut left, &right).unwrap();
    left
}

fn assert_alike(model: &CheckedGraph, batch: &Batch, leaves: usize) {
    let mut harness = Harness::on_cpu(model, &one_term(Form::Graph), SGD, 2);
    let plan = harness.training_plan(model, &Net::projection(model));
    let batches: Vec<_> = (0..leaves).map(|leaf| varied(batch, leaf)).collect();
    let keyed: Vec<_> = batches.iter().zip(0..).map(|(batch, nth)| (batch, Key(nth))).collect();
    harness.device.forward_fused(&plan, &keyed).unwrap();
    let fused_batches = harness.backward(&plan, None);
    assert_same_bits(&fused_batches, &one_by_one(&mut harness, &plan, &keyed));
}

#[test]
fn every_operation_gives_the_same_bits_whichever_inputs_are_a_micro_batchs_own() {
    let choices: [fn(usize) -> bool; 3] = [|at| at == 0, |at| at > 0, |_| true];
    each_case(Case::differentiable(Case::all()), |case| {
        for (is_own, leaves) in choices.into_iter().zip([4, 2, 2]) {
            let (model, batch) = case.graph.model_scaled_by_batch(is_own);
            assert_alike(&model, &batch, leaves);
        }
    });
}

/// Two dense layers with dropout between, on `rows` samples.
fn dense_net(rows: usize, [inputs, hidden, outputs]: [usize; 3]) -> (CheckedGraph, Batch) {
    let batch = Batch { size: rows, ..Batch::default() }.with("x", noise(&[rows, inputs], 1));
    let net = Net::new(batch.types());
    let parameter = |name, start: Tensor| net.variable(name, VariableKind::Parameter, &start);
    let (first, bias) = (noise(&[hidden, inputs], 2), noise(&[hidden], 3));
    let x =
        net.op(Op::Linear, &[net.input("x"), parameter("first", first), parameter("bias", bias)]);
    let x = net.op(Op::Unary { function: Unary::Tanh }, &[x]);
    let x = net.op(Op::Dropout { probability: 0.3 }, &[x]);
    let y = net.op(Op::Matmul, &[x, parameter("second", noise(&[hidden, outputs], 4))]);
    (net.finish(&[("y", y)]), batch)
}

#[test]
fn dense_layers_give_the_same_bits_at_any_depth_of_the_tree() {
    for (rows, widths) in [(32, [300, 70, 10]), (5, [17, 530, 33]), (100, [40, 9, 64])] {
        let (model, batch) = dense_net(rows, widths);
        for leaves in [1, 2, 4, 8] {
            assert_alike(&model, &batch, leaves);
        }
    }
}

#[test]
fn an_embedding_gives_the_same_bits_from_the_rows_that_are_read() {
    let ids = Tensor::vector(Vec::from_iter((0..23i64).map(|at| at * at % 17 * 30)));
    let batch =
        Batch { size: 23, ..Batch::default() }.with("ids", ids).with("x", noise(&[23, 70], 1));
    let net = Net::new(batch.types());
    let table = net.variable("table", VariableKind::Parameter, &noise(&[500, 70], 2));
    let rows = net.op(Op::Take { axis: 0 }, &[table, net.input("ids")]);
    let model = net.finish(&[("y", net.binary(Binary::Mul, rows, net.input("x")))]);
    for leaves in [1, 2, 8] {
        assert_alike(&model, &batch, leaves);
    }
}

#[test]
fn only_small_micro_batches_are_fused() {
    let most = |rows| {
        let (model, _) = dense_net(rows, [64, 64, 8]);
        let mut harness = Harness::on_cpu(&model, &one_term(Form::Graph), SGD, 1);
        let plan = harness.training_plan(&model, &Net::projection(&model));
        harness.device.max_fused(&plan)
    };
    assert_eq!([most(32), most(20_000)], [8, 1]);
}
