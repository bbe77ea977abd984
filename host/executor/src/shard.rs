//! A rank's part in a sharded step.
//!
//! A step goes in rounds of one micro-batch a rank. As a bucket of the round's gradients is made, the
//! ranks add it up for its owner, who adds that to the earlier rounds' in the same fixed tree. Each
//! owner then steps its parameters, and sends all ranks what their passes read of those.

use std::iter::from_fn;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, pod_read_unaligned};
use trainer_base::Fault;
use trainer_base::watch::Cancel;
use trainer_collective::tree::{Stack, Subtree, subtrees};
use trainer_collective::{AllReduce, Extent};
use trainer_control::Outcome;
use trainer_graph::{Buffer, Layout, Place};

use crate::backend::{Backend, on_device};
use crate::steps::outcome;

/// A halt waits this long for each exchange of an update. If some ranks applied a step and others did
/// not, the run would have to go back to the verified state.
const GRACE: Duration = Duration::from_secs(2);

/// Floats of a bucket that are exchanged at once.
struct Chunk {
    within_bucket: Range<usize>,
    /// All ranks need the gradient buffer's tail.
    owner: Option<usize>,
    /// Where they start in a partial sum, if this rank keeps them.
    kept_at: Option<usize>,
}

/// A subtree of a round, and how its sum joins the partial sums.
struct Summand {
    /// Rank `r` holds its leaves `edges[r]..edges[r + 1]`.
    edges: Vec<usize>,
    /// The partial sum that it becomes, unless it is added to one at once.
    level: usize,
    /// As (into, from). The first, if there is one, is from its own level.
    joins: Vec<(usize, usize)>,
}

/// The micro-batches that the ranks compute at one time.
pub struct Round(Vec<Summand>);

pub struct Shard {
    whole: Arc<Layout>,
    own: Arc<Layout>,
    rank: usize,
    /// By rank.
    parameters: Vec<Range<usize>>,
    buckets: Vec<Vec<Chunk>>,
    chunk: usize,
    cancel: Cancel,
}

/// The floats from one partial sum to the next. Each starts on a cache line.
fn sum_stride(shard: &Layout) -> usize {
    shard.grad_len().next_multiple_of(16)
}

fn in_chunks(floats: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    floats.clone().step_by(most).map(move |start| start..floats.end.min(start + most))
}

impl Shard {
    pub fn new(
        whole: Arc<Layout>,
        (rank, ranks): (usize, usize),
        chunk: usize,
        cancel: Cancel,
    ) -> Self {
        let parameters = whole.shards(ranks);
        let own = Arc::new(whole.shard(parameters[rank].clone()));
        // Each span of the gradient buffer, with its owner and its start in this rank's layout.
        let mut spans = vec![(whole.tail(), None, own.tail().start)];
        for (sum, own_sum) in whole.gradients().iter().zip(own.gradients()) {
            let edge = |parameter| sum.offset + whole.gradient_edge(parameter);
            let owned = parameters.iter().enumerate();
            spans
                .extend(owned.map(|(owner, it)| {
                    (edge(it.start)..edge(it.end), Some(owner), own_sum.offset)
                }));
        }
        let chunks_of = |bucket: Range<usize>| {
            let chunks = spans.iter().flat_map(|&(ref span, owner, start)| {
                let both = span.start.max(bucket.start)..span.end.min(bucket.end);
                in_chunks(both, chunk).map(move |it| Chunk {
                    within_bucket: it.start - bucket.start..it.end - bucket.start,
                    owner,
                    kept_at: owner
                        .is_none_or(|it| it == rank)
                        .then(|| start + it.start - span.start),
                })
            });
            chunks.collect()
        };
        let buckets = whole.buckets().into_iter().map(chunks_of).collect();
        Self { whole, own, rank, parameters, buckets, chunk, cancel }
    }

    /// The floats of all the partial sums that the owner of a `shard` may hold, in a step of so many leaves.
    pub fn sums_len(shard: &Layout, leaves: usize) -> usize {
        leaves.max(2).ilog2() as usize * sum_stride(shard)
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.own
    }

    pub fn owned(&self) -> Range<usize> {
        self.parameters[self.rank].clone()
    }

    pub fn buckets(&self) -> usize {
        self.buckets.len()
    }

    pub fn rounds(&self, leaves: usize) -> Vec<Round> {
        let (ranks, mut stack) = (self.parameters.len(), Stack::default());
        let mut summand = |subtree: Subtree, round_start: usize| {
            let level = stack.depth();
            stack.push(subtree, level);
            let mut joins = Vec::from_iter(from_fn(|| stack.join_siblings()));
            if subtree.first + subtree.size() == leaves {
                joins.extend(from_fn(|| stack.join_top()));
            }
            let edge = |rank: usize| {
                (round_start + rank).saturating_sub(subtree.first).min(subtree.size())
            };
            Summand { edges: (0..=ranks).map(edge).collect(), level, joins }
        };
        let round = |it: Range<usize>| {
            Round(subtrees(it.clone()).map(|subtree| summand(subtree, it.start)).collect())
        };
        in_chunks(0..leaves, ranks).map(round).collect()
    }

    /// Adds up the round's `nth` bucket. This rank's is `made` unless it has no samples.
    pub fn add_bucket<D: Backend>(
        &self,
        (device, all_reduce): (&mut D, &mut D::AllReduce),
        Round(summands): &Round,
        nth: usize,
        made: Option<Buffer>,
    ) -> Result<(), Fault> {
        let stride = sum_stride(&self.own);
        for Chunk { within_bucket, owner, kept_at } in &self.buckets[nth] {
            let extent = Extent { floats: within_bucket.len(), receiver: *owner };
            for Summand { edges, level, joins } in summands {
                let sum =
                    self.exchange(
                        device,
                        all_reduce,
                        (edges, extent),
                        |device, leaf| match made {
                            Some(bucket) => {
                                device.copy_out(bucket.part(within_bucket.clone()), leaf)
                            }
                            None => device.clear(leaf),
                        },
                    )?;
                let Some(start) = kept_at else { continue };
                let at = |level: usize| {
                    Buffer::floats(Place::GradBuffer(level * stride + start), extent.floats)
                };
                let added = match &joins[..] {
                    [] => device.copy_in(at(*level), sum),
                    [(first, _), rest @ ..] => device.add_in(at(*first), sum).and_then(|()| {
                        rest.iter()
                            .try_for_each(|&(into, from)| device.add_sums(at(into), at(from)))
                    }),
                };
                added.map_err(on_device)?;
            }
        }
        Ok(())
    }

    /// The sum of the squares of the whole gradient, once its last round is in. No rank has it until all
    /// have measured theirs.
    pub fn measure<D: Backend>(
        &self,
        (device, all_reduce): (&mut D, &mut D::AllReduce),
    ) -> Result<f64, Fault> {
        // A byte to a float, and zeros for the other ranks', so that adding them changes none.
        let mut bytes = vec![0.0; self.whole.parameters().len() * size_of::<f64>()];
        let own = device.measure().map_err(on_device)?;
        let places = bytes[self.owned().start * size_of::<f64>()..].iter_mut();
        places.zip(cast_slice::<_, u8>(&own)).for_each(|(place, &byte)| *place = f32::from(byte));
        let (edges, mut all) = (Vec::from_iter(0..=self.parameters.len()), Vec::new());
        for part in bytes.chunks(self.chunk) {
            let extent = Extent { floats: part.len(), receiver: None };
            let sum = self.cancel.deferring(GRACE, || {
                self.exchange(device, all_reduce, (&edges, extent), |device, leaf| {
                    device.upload(leaf, part)
                })
            })?;
            all.extend(
                device.download(sum, 0..part.len()).map_err(on_device)?.iter().map(|&it| it as u8),
            );
        }
        Ok(all.chunks(size_of::<f64>()).fold(0.0, |sum, it| sum + pod_read_unaligned::<f64>(it)))
    }

    /// If the gradient is not finite, nothing changes. After any other fault the state is of no step.
    pub fn update<D: Backend>(
        &self,
        (device, all_reduce): (&mut D, &mut D::AllReduce),
        squares: f64,
        rates: &[f64],
    ) -> Result<Outcome, Fault> {
        let mut totals = vec![0.0; self.whole.total_names().len()];
        let result = device.step_parameters(squares, rates, &mut totals).map_err(on_device)?;
        let outcome = outcome(result, totals)?;
        for (owner, owned) in self.parameters.iter().enumerate() {
            let edges =
                Vec::from_iter((0..=self.parameters.len()).map(|rank| usize::from(rank > owner)));
            // A lone leaf is only copied, so bfloat16s can travel as floats, two to each.
            let as_floats = |it: Buffer| Buffer::floats(it.place, it.bytes() / size_of::<f32>());
            let all = self.whole.weights(owned.clone()).map(as_floats);
            for weights in all.flat_map(|it| it.pieces(self.chunk)) {
                let extent = Extent { floats: weights.count, receiver: None };
                let sent = self.cancel.deferring(GRACE, || {
                    self.exchange(device, all_reduce, (&edges, extent), |device, leaf| {
                        device.copy_out(weights, leaf)
                    })
                })?;
                if owner != self.rank {
                    device.copy_in(weights, sent).map_err(on_device)?;
                }
            }
        }
        all_reduce.release();
        device.step_buffers(rates).map(|()| outcome).map_err(on_device)
    }

    /// Adds the leaves that `edges` give to the ranks. If this one has one, `fill` writes it.
    fn exchange<'a, D: Backend>(
        &self,
        device: &mut D,
        all_reduce: &'a mut D::AllReduce,
        (edges, extent): (&[usize], Extent),
        fill: impl FnOnce(&mut D, &mut D::GradBuffer) -> trainer_core::Result<()>,
    ) -> Result<&'a D::GradBuffer, Fault> {
        if edges[self.rank] < edges[self.rank + 1] {
            let leaf = all_reduce.next_leaf(device)?;
            fill(device, leaf).map_err(on_device)?;
            all_reduce.push(Subtree::leaf(edges[self.rank]), device)?;
        }
        all_reduce.reduce_extent(edges, extent, device)
    }
}
