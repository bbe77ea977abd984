//! What a config could say of a graph, from the bits of a number. With none set it is a plain
//! training step.

use trainer_core::{Form, Objective};
use trainer_graph::{Fusion, LayoutSpec, Method, OptimizerSpec, PlanOptions, Precision};

pub struct Settings {
    pub options: PlanOptions,
    pub layout: LayoutSpec,
    pub objective: Objective,
    pub optimizer: OptimizerSpec,
    pub backward: bool,
    pub fetches: bool,
    pub fuses_batches: bool,
}

impl Settings {
    pub fn new(mut bits: u32) -> Self {
        let mut flag = || {
            bits = bits.rotate_right(1);
            bits >> 31 == 1
        };
        let (precision, backward) =
            (if flag() { Precision::Bf16 } else { Precision::F32 }, !flag());
        let options = PlanOptions {
            precision,
            disabled: Fusion::ALL.into_iter().filter(|_| flag() & flag()).collect(),
            channels_last_weights: flag(),
            logits_bytes: if flag() { 4096 } else { 256 << 20 },
            recompute_above: if flag() & flag() { 0 } else { usize::MAX },
            is_sharded: flag() & flag(),
        };
        let layout = LayoutSpec {
            average: flag().then_some(0.5),
            layer_decay: flag().then_some(0.5),
            has_master_weights: precision == Precision::Bf16,
            ..LayoutSpec::default()
        };
        let mut objective = Objective::new(if flag() { Form::Sandbox } else { Form::Graph });
        objective = objective.term("sum", 1.0, "count");
        if flag() {
            objective = objective.term("again", 0.5, "other count");
        }
        let method = match [flag(), flag()] {
            [false, false] => OptimizerSpec::PLAIN.method,
            [true, false] => Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true },
            [_, true] => Method::Adafactor(Default::default()),
        };
        let optimizer = OptimizerSpec { method, ..OptimizerSpec::PLAIN };
        let (fetches, fuses_batches) = (flag(), flag());
        Self { options, layout, objective, optimizer, backward, fetches, fuses_batches }
    }
}
