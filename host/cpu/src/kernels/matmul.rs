//! Dense matmuls.

use trainer_graph::Matmul;

use crate::gemm::{Bias, Gemm, Grid, Operand, Walk, parts};

pub(super) fn describe<'a>(
    product: Matmul,
    left: &'a [f32],
    right: &'a [f32],
    bias: Option<&'a [f32]>,
) -> Gemm<'a> {
    let Matmul { batch, rows, depth, columns, transposed, accumulates } = product;
    let gemm = Gemm {
        batch,
        left: Operand { values: left, grid: dense(rows, depth, transposed[0]) },
        right: Operand { values: right, grid: dense(depth, columns, transposed[1]) },
        output: dense(rows, columns, false),
        bias: if accumulates { Some(Bias::Output) } else { bias.map(Bias::Columns) },
    };
    // The right factor's rows must be contiguous, or be made so. Where the left factor and the
    // result are smaller, as in a dense layer on a small batch, it is cheaper to transpose those.
    let turn_cost = if transposed[0] { 0 } else { rows * depth } + rows * columns;
    if batch == 1 && transposed[1] && !accumulates && turn_cost < depth * columns {
        gemm.transposed()
    } else {
        gemm
    }
}

/// Whether it is a weight's gradient whose depth is cut in parts.
pub(super) fn is_deep(Matmul { rows, depth, columns, transposed, .. }: Matmul) -> bool {
    transposed == [true, false] && parts([rows, depth, columns]) > 1
}

fn dense(rows: usize, columns: usize, transposed: bool) -> Grid {
    let [row_stride, column_stride] = if transposed { [1, rows] } else { [columns, 1] };
    Grid {
        offset: 0,
        batch_stride: rows * columns,
        rows: Walk::new([(rows, row_stride as isize)]),
        columns: Walk::new([(columns, column_stride as isize)]),
    }
}

#[cfg(test)]
mod tests {
    use std::iter::zip;

    use trainer_core::Key;

    use super::*;
    use crate::gemm::Multiplier;
    use crate::testing::{assert_close, numbers, on_every_cpu};

    fn plain_product(product: Matmul, left: &[f32], right: &[f32], bias: &[f32]) -> Vec<f32> {
        let Matmul { batch, rows, depth, columns, transposed, .. } = product;
        let element = |at: usize| {
            let (nth, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            let terms = (0..depth).map(|k| {
                let a = if transposed[0] { k * rows + row } else { row * depth + k };
                let b = if transposed[1] { column * depth + k } else { k * columns + column };
                left[nth * rows * depth + a] * right[nth * depth * columns + b]
            });
            terms.sum::<f32>() + bias.get(nth * columns + column).unwrap_or(&0.0)
        };
        (0..batch * rows * columns).map(element).collect()
    }

    #[test]
    fn matmuls_of_odd_shapes_match_plain_loops() {
        let mut random = Key(2).stream();
        for round in 0..160 {
            let mut bounds = [9, 40, 700];
            bounds.rotate_left(round % 3);
            let [rows, depth, columns] = bounds.map(|bound| 1 + random.below(bound) as usize);
            let [rows, depth, columns] = match round % 20 {
                0 => [rows + 100, depth + 260, 64],
                1 => [columns, depth, rows],
                _ => [rows, depth, columns],
            };
            let batch = if random.chance(0.3) { 2 } else { 1 };
            let transposed = [random.chance(0.5), random.chance(0.5)];
            let product = Matmul { batch, rows, depth, columns, transposed, accumulates: false };
            let [left, right, bias] =
                [rows * depth, depth * columns, columns * random.below(2) as usize]
                    .map(|len| numbers(&mut random, batch * len));

            let gemm = describe(product, &left, &right, (!bias.is_empty()).then_some(&bias));
            let found = on_every_cpu(|dispatcher| {
                let mut output = vec![f32::NAN; batch * rows * columns];
                Multiplier::new(dispatcher).unwrap().run(dispatcher, &gemm, &mut output).unwrap();
                output
            });
            assert_close(&found, &plain_product(product, &left, &right, &bias), &product);
        }
    }

    #[test]
    fn a_matmul_in_a_tree_has_the_bits_of_its_parts_added_in_pairs() {
        let mut random = Key(3).stream();
        for leaves in [2, 4, 8].repeat(6) {
            let [rows, depth, columns] = [70, 32, 150].map(|most| 1 + random.below(most) as usize);
            let part = Matmul {
                batch: 1,
                rows,
                depth,
                columns,
                transposed: [true, false],
                accumulates: false,
            };
            let [left, right] = [rows, columns].map(|it| numbers(&mut random, leaves * depth * it));
            let multiply = |gemm, leaves| {
                on_every_cpu(|dispatcher| {
                    let mut output = vec![f32::NAN; rows * columns];
                    let mut multiplier = Multiplier::new(dispatcher).unwrap();
                    multiplier
                        .run_in_tree(dispatcher, &gemm, leaves, &output.as_mut_slice().into(), None)
                        .unwrap();
                    output
                })
            };
            let parts = left.chunks(depth * rows).zip(right.chunks(depth * columns));
            let mut sums: Vec<_> =
                parts.map(|(left, right)| multiply(describe(part, left, right, None), 1)).collect();
            while sums.len() > 1 {
                let add = |pair: &[Vec<f32>]| zip(&pair[0], &pair[1]).map(|(a, b)| a + b).collect();
                sums = sums.chunks(2).map(add).collect();
            }
            let whole = Matmul { depth: leaves * depth, ..part };
            assert_eq!(multiply(describe(whole, &left, &right, None), leaves), sums[0]);
        }
    }
}
