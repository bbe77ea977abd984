//! A case for every operation, function and optimizer. Sizes are odd, and span several blocks.

use trainer_core::DType;
use trainer_core::op::{Binary, Compare, Distribution, Op, Pool, Reduce, Unary};
use trainer_graph::{Adafactor, Method, Muon, OptimizerSpec};

/// How an input is drawn. The floats are parameters, so they get gradients.
#[derive(Clone)]
pub enum Input {
    Signed(Vec<usize>),
    Positive(Vec<usize>),
    /// Whole numbers below a bound.
    Indices(Vec<usize>, usize),
    Flags(Vec<usize>),
    Number(f32),
}

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub inputs: Vec<Input>,
    /// Each with its operands, which count through the inputs and then the results. The last gives
    /// the output.
    pub operations: Vec<(Op, Vec<usize>)>,
    /// Without one, the inputs stay as they are.
    pub optimizer: Option<OptimizerSpec>,
}

impl Case {
    fn new(op: Op, inputs: impl Into<Vec<Input>>) -> Self {
        let fields = serde_json::json!(op);
        let words = ["op", "function", "distribution"].map(|key| fields[key].as_str());
        let name = Vec::from_iter(words.into_iter().flatten()).join(" ");
        let inputs = inputs.into();
        Self { name, operations: vec![(op, (0..inputs.len()).collect())], inputs, optimizer: None }
    }

    fn noting(self, note: &str) -> Self {
        Self { name: format!("{}, {note}", self.name), ..self }
    }
}

pub(crate) fn signed<const AXES: usize>(shape: [usize; AXES]) -> Input {
    Input::Signed(shape.into())
}

fn block() -> Input {
    signed([5, 37, 67])
}

pub fn all() -> Vec<Case> {
    small().into_iter().chain(large()).chain(crate::patterns::all()).collect()
}

pub(crate) fn small() -> Vec<Case> {
    [elementwise(), along_axes(), shapes(), layers(), detection(), optimizers()]
        .into_iter()
        .flatten()
        .collect()
}

fn elementwise() -> Vec<Case> {
    let positive = || Input::Positive(vec![37, 1]);
    let unary = Unary::ALL.iter().map(|&function| {
        let needs_positive = matches!(function, Unary::Log | Unary::Sqrt);
        Case::new(Op::Unary { function }, [if needs_positive { positive() } else { block() }])
    });
    let binary = Binary::ALL.iter().map(|&function| {
        let is_power = function == Binary::Pow;
        let inputs = if is_power { [positive(), block()] } else { [block(), positive()] };
        Case::new(Op::Binary { function }, inputs)
    });
    let compare = Compare::ALL.iter().map(|&function| {
        let inputs = [vec![37, 67], vec![67]].map(|shape| Input::Indices(shape, 3));
        Case::new(Op::Compare { function }, inputs)
    });
    let random = Distribution::ALL
        .iter()
        .map(|&distribution| Case::new(Op::Random { distribution, shape: vec![37, 67] }, []));
    let others = [
        Case::new(Op::Select, [Input::Flags(vec![37, 67]), block(), block()]),
        Case::new(Op::Cast { to: DType::Int64 }, [block()]),
        Case::new(Op::StopGradient, [block()]),
        Case::new(Op::Dropout { probability: 0.3 }, [block()]),
    ];
    unary.chain(binary).chain(compare).chain(random).chain(others).collect()
}

/// Lines that lie side by side and contiguous ones have kernels of their own.
fn along_axes() -> Vec<Case> {
    let mut cases = Vec::new();
    for (axis, shape, note) in [(0, [301, 7], "down"), (1, [7, 5003], "across")] {
        let reductions = Reduce::ALL.iter().map(|&function| Op::Reduce {
            function,
            axes: vec![axis],
            keep_axes: false,
        });
        let others = [Op::Argmax { axis }, Op::Softmax { axis }, Op::LogSoftmax { axis }];
        cases
            .extend(reductions.chain(others).map(|op| Case::new(op, [signed(shape)]).noting(note)));
    }
    cases
}

fn shapes() -> Vec<Case> {
    let of_one = [
        Op::Reshape { shape: vec![67, 185] },
        Op::Permute { axes: vec![2, 0, 1] },
        Op::Broadcast { shape: vec![3, 5, 37, 67] },
        Op::Slice { axis: 1, start: 35, count: 11, step: -3 },
        Op::Pad { axis: 1, before: 2, after: 3, value: 0.5 },
    ];
    let of_two = [
        Case::new(Op::Concat { axis: 1 }, [block(), signed([5, 3, 67])]),
        Case::new(Op::Gather { axis: 1 }, [block(), Input::Indices(vec![5, 51, 67], 37)]),
        Case::new(Op::Take { axis: 1 }, [block(), Input::Indices(vec![7, 9], 37)]),
    ];
    of_one.map(|op| Case::new(op, [block()])).into_iter().chain(of_two).collect()
}

fn layers() -> Vec<Case> {
    let (images, channels) = (|| signed([3, 8, 13, 11]), || signed([8]));
    let volumes = || signed([2, 4, 5, 7, 6]);
    let conv = |stride, dilation, groups| {
        let op = Op::Conv2d { stride, padding: [1, 2], dilation, groups };
        Case::new(op, [images(), signed([16, 8 / groups, 3, 3]), signed([16])])
    };
    let spread = Op::ConvTranspose2d {
        stride: [2, 2],
        padding: [1, 0],
        output_padding: [1, 0],
        dilation: [1, 1],
        groups: 2,
    };
    let attention = |causal| {
        Case::new(Op::Attention { causal }, [53, 67, 67].map(|rows| signed([3, rows, 16])))
    };
    let pools = Pool::ALL.iter().map(|&function| {
        Case::new(
            Op::Pool2d { function, size: [3, 3], stride: [2, 2], padding: [1, 1] },
            [images()],
        )
    });
    let others = [
        Case::new(Op::Matmul, [block(), signed([5, 67, 19])]),
        Case::new(Op::Linear, [block(), signed([24, 67]), signed([24])]),
        conv([1, 1], [1, 1], 1),
        conv([2, 1], [1, 2], 2).noting("irregular"),
        Case::new(spread, [images(), signed([8, 3, 3, 3]), signed([6])]),
        Case::new(
            Op::Conv3d { stride: [2, 1, 1], padding: [1; 3], dilation: [1; 3], groups: 2 },
            [volumes(), signed([6, 2, 3, 3, 3])],
        ),
        Case::new(
            Op::Pool3d { function: Pool::Average, size: [2; 3], stride: [2; 3], padding: [1; 3] },
            [volumes()],
        ),
        Case::new(Op::BatchNorm { epsilon: 1e-5 }, [images(), channels(), channels()]),
        Case::new(Op::LayerNorm { epsilon: 1e-5 }, [block(), signed([67]), signed([67])]),
        Case::new(Op::Gelu { approximate: false }, [block()]),
        Case::new(Op::Gelu { approximate: true }, [block()]).noting("by tanh"),
        attention(false),
        attention(true).noting("causal"),
    ];
    pools.chain(others).collect()
}

fn detection() -> Vec<Case> {
    let top_k =
        |shape, count, largest| Case::new(Op::TopK { axis: 1, count, largest }, [signed(shape)]);
    let roi_align = |sampling_ratio, aligned, channels| {
        let op = Op::RoiAlign { size: [3, 2], scale: 6.5, sampling_ratio, aligned };
        Case::new(
            op,
            [signed([2, channels, 13, 11]), signed([2, 37, 4]), Input::Flags(vec![2, 37])],
        )
    };
    vec![
        top_k([7, 301], 19, true),
        top_k([3, 5003], 301, true).noting("long"),
        top_k([2, 1301], 1301, false).noting("a whole sort"),
        Case::new(Op::Nms { threshold: 0.3 }, [signed([3, 1301, 4]), Input::Flags(vec![3, 1301])]),
        roi_align(2, false, 8),
        roi_align(0, true, 5).noting("adaptive"),
    ]
}

/// Sizes that the libraries give to tensor cores, in the shapes that large models have.
fn large() -> Vec<Case> {
    let conv = |[channels, side, filters, size]: [usize; 4], stride, groups| {
        let (stride, padding) = ([stride; 2], [size / 2; 2]);
        let op = Op::Conv2d { stride, padding, dilation: [1, 1], groups };
        let weight = signed([filters, channels / groups, size, size]);
        Case::new(op, [signed([2, channels, side, side]), weight])
    };
    let heads = || signed([2, 128, 64]);
    let cases = [
        linear(256),
        Case::new(Op::Linear, [signed([128, 256]), signed([257, 256]), signed([257])])
            .noting("odd"),
        Case::new(Op::Matmul, [heads(), signed([2, 64, 128])]),
        conv([64, 14, 64, 3], 1, 1),
        conv([64, 14, 128, 1], 2, 1).noting("1×1"),
        conv([3, 32, 64, 7], 2, 1).noting("7×7"),
        conv([64, 14, 64, 3], 1, 64).noting("depthwise"),
        Case::new(Op::Attention { causal: true }, [heads(), heads(), heads()]),
    ];
    cases.map(|case| case.noting("large")).into()
}

fn optimizers() -> Vec<Case> {
    let sgd = |momentum, nesterov| Method::Sgd { momentum, dampening: 0.0, nesterov };
    let adam = |decoupled| Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled };
    let methods = [sgd(0.0, false), sgd(0.9, false), sgd(0.9, true), adam(false), adam(true)];
    let planned = [Method::Muon(Muon::default()), Method::Adafactor(Adafactor::default())];
    methods.iter().chain(&planned).map(optimizer).collect()
}

/// A case that takes the same way through the optimizer as this method.
pub(crate) fn optimizer(like: &Method) -> Case {
    let (name, method) = match *like {
        Method::Sgd { momentum: 0.0, .. } => ("sgd", OptimizerSpec::PLAIN.method),
        Method::Sgd { nesterov, .. } => {
            let name = if nesterov { "sgd, nesterov" } else { "sgd, momentum" };
            (name, Method::Sgd { momentum: 0.9, dampening: 0.0, nesterov })
        }
        // A large epsilon, so that a gradient that happens to be near zero cannot magnify rounding.
        Method::Adam { decoupled, .. } => {
            let name = if decoupled { "adamw" } else { "adam" };
            (name, Method::Adam { betas: [0.9, 0.999], eps: 1e-2, decoupled })
        }
        Method::Muon(_) => ("muon", Method::Muon(Muon::default())),
        Method::Adafactor(_) => ("adafactor", Method::Adafactor(Adafactor::default())),
    };
    let input = || if let Method::Muon(_) = like { signed([67, 45]) } else { block() };
    let (clip_norm, clip_value) = (Some(50.0), Some(0.5));
    Case {
        name: name.into(),
        optimizer: Some(OptimizerSpec { method, weight_decay: 0.1, clip_norm, clip_value }),
        ..Case::new(Op::Binary { function: Binary::Mul }, [input(), input()])
    }
}

pub fn linear(side: usize) -> Case {
    Case::new(Op::Linear, [signed([side, side]), signed([side, side])])
}

/// The cases that are timed. At a scale of 64 they fill a large GPU.
pub fn workloads(scale: usize) -> [Case; 5] {
    let (side, depth) = (64 * scale, 2 * scale);
    let (matrix, images) = (|| signed([side, side]), || signed([depth, depth, 32, 32]));
    let conv = Op::Conv2d { stride: [1, 1], padding: [1, 1], dilation: [1, 1], groups: 1 };
    [
        linear(side),
        Case::new(conv, [images(), signed([depth, depth, 3, 3])]),
        Case::new(Op::BatchNorm { epsilon: 1e-5 }, [images(), signed([depth]), signed([depth])]),
        Case::new(Op::LogSoftmax { axis: 1 }, [matrix()]),
        Case::new(Op::Unary { function: Unary::Tanh }, [matrix()]),
    ]
}
