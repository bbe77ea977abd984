//! How a sharded run divides the parameters among ranks, and the gradient into buckets. Neither
//! splits a tensor.

use std::ops::Range;

use super::{BufferRule, Layout};

/// About how many buckets a gradient is made in.
const BUCKETS: usize = 32;
/// A GPU picks kernels by their operands' alignment, up to this many floats. So a gradient that
/// moves keeps its alignment, and with that its bits.
pub(crate) const ALIGNED_FLOATS: usize = 16;

impl Layout {
    /// Where that parameter's gradient starts within each sum, or where the last one's ends.
    pub fn gradient_edge(&self, parameter: usize) -> usize {
        let length =
            self.parameters.last().map(|it| it.gradient + self.slots[it.slot].buffer.count);
        self.parameters.get(parameter).map_or(length.unwrap_or(0), |it| it.gradient)
    }

    /// The parameters that each rank owns: consecutive ones, of sizes as equal as whole tensors allow.
    pub fn shards(&self, ranks: usize) -> Vec<Range<usize>> {
        let length = self.gradient_edge(self.parameters.len());
        let edge = |rank: usize| match rank == ranks {
            true => self.parameters.len(),
            false => self.parameters.partition_point(|it| {
                it.gradient + self.slots[it.slot].buffer.count / 2 < length * rank / ranks
            }),
        };
        (0..ranks).map(|rank| edge(rank)..edge(rank + 1)).collect()
    }

    /// For the owner of these parameters. All that passes read is where it was, and it has master
    /// weights, moments and gradients for these alone. Any other master's `buffer` means nothing there.
    pub fn shard(&self, owned: Range<usize>) -> Self {
        let [first, end] = [owned.start, owned.end].map(|it| self.gradient_edge(it));
        let mut shard = Self { parameters: self.parameters[owned].into(), ..self.clone() };
        shard.place_masters();
        let mut length = 0;
        let mut reserve = |was: usize, floats: usize| {
            length += (was - length) % ALIGNED_FLOATS + floats;
            length - floats
        };
        for sum in &mut shard.gradients {
            sum.offset = reserve(sum.offset + first, end - first);
        }
        shard.tail_start = reserve(self.tail_start, self.tail().len());
        let shift = self.tail_start - shard.tail_start;
        shard.grad_len -= shift;
        for parameter in &mut shard.parameters {
            parameter.gradient -= first;
            parameter.flag -= shift;
        }
        for update in &mut shard.updates {
            if let BufferRule::Average { offset, .. } = &mut update.rule {
                *offset -= shift;
            }
        }
        shard
    }

    /// The one with the most floats.
    pub fn largest_shard(&self, ranks: usize) -> Self {
        let floats = |it: &Range<usize>| self.gradient_edge(it.end) - self.gradient_edge(it.start);
        self.shard(self.shards(ranks).into_iter().max_by_key(floats).unwrap_or_default())
    }

    /// All of the gradient buffer, in the order that a backward pass tends to finish it: the last
    /// layers first, and the tail last.
    pub fn buckets(&self) -> Vec<Range<usize>> {
        let length = self.gradient_edge(self.parameters.len());
        let (mut of_one_sum, mut end) = (Vec::new(), length);
        for start in self.parameters.iter().rev().map(|it| it.gradient) {
            if start < end && (start == 0 || end - start >= length / BUCKETS) {
                of_one_sum.push(start..std::mem::replace(&mut end, start));
            }
        }
        let sums = self.gradients.iter().map(|sum| sum.offset);
        let all = sums.flat_map(|at| of_one_sum.iter().map(move |it| at + it.start..at + it.end));
        all.chain([self.tail()]).collect()
    }
}
