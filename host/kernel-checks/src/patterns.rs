//! A case for each pattern that is fused, spelt in plain operations.

use trainer_core::op::{Binary, Op, Reduce, Unary};

use crate::cases::{Case, Input, signed};

fn case(name: &str, inputs: impl Into<Vec<Input>>, operations: &[(Op, &[usize])]) -> Case {
    let operations =
        operations.iter().map(|(op, operands)| (op.clone(), operands.to_vec())).collect();
    Case { name: name.into(), inputs: inputs.into(), operations, optimizer: None }
}

const ADD: Op = Op::Binary { function: Binary::Add };
const MUL: Op = Op::Binary { function: Binary::Mul };

pub(crate) fn all() -> Vec<Case> {
    let linear = || {
        [signed([48, 40]), signed([24, 40]), signed([24]), signed([48, 24]), Input::Number(0.125)]
    };
    // Scaled down first, so that no activation is saturated.
    let after_linear = |name, last: (Op, &[usize])| {
        case(name, linear(), &[(MUL, &[0, 4]), (Op::Linear, &[5, 1, 2]), last])
    };
    let mean = Op::Reduce { function: Reduce::Mean, axes: vec![1], keep_axes: true };
    let (sqrt, divide) =
        (Op::Unary { function: Unary::Sqrt }, Op::Binary { function: Binary::Div });
    let images = || signed([3, 8, 13, 11]);
    vec![
        after_linear("linear with gelu", (Op::Gelu { approximate: true }, &[6])),
        after_linear("linear with a residual", (ADD, &[6, 3])),
        after_linear("linear with a gate", (MUL, &[6, 3])),
        after_linear(
            "linear with a slice",
            (Op::Slice { axis: 0, start: 5, count: 3, step: 2 }, &[6]),
        ),
        case(
            "rms_norm",
            [signed([37, 72]), signed([72]), Input::Number(1e-5)],
            &[
                (MUL, &[0, 0]),
                (mean, &[3]),
                (ADD, &[4, 2]),
                (sqrt, &[5]),
                (divide, &[0, 6]),
                (MUL, &[7, 1]),
            ],
        ),
        case(
            "batch_norm with a residual",
            [images(), signed([8]), signed([8]), images()],
            &[
                (Op::BatchNorm { epsilon: 1e-5 }, &[0, 1, 2]),
                (ADD, &[4, 3]),
                (Op::Unary { function: Unary::Tanh }, &[5]),
            ],
        ),
        case(
            "linear with cross-entropy",
            [
                signed([37, 24]),
                signed([515, 24]),
                signed([515]),
                Input::Indices(vec![37, 1], 515),
                Input::Number(0.125),
            ],
            &[
                (MUL, &[0, 4]),
                (Op::Linear, &[5, 1, 2]),
                (Op::LogSoftmax { axis: 1 }, &[6]),
                (Op::Gather { axis: 1 }, &[7, 3]),
            ],
        ),
        attention("attention with grouped heads", Input::Number(1.0)),
        attention("attention with a mask", Input::Flags(vec![2, 1, 1, 67])),
    ]
}

/// Keys are seen where `seen` is not zero.
fn attention(name: &str, seen: Input) -> Case {
    let keys = || signed([2, 1, 67, 16]);
    let inputs =
        [signed([2, 3, 53, 16]), keys(), keys(), seen, Input::Number(-1e9), Input::Number(0.125)];
    let operations: [(Op, &[usize]); 7] = [
        (Op::Permute { axes: vec![0, 1, 3, 2] }, &[1]),
        (Op::Matmul, &[0, 6]),
        (MUL, &[7, 5]),
        (Op::Cast { to: trainer_core::DType::Uint8 }, &[3]),
        (Op::Select, &[9, 8, 4]),
        (Op::Softmax { axis: 3 }, &[10]),
        (Op::Matmul, &[11, 2]),
    ];
    case(name, inputs, &operations)
}
