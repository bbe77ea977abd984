//! Attention: through cuDNN if it is bfloat16 and has no mask but the causal one, and else as float32
//! matmuls around attention.cu, a block of queries at a time.
//!
//! cuDNN's backward pass starts from each query's logarithm of a sum, which loses that sum where a
//! mask of -3e38 hides a whole row.

use trainer_core::Result;
use trainer_graph::ElementType::Float32;
use trainer_graph::{Attention, Axis, Instruction, Kernel, Precision, Strides, View};

use super::Compiler;
use crate::blas::{Gemm, Matrices};
use crate::cost::Cost;
use crate::cudnn::{Extras, Graph};
use crate::modules::Family;
use crate::operation::{Launch, WARP};
use crate::slice::{LANES, Typed};

/// The scores of a block, unless one row for each head of keys has more.
const MOST_SCORES: usize = 1 << 25;

/// The inputs of the gradient's kernel that come before any mask.
const GRADIENT_INPUTS: usize = 6;

fn view(shape: [usize; 4], Strides { offset, batch, head, row }: Strides) -> View {
    View::new(
        offset,
        shape.into_iter().zip([batch, head, row, 1]).map(|(size, stride)| Axis::new(size, stride)),
    )
}

/// Some of the rows of each head of keys. Those of the heads that share it follow each other.
#[derive(Clone, Copy)]
struct Block<'a> {
    of: &'a Attention,
    first: usize,
    rows: usize,
}

impl<'a> Block<'a> {
    fn all(of: &'a Attention) -> impl Iterator<Item = Self> {
        let (all, most) =
            (Self::all_rows(of), (MOST_SCORES / (of.batch * of.key_heads * of.keys)).max(1));
        let step = all.div_ceil(all.div_ceil(most));
        (0..all).step_by(step).map(move |first| Self { of, first, rows: step.min(all - first) })
    }

    fn all_rows(of: &Attention) -> usize {
        of.heads / of.key_heads * of.queries
    }

    fn count(self) -> usize {
        self.of.batch * self.of.key_heads * self.rows
    }

    /// Its rows of queries, outputs or their gradients.
    fn of_queries(self, all: Typed, width: usize) -> Matrices {
        let (values, batch_step) =
            (all.part(self.first * width, self.count() * width), Self::all_rows(self.of) * width);
        Matrices { values, is_transposed: false, row_step: width, batch_step }
    }

    fn of_keys(self, all: Typed, width: usize) -> Matrices {
        Matrices::dense(all, self.of.keys, width, false)
    }

    fn scores(self, all: Typed) -> Matrices {
        Matrices::dense(all.part(0, self.count() * self.of.keys), self.rows, self.of.keys, false)
    }

    /// A `Scores` of attention.cu.
    fn argument(self, drops: bool) -> Vec<u32> {
        let Attention { heads, key_heads, queries, keys, causal, mask, dropout, scale, .. } =
            *self.of;
        let sizes = [
            self.count(),
            self.rows,
            self.first,
            heads / key_heads,
            heads,
            queries,
            keys,
            causal.into(),
        ];
        let mask = mask.map_or([0; 7], |it| {
            let Strides { offset, batch, head, row } = it.strides;
            [
                1 + usize::from(it.replaces),
                it.allows_empty_rows.into(),
                offset,
                batch,
                head,
                row,
                it.key_stride,
            ]
        });
        let numbers =
            [scale.get(), dropout.filter(|_| drops).map_or(0.0, |it| it.probability.get())];
        sizes.into_iter().chain(mask).map(|it| it as u32).chain(numbers.map(f32::to_bits)).collect()
    }
}

fn turned(matrices: Matrices) -> Matrices {
    Matrices { is_transposed: true, ..matrices }
}

impl Compiler<'_> {
    pub(super) fn attention(&mut self, instruction: &Instruction, it: &Attention) -> Result<()> {
        let ([from, mut to], is_forward) =
            (self.operands(instruction), matches!(instruction.kernel, Kernel::Attention(_)));
        if !is_forward {
            to.resize(3, to[0]);
        }
        if self.through_cudnn_attention(it, is_forward, &from, &to)? {
            return Ok(());
        }
        let mask = it.mask.map_or(from[0].part(0, 0), |_| from[from.len() - 1]);
        let [q, k, v] = [0, 1, 2].map(|nth| self.gathered(it, nth, from[nth]));
        let [weights, slopes] = [true, !is_forward].map(|is_needed| {
            let scores = Block::all(it).next().map_or(0, |block| block.count() * it.keys);
            self.scratch_of(Float32, if is_needed { scores } else { 0 })
        });
        let given = (!is_forward).then(|| self.gathered(it, 3, from[GRADIENT_INPUTS - 1]));
        let made = Vec::from_iter(if is_forward { 3..4 } else { 0..3 });
        let results = Vec::from_iter(
            made.iter().map(|&nth| self.scratch_of(Float32, it.shapes()[nth].iter().product())),
        );

        // Bfloat16 has fewer digits than TF32, which keeps them all.
        let precision = if from[0].is_bf16() { Precision::Tf32 } else { self.target.precision };
        for block in Block::all(it) {
            let (heads, rows, keys, widths) =
                (it.batch * it.key_heads, block.rows, it.keys, [it.width, it.value_width]);
            let score = |rows_of, others, to, width| {
                Gemm::new(
                    [heads, rows, width, keys],
                    [
                        block.of_queries(rows_of, width),
                        turned(block.of_keys(others, width)),
                        block.scores(to),
                    ],
                    precision,
                )
            };
            let blend = |scores, others, to, width| {
                Gemm::new(
                    [heads, rows, keys, width],
                    [
                        block.scores(scores),
                        block.of_keys(others, width),
                        block.of_queries(to, width),
                    ],
                    precision,
                )
            };
            let spread = |scores, rows_of, to: Typed, width| Gemm {
                addend: (block.first > 0).then_some(to.at),
                ..Gemm::new(
                    [heads, keys, rows, width],
                    [
                        turned(block.scores(scores)),
                        block.of_queries(rows_of, width),
                        block.of_keys(to, width),
                    ],
                    precision,
                )
            };
            self.gemm(score(q, k, weights, widths[0]))?;
            self.over_rows("attention_weights", block, &[weights], mask, is_forward);
            let Some(given) = given else {
                self.gemm(blend(weights, v, results[0], widths[1]))?;
                continue;
            };
            self.gemm(score(given, v, slopes, widths[1]))?;
            self.over_rows("attention_slopes", block, &[slopes, weights], mask, true);
            self.gemm(blend(slopes, k, results[0], widths[0]))?;
            self.gemm(spread(slopes, q, results[1], widths[0]))?;
            self.gemm(spread(weights, given, results[2], widths[1]))?;
        }
        for ((nth, result), to) in made.into_iter().zip(results).zip(to) {
            let strides = if is_forward { it.strides[nth] } else { it.gradient_strides[nth] };
            self.write_view(&view(it.shapes()[nth], strides), result, to);
        }
        Ok(())
    }

    /// The `nth` of queries, keys, values and the output's gradient, as dense float32.
    fn gathered(&mut self, it: &Attention, nth: usize, from: Typed) -> Typed {
        let view = view(it.shapes()[nth], it.strides[nth]);
        if view.is_whole(from.count()) && !from.is_bf16() {
            return from;
        }
        let dense = self.scratch_of(Float32, view.count());
        self.copy(view, from, dense);
        dense
    }

    fn over_rows(&mut self, name: &str, block: Block, tables: &[Typed], mask: Typed, drops: bool) {
        let launch = Launch::over(Family::Attention.kernel(name), block.count() * WARP);
        let launch =
            tables.iter().fold(launch, |launch, &it| launch.updates(block.scores(it).values.at));
        let launch = launch.reads(mask.at).reads(self.target.fixtures.key());
        self.launch(
            launch.value(block.of.dropout.map_or(0, |it| it.stream)).values(&block.argument(drops)),
        );
    }

    /// Says whether cuDNN has a way. It must have one for both passes, which share notes and draws.
    fn through_cudnn_attention(
        &mut self,
        it: &Attention,
        is_forward: bool,
        from: &[Typed],
        to: &[Typed],
    ) -> Result<bool> {
        let mut starts = it
            .strides
            .iter()
            .chain(&it.gradient_strides)
            .flat_map(|it| [it.offset, it.batch, it.head, it.row]);
        let is_aligned = starts.all(|it| it.is_multiple_of(LANES))
            && (it.width | it.value_width).is_multiple_of(LANES);
        let is_regular = it.queries > 1 && it.keys > 1 && (!it.causal || it.queries <= it.keys);
        if !from[0].is_bf16() || it.mask.is_some() || !is_aligned || !is_regular {
            return Ok(false);
        }
        let (before, rows) = (self.scratch, it.batch * it.heads * it.queries);
        let extras = Extras { seed: self.scratch(32), sums: self.scratch_of(Float32, rows) };
        let ([q, k, v], [output, notes]) = (
            [from[0], from[1], from[2]],
            if is_forward { [to[0], to[1]] } else { [from[3], from[4]] },
        );
        let (given, gradients) = if is_forward {
            (output, [q, k, v])
        } else {
            (from[GRADIENT_INPUTS - 1], [to[0], to[1], to[2]])
        };
        let forward =
            Graph::attention(format!("attention of {it}"), it, [q, k, v, output, notes], &extras);
        let backward = Graph::attention_gradient(
            format!("attention backward of {it}"),
            it,
            ([q, k, v, output, notes, given], gradients),
            &extras,
        );
        let (Some(of_forward), Some(of_backward)) =
            ((self.target.choose)(&forward)?, (self.target.choose)(&backward)?)
        else {
            self.scratch = before;
            return Ok(false);
        };
        if let Some(dropout) = it.dropout {
            let launch =
                Launch::over(Family::Attention.kernel("dropout_seed"), 1).writes(extras.seed);
            self.launch(launch.reads(self.target.fixtures.key()).value(dropout.stream));
        }

        let [q, k, v, output] = it.shapes().map(|shape| 2 * shape.iter().product::<usize>());
        let scores = rows * it.keys / if it.causal && it.queries == it.keys { 2 } else { 1 };
        let (graph, engine, cost) = if is_forward {
            let cost = Cost::new("cuDNN attention, bf16", q + k + v, output + 4 * rows);
            (forward, of_forward, Cost { flops: 2 * scores * (it.width + it.value_width), ..cost })
        } else {
            // Its deterministic kernels pass the scores' gradient through the workspace.
            let cost = Cost::new(
                "cuDNN attention backward, bf16",
                q + k + v + 2 * output + 4 * rows + 2 * scores,
                q + k + v + 2 * scores,
            );
            (
                backward,
                of_backward,
                Cost { flops: 2 * scores * (3 * it.width + 2 * it.value_width), ..cost },
            )
        };
        self.run_graph(graph, engine, cost);
        Ok(true)
    }
}
