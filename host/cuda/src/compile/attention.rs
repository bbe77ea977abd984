//! Attention, as cuBLAS matmuls around attention.cu. The scores live in scratch memory, which all
//! layers share.

use trainer_core::Result;
use trainer_graph::{Heads, Matmul};

use super::Compiler;
use crate::modules::Family;
use crate::operation::{Call, Launch, WARP};
use crate::slice::Slice;

/// The three matmuls that a head takes part in.
struct Products {
    /// Each query by each key.
    score: Matmul,
    /// For each row of scores, the keys in those shares.
    blend: Matmul,
    /// For each column of scores, the queries in those shares.
    spread: Matmul,
}

fn products(Heads { count: batch, queries, keys, width, .. }: Heads) -> Products {
    let product = |[rows, depth, columns]: [usize; 3], transposed| Matmul {
        batch,
        rows,
        depth,
        columns,
        transposed,
    };
    Products {
        score: product([queries, width, keys], [false, true]),
        blend: product([queries, keys, width], [false; 2]),
        spread: product([keys, queries, width], [true, false]),
    }
}

impl Compiler<'_> {
    /// `from` has the queries, keys and values.
    pub(super) fn attention(&mut self, to: Slice, from: &[Slice], heads: Heads) -> Result<()> {
        let weights = self.weights(&from[..2], heads)?;
        self.matmul(to, &[weights, from[2]], products(heads).blend)
    }

    /// `from` has the output's gradient first.
    pub(super) fn attention_gradient(
        &mut self,
        to: Slice,
        from: &[Slice],
        heads: Heads,
    ) -> Result<()> {
        let ([given, queries, keys, values], Products { blend, spread, .. }) =
            ([0, 1, 2, 3].map(|nth| from[nth]), products(heads));
        let weights = self.weights(&[queries, keys], heads)?;
        let slopes = self.scores(&[given, values], heads)?;
        self.over_rows("attention_slopes", slopes, &[weights], heads)?;

        self.matmul(to.part(0, queries.bytes), &[slopes, keys], blend)?;
        self.matmul(to.part(queries.bytes, keys.bytes), &[slopes, queries], spread)?;
        self.matmul(to.part(queries.bytes + keys.bytes, values.bytes), &[weights, given], spread)
    }

    fn weights(&mut self, factors: &[Slice], heads: Heads) -> Result<Slice> {
        let scores = self.scores(factors, heads)?;
        self.over_rows("attention_weights", scores, &[], heads).map(|()| scores)
    }

    fn scores(&mut self, factors: &[Slice], heads: Heads) -> Result<Slice> {
        let scores = self.scratch(heads.count * heads.queries * heads.keys * size_of::<f32>());
        self.matmul(scores, factors, products(heads).score).map(|()| scores)
    }

    fn over_rows(
        &mut self,
        kernel: &str,
        scores: Slice,
        from: &[Slice],
        heads: Heads,
    ) -> Result<()> {
        let rows = heads.count * heads.queries;
        let [count, queries, keys] = [rows, heads.queries, heads.keys].map(|size| size as u32);
        let shape = [count, queries, keys, heads.causal.into(), heads.scale().to_bits()];
        let launch = Launch::over(Family::Attention.kernel(kernel), rows * WARP).updates(scores);
        let launch = from.iter().copied().fold(launch, Launch::reads);
        self.push(Call::Launch(launch.value(shape)))
    }
}
