//! Softmax, argmax, layer norm and cross-entropy. How a line is shared among threads follows from its
//! shape alone.

use trainer_graph::{Lines, Logits, Rows};

use super::{Compiler, variant};
use crate::modules::Family;
use crate::operation::{Launch, WARP};
use crate::slice::Typed;

fn argument(Lines { outer, length, inner }: Lines) -> [u32; 3] {
    [outer, length, inner].map(|size| size as u32)
}

/// The inputs of a layer norm's kernel, of which the last is optional, and its `Rows`.
fn with_addend(rows: Rows, from: &[Typed], required: usize) -> (Vec<Typed>, [u32; 5]) {
    const _: () = assert!(Rows::GROUP == 32, "layer_norm.cu has this too");
    let (has_addend, epsilon) = (from.len() > required, rows.epsilon.get().to_bits());
    let inputs = from.iter().copied().chain((!has_addend).then(|| from[0].part(0, 0)));
    (
        inputs.collect(),
        [rows.count as u32, rows.width as u32, rows.centred.into(), has_addend.into(), epsilon],
    )
}

impl Compiler<'_> {
    pub(super) fn argmax(&mut self, to: Typed, from: Typed, lines: Lines) {
        self.launch(
            Launch::over(Family::Lines.kernel("argmax"), lines.count())
                .on(&[to], &[from])
                .value(argument(lines)),
        );
    }

    pub(super) fn softmax(&mut self, to: Typed, from: Typed, log: bool, lines: Lines) {
        // A warp reads a contiguous line in whole cache lines, if it is long enough to share.
        let (name, team) = if lines.inner == 1 && lines.length >= WARP {
            ("softmax_by_warp", WARP)
        } else {
            ("softmax_by_thread", 1)
        };
        let launch =
            Launch::over(Family::Lines.kernel(name), lines.count() * team).on(&[to], &[from]);
        self.launch(launch.value(argument(lines)).value(u32::from(log)));
    }

    pub(super) fn layer_norm(&mut self, rows: Rows, from: &[Typed], to: &[Typed]) {
        let (kernel, _) =
            variant(Family::LayerNorm, "layer_norm", rows.width, &[to, from].concat());
        let (from, argument) = with_addend(rows, from, 2);
        self.launch(Launch::over(kernel, rows.count * WARP).on(to, &from).value(argument));
    }

    pub(super) fn layer_norm_gradient(&mut self, rows: Rows, from: &[Typed], to: &[Typed]) {
        let (kernel, _) =
            variant(Family::LayerNorm, "layer_norm_gradient", rows.width, &[to, from].concat());
        let (from, argument) = with_addend(rows, from, 3);
        self.launch(Launch::of_blocks(kernel, rows.groups()).on(to, &from).value(argument));
    }

    /// With three outputs, it is the gradient's kernel.
    pub(super) fn cross_entropy(
        &mut self,
        Logits { rows, width, classes }: Logits,
        from: &[Typed],
        to: &[Typed],
    ) {
        let launch = |name, logits| {
            Launch::of_blocks(variant(Family::CrossEntropy, name, width, &[logits]).0, rows)
        };
        let launch = match *to {
            [logits, pairs, winners] => launch("cross_entropy_gradient", logits)
                .updates(logits.at)
                .on(&[pairs, winners], from),
            _ => launch("cross_entropy", from[0]).on(to, from),
        };
        self.launch(
            launch
                .value([rows, width, classes].map(|it| it as u32))
                .writes(self.target.fixtures.bad_index()),
        );
    }
}
