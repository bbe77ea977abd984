//! No operation or function goes without a case.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};
use trainer_core::op::{Binary, Compare, Op, Pool, Reduce, Unary};

use crate::support::{Case, read};

/// PyTorch draws other numbers, so `randomness` tests this one, for every distribution.
const RANDOM: &str = "random";
/// Finite differences see straight through this one, by its very purpose.
const STOP_GRADIENT: &str = "stop_gradient";

/// The functions that an operation can be given.
fn functions(op: &Op) -> Vec<Value> {
    fn each(all: &[impl Serialize]) -> Vec<Value> {
        all.iter().map(|function| json!(function)).collect()
    }
    match op {
        Op::Unary { .. } => each(Unary::ALL),
        Op::Binary { .. } => each(Binary::ALL),
        Op::Compare { .. } => each(Compare::ALL),
        Op::Reduce { .. } => each(Reduce::ALL),
        Op::Pool2d { .. } | Op::Pool3d { .. } => each(Pool::ALL),
        Op::Select
        | Op::Cast { .. }
        | Op::StopGradient
        | Op::Argmax { .. }
        | Op::TopK { .. }
        | Op::RoiAlign { .. }
        | Op::Nms { .. }
        | Op::Softmax { .. }
        | Op::LogSoftmax { .. }
        | Op::Reshape { .. }
        | Op::Permute { .. }
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Concat { .. }
        | Op::Pad { .. }
        | Op::Gather { .. }
        | Op::Take { .. }
        | Op::Matmul
        | Op::Linear
        | Op::Conv2d { .. }
        | Op::Conv3d { .. }
        | Op::ConvTranspose2d { .. }
        | Op::BatchNorm { .. }
        | Op::LayerNorm { .. }
        | Op::Gelu { .. }
        | Op::Attention { .. }
        | Op::Dropout { .. }
        | Op::Random { .. } => Vec::new(),
    }
}

/// Serde lists the variants when it meets an unknown one, and that list cannot fall behind.
fn operation_names() -> BTreeSet<String> {
    let message = serde_json::from_value::<Op>(json!({ "op": "?" })).unwrap_err().to_string();
    let (_, names) = message.split_once("expected one of").unwrap();
    names.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

fn assert_covers(cases: &[Case], exempt: &[&str]) {
    let ops: Vec<_> = cases.iter().flat_map(|case| &case.graph.nodes).map(|(op, _)| op).collect();
    let seen: Vec<_> = ops.iter().map(|op| json!(op)).collect();
    let names = seen.iter().map(|op| op["op"].as_str().unwrap()).chain(exempt.iter().copied());
    assert_eq!(names.map(str::to_owned).collect::<BTreeSet<_>>(), operation_names());
    for (op, name) in ops.iter().zip(seen.iter().map(|op| &op["op"])) {
        for function in functions(op) {
            let found = seen.iter().any(|op| op["op"] == *name && op["function"] == function);
            assert!(found, "{name} has no case for {function}");
        }
    }
}

#[test]
fn everything_is_compared_with_pytorch() {
    assert_covers(&Case::all(), &[RANDOM]);
}

#[test]
fn everything_is_among_the_cases_for_finite_differences() {
    assert_covers(&read("smooth"), &[RANDOM, STOP_GRADIENT]);
}
