//! Reading elements by index, and the gradient of that.

use bytemuck::Pod;
use trainer_core::{Result, bail};
use trainer_graph::{Lines, Lookup};

use super::reduce::{COLUMNS, add_pairs};
use crate::dispatcher::{Dispatcher, task_len};
use crate::gemm::MOST_LEAVES;

pub(super) fn gather<T: Pod + Send + Sync>(
    dispatcher: &Dispatcher,
    lookup: Lookup,
    values: &[T],
    indices: &[i64],
    output: &mut [T],
) -> Result<()> {
    let Lookup { lines: Lines { length, inner, .. }, picks, shared } = lookup;
    check(indices, length)?;
    dispatcher.chunks(output, task_len(inner, inner), &|start, chunk| {
        for (row, nth) in chunk.chunks_exact_mut(inner).zip(start / inner..) {
            let matrix = &values[nth / picks * length * inner..];
            if shared {
                row.copy_from_slice(&matrix[indices[nth % picks] as usize * inner..][..inner]);
            } else {
                for (column, (y, &index)) in row.iter_mut().zip(&indices[nth * inner..]).enumerate()
                {
                    *y = matrix[index as usize * inner + column];
                }
            }
        }
    });
    Ok(())
}

/// One task owns each matrix of the output, so repeated indices add up in their own order.
pub(super) fn scatter_add(
    dispatcher: &Dispatcher,
    lookup: Lookup,
    gradient: &[f32],
    indices: &[i64],
    output: &mut [f32],
) -> Result<()> {
    let Lookup { lines: Lines { length, inner, .. }, picks, shared } = lookup;
    check(indices, length)?;
    let size = length * inner;
    dispatcher.chunks(output, task_len(size, picks * inner), &|start, chunk| {
        for (matrix, outer) in chunk.chunks_exact_mut(size).zip(start / size..) {
            for pick in 0..picks {
                let first = (outer * picks + pick) * inner;
                let row = &gradient[first..][..inner];
                if shared {
                    let sums = &mut matrix[indices[pick] as usize * inner..];
                    sums.iter_mut().zip(row).for_each(|(sum, part)| *sum += part);
                } else {
                    for (column, (part, &index)) in row.iter().zip(&indices[first..]).enumerate() {
                        matrix[index as usize * inner + column] += part;
                    }
                }
            }
        }
    });
    Ok(())
}

/// The tree's sum of what [`scatter_add`] would make of zeros for each of several micro-batches, of
/// one table and shared indices. Rows that none has read are only cleared.
pub(super) fn scatter_in_tree(
    dispatcher: &Dispatcher,
    Lookup { lines: Lines { length, inner, .. }, picks, .. }: Lookup,
    (gradient, indices): (&[f32], &[i64]),
    sorted: &mut Vec<[usize; 2]>,
    output: &mut [f32],
) -> Result<()> {
    check(indices, length)?;
    sorted.clear();
    sorted.extend(indices.iter().enumerate().map(|(pick, &index)| [index as usize, pick]));
    sorted.sort_unstable();
    dispatcher.chunks(output, task_len(inner, inner), &|start, chunk| {
        chunk.fill(0.0);
        let [first, end] = [start, start + chunk.len()]
            .map(|at| sorted.partition_point(|&[row, _]| row < at / inner));
        for same in sorted[first..end].chunk_by(|a, b| a[0] == b[0]) {
            let row = &mut chunk[same[0][0] * inner - start..][..inner];
            for (part, column) in row.chunks_mut(COLUMNS).zip((0..).step_by(COLUMNS)) {
                let mut sums = [[0.0; COLUMNS]; MOST_LEAVES];
                for &[_, pick] in same {
                    let terms = &gradient[pick * inner + column..][..part.len()];
                    sums[pick / picks].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                }
                part.copy_from_slice(&add_pairs(&mut sums[..indices.len() / picks])[..part.len()]);
            }
        }
    });
    Ok(())
}

pub(super) fn check(indices: &[i64], length: usize) -> Result<()> {
    match indices.iter().find(|index| !(0..length as i64).contains(index)) {
        Some(index) => bail!("index {index} is out of range for a dimension of {length}"),
        None => Ok(()),
    }
}
