//! The last linear layer with cross-entropy, some rows at a time, so that the logits are never whole.

use super::matmul::{as_matrix, factor, gradient_of, product};
use crate::ElementType::{BFloat16, Float32, Int64};
use crate::autodiff::Lowered;
use crate::strided::Strided;
use crate::tape::{OutputType, Tensor, Value};
use crate::{Kernel, Logits, PlanOptions};

/// Tensor cores want sizes that are multiples of this.
const TILE: usize = 64;

#[derive(Clone, Copy)]
struct Chunk<'t> {
    first: usize,
    logits: Logits,
    x: Tensor<'t>,
    weight: Tensor<'t>,
    bias: Option<Tensor<'t>>,
    targets: Tensor<'t>,
}

fn chunks<'t>(inputs: &[Tensor<'t>], options: &PlanOptions) -> Vec<Chunk<'t>> {
    let (element, all, classes) = (inputs[0].element(), inputs[0].size(0), inputs[1].size(0));
    let width = if element == BFloat16 { classes.next_multiple_of(TILE) } else { classes };
    let padded = |it: Tensor<'t>| match width == classes {
        true => it,
        false => it.place(0, width, (0, 1), 0.0).hoisted(),
    };
    let (weight, bias) =
        (factor(as_matrix(padded(inputs[1])), element), inputs.get(3).copied().map(padded));
    let count = (all * width * element.bytes()).div_ceil(options.logits_bytes);
    let step = all.div_ceil(count).next_multiple_of(TILE);
    let chunk = |first: usize| {
        let rows = step.min(all - first);
        let x = factor(as_matrix(inputs[0].narrow(0, first, rows)), element);
        let targets = inputs[2].narrow(0, first, rows).contiguous();
        Chunk { first, logits: Logits { rows, width, classes }, x, weight, bias, targets }
    };
    (0..all).step_by(step).map(chunk).collect()
}

impl<'t> Chunk<'t> {
    fn logits(self) -> Tensor<'t> {
        product(self.x, self.weight.transposed(), self.bias, self.x.element())
    }

    fn result_types(self) -> [OutputType; 2] {
        [(Float32, 2 * self.logits.rows), (Int64, self.logits.rows)]
    }

    fn forward(self) -> Vec<Value> {
        let inputs = [self.logits(), self.targets];
        self.x.tape.run(Kernel::CrossEntropy(self.logits), &inputs, &self.result_types())
    }

    /// The gradient of the logits. They are computed anew, and in most plans only here.
    fn backward(self, dy: Tensor<'t>) -> Tensor<'t> {
        let (tape, dy) =
            (self.x.tape, dy.narrow(0, self.first, self.logits.rows).stored(&[0, 1], Float32));
        let (logits, [pairs, winners]) = (tape.afresh(|| self.logits()), self.result_types());
        let types = [(logits.element(), logits.count()), pairs, winners];
        let made = tape.run(
            Kernel::CrossEntropyGradient(self.logits),
            &[self.targets, dy, logits],
            &types,
        );
        self.forward()
            .into_iter()
            .zip(&made[1..])
            .for_each(|(first, &again)| tape.note_remade(first, again));
        tape.tensor(made[0], logits.layout)
    }
}

/// One of the kernel's results, for all rows.
fn joined<'t>(chunks: &[Chunk<'t>], nth: usize, row: &[usize]) -> Tensor<'t> {
    let parts = Vec::from_iter(chunks.iter().map(|chunk| {
        let layout = Strided::row_major(&[&[chunk.logits.rows], row].concat());
        chunk.x.tape.tensor(chunk.forward()[nth], layout)
    }));
    Tensor::concat(&parts, 0, parts[0].element())
}

pub(super) fn argmax<'t>(inputs: &[Tensor<'t>], options: &PlanOptions) -> Lowered<'t> {
    Lowered::without_gradient(joined(&chunks(inputs, options), 1, &[]))
}

pub(super) fn log_probabilities<'t>(inputs: &[Tensor<'t>], options: &PlanOptions) -> Lowered<'t> {
    let (chunks, classes) = (chunks(inputs, options), inputs[1].size(0));
    Lowered::new(joined(&chunks, 0, &[2]), move |dy, inputs| {
        let (mut of_weight, mut of_rows) = (None, Vec::new());
        for chunk @ &Chunk { x, weight, .. } in &chunks {
            let slopes = chunk.backward(dy);
            inputs.add(3, slopes.narrow(2, 0, classes));
            of_weight = Some(gradient_of(weight, [slopes.transposed(), x], of_weight));
            of_rows.push(gradient_of(x, [slopes, weight], None).reshape(&x.shape()[1..]));
        }
        inputs.add(0, Tensor::concat(&of_rows, 0, of_rows[0].element()));
        inputs.add(1, of_weight.expect("there is a chunk").narrow(1, 0, classes));
    })
}
