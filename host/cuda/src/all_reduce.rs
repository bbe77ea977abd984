//! The fixed summation tree, over NCCL.
//!
//! It is the shared-memory all-reduce with sends in place of reads: each rank is sent its share of
//! the columns of every subtree, finishes the tree there, and all gather the shares. That is done a
//! bucket at a time, on its own stream, while the last micro-batch's backward pass still runs.

use std::ops::Range;

use trainer_base::Fault;
use trainer_collective::tree::{Stack, Subtree, finishing_joins, subtrees};
use trainer_collective::{AllReduce, Extent, ShmAllReduce, self_test};
use trainer_graph::{Device, ShardDevice};

use crate::communicator::{Communicator, GroupOptions, Transfer, on_device};
use crate::driver::{Address, Event, Memory};
use crate::{Cuda, GradBuffer};

type Result<T> = std::result::Result<T, Fault>;

/// The buffer length of the [`ShmAllReduce`] that the hosts use for rendezvous: NCCL's id, as
/// floats.
pub const RENDEZVOUS_FLOATS: usize = 128;

/// Shares start on a cache line of the device.
const SHARE_UNIT: usize = 32;

fn bytes(floats: usize) -> usize {
    floats * size_of::<f32>()
}

pub struct NcclAllReduce {
    /// Made for the first all-reduce, so that [`AllReduce::awaited`] covers the wait for it. It is
    /// aborted first, since freeing memory waits for its kernels.
    communicator: Option<Communicator>,
    /// A slow peer is waited for here, where it can show that it is making progress.
    hosts: ShmAllReduce,
    options: GroupOptions,
    is_exact: bool,
    slots: Vec<GradBuffer>,
    stack: Stack<usize>,
    /// Additions of slots, as (into, from), that wait so that they can go bucket by bucket.
    owed: Vec<(usize, usize)>,
    /// This rank's share of each subtree of the others, and then all ranks' finished shares.
    landing: Memory,
    /// Behind the work that fills the first slot, for an extent of it.
    filled: Event,
    reduced: Event,
    /// An all-reduce has begun, and has not delivered.
    is_waiting: bool,
}

impl NcclAllReduce {
    pub fn join(device: &Cuda, hosts: ShmAllReduce, options: GroupOptions) -> Result<Self> {
        Ok(Self {
            communicator: None,
            slots: vec![
                device.new_buffer(options.chunk.unwrap_or(device.grad_len())).map_err(on_device)?,
            ],
            filled: Event::new().map_err(on_device)?,
            stack: Stack::default(),
            owed: Vec::new(),
            landing: Memory::default(),
            reduced: Event::new().map_err(on_device)?,
            is_waiting: false,
            hosts,
            options,
            is_exact: device.settings.is_exact,
        })
    }

    fn pay_owed(&mut self, device: &mut Cuda) -> Result<()> {
        for (into, from) in self.owed.drain(..) {
            let (lower, upper) = self.slots.split_at_mut(from);
            device.add(&mut lower[into], &upper[0]).map_err(on_device)?;
        }
        Ok(())
    }

    /// Leaves the sum of everyone's subtrees in the bucket of the first slot.
    fn reduce_in_order(
        &self,
        bucket: &Range<usize>,
        (edges, receiver): (&[usize], Option<usize>),
        device: &Cuda,
        nccl: &Communicator,
    ) -> Result<()> {
        let GroupOptions { rank, ranks, .. } = self.options;
        let share = share_of(bucket, ranks);
        let columns = |rank: usize| {
            let edge = |rank: usize| (bucket.start + rank * share).min(bucket.end);
            edge(rank)..edge(rank + 1)
        };
        let held: Vec<_> =
            edges.windows(2).map(|pair| subtrees(pair[0]..pair[1]).count()).collect();
        let (own, landing) =
            (columns(rank), |nth: usize| self.landing.address + bytes(nth * share) as u64);
        let place = |holder: usize, nth: usize| -> Address {
            if holder == rank {
                return self.slots[nth].at(own.start);
            }
            landing(ranks + held[..holder].iter().sum::<usize>() + nth)
        };

        let mut transfers = Vec::new();
        for peer in (0..ranks).filter(|&peer| peer != rank) {
            let theirs = columns(peer);
            let sent = self.slots[..held[rank]].iter().filter(|_| !theirs.is_empty());
            transfers.extend(sent.map(|slot| Transfer::Send {
                from: slot.at(theirs.start),
                floats: theirs.len(),
                peer,
            }));
            let received = (0..held[peer]).filter(|_| !own.is_empty());
            transfers.extend(received.map(|nth| Transfer::Receive {
                to: place(peer, nth),
                floats: own.len(),
                peer,
            }));
        }
        if !transfers.is_empty() {
            nccl.exchange(&transfers)?;
        }

        let (mut joins, stream) = (Vec::new(), &nccl.stream);
        finishing_joins(edges, place, &mut joins, &mut Stack::default());
        if !own.is_empty() {
            let first = held.iter().position(|&count| count > 0).unwrap_or(0);
            let add = |&(into, from): &(Address, Address)| {
                device.enqueue_add(stream, into, from, own.len())
            };
            joins.iter().try_for_each(add).map_err(on_device)?;
            stream.copy(landing(rank), place(first, 0), bytes(own.len())).map_err(on_device)?;
        }
        match receiver {
            None => nccl.all_gather(landing(0), share)?,
            Some(peer) if peer != rank => {
                let send = Transfer::Send { from: landing(rank), floats: own.len(), peer };
                return if own.is_empty() { Ok(()) } else { nccl.exchange(&[send]) };
            }
            Some(_) => {
                let peers = (0..ranks).filter(|&peer| peer != rank && !columns(peer).is_empty());
                let receive = |peer| Transfer::Receive {
                    to: landing(peer),
                    floats: columns(peer).len(),
                    peer,
                };
                let receives = Vec::from_iter(peers.map(receive));
                if !receives.is_empty() {
                    nccl.exchange(&receives)?;
                }
            }
        }
        stream
            .copy(self.slots[0].at(bucket.start), landing(0), bytes(bucket.len()))
            .map_err(on_device)
    }

    /// With no `extent`, it takes the device's buckets, each as the backward pass finishes it.
    fn reduce_buckets(
        &mut self,
        edges: &[usize],
        extent: Option<Extent>,
        device: &Cuda,
    ) -> Result<&GradBuffer> {
        let buckets = match extent {
            Some(extent) => vec![(0..extent.floats, &self.filled)],
            None => device.buckets.iter().cloned().zip(&device.finished).collect(),
        };
        // NCCL's own sum would turn a weight of -0 into 0.
        let (ranks, is_exact) = (self.options.ranks, self.is_exact || extent.is_some());
        let all_subtrees: usize =
            edges.windows(2).map(|pair| subtrees(pair[0]..pair[1]).count()).sum();
        let widest = buckets.iter().map(|(bucket, _)| share_of(bucket, ranks)).max().unwrap_or(0);
        self.landing
            .at_least(bytes((ranks + all_subtrees) * widest * usize::from(is_exact)))
            .map_err(on_device)?;

        self.is_waiting = true;
        if self.communicator.is_none() {
            let (options, limits) = (self.options.clone(), device.settings.limits);
            self.communicator =
                Some(Communicator::join(|id| self.hosts.broadcast(id), options, limits)?);
        }
        self.hosts.barrier()?;
        let nccl = self.communicator.as_ref().expect("it has just been made");
        for (bucket, finished) in &buckets {
            nccl.stream.wait_for(finished).map_err(on_device)?;
            for &(into, from) in &self.owed {
                let [into, from] = [into, from].map(|slot| self.slots[slot].at(bucket.start));
                device.enqueue_add(&nccl.stream, into, from, bucket.len()).map_err(on_device)?;
            }
            match is_exact {
                true => self.reduce_in_order(
                    bucket,
                    (edges, extent.and_then(|it| it.receiver)),
                    device,
                    nccl,
                )?,
                false => nccl.all_reduce(self.slots[0].at(bucket.start), bucket.len())?,
            }
        }
        self.owed.clear();
        nccl.stream.record(&self.reduced).map_err(on_device)?;
        // Its own GPU first: if that one hangs, this rank is to blame, and not one that waits for it.
        let stall = device.settings.limits.stall;
        buckets.last().map_or(Ok(()), |(_, last)| last.wait(stall)).map_err(on_device)?;
        nccl.wait_for(&self.reduced)?;
        // A peer that fails or aborts lets its kernels run to their end, sending whatever their
        // buffers hold. Such a peer never reaches this barrier.
        self.hosts.barrier()?;
        self.is_waiting = false;
        Ok(&self.slots[0])
    }
}

/// The columns of a bucket that each rank finishes. The last ranks may have fewer, or none.
fn share_of(bucket: &Range<usize>, ranks: usize) -> usize {
    bucket.len().div_ceil(ranks).next_multiple_of(SHARE_UNIT)
}

impl AllReduce<Cuda> for NcclAllReduce {
    fn self_test(&mut self, device: &mut Cuda) -> Result<()> {
        let GroupOptions { rank, ranks, chunk, .. } = self.options;
        let (floats, edges) = (chunk.unwrap_or(device.grad_len()), Vec::from_iter(0..=ranks));
        let mut values = vec![0.0; floats];
        self_test::fill(&mut values, rank);
        let leaf = self.next_leaf(device)?;
        device.upload(leaf, &values).map_err(on_device)?;
        self.push(Subtree::leaf(rank), device)?;
        let grads = match chunk {
            Some(_) => self.reduce_extent(&edges, Extent { floats, receiver: None }, device)?,
            None => self.reduce(&edges, device)?,
        };
        self_test::check(&device.download(grads, 0..floats).map_err(on_device)?, ranks)
    }

    fn next_leaf(&mut self, device: &mut Cuda) -> Result<&mut GradBuffer> {
        self.pay_owed(device)?;
        if self.slots.len() == self.stack.depth() {
            self.slots.push(device.new_grad_buffer().map_err(on_device)?);
        }
        Ok(&mut self.slots[self.stack.depth()])
    }

    fn push(&mut self, subtree: Subtree, _: &mut Cuda) -> Result<()> {
        self.stack.push(subtree, self.stack.depth());
        self.owed.extend(std::iter::from_fn(|| self.stack.join_siblings()));
        Ok(())
    }

    fn reduce(&mut self, edges: &[usize], device: &mut Cuda) -> Result<&GradBuffer> {
        let (ranks, is_idle) = (self.options.ranks, self.stack.depth() == 0);
        if ranks == 1 || !self.is_exact {
            self.owed.extend(std::iter::from_fn(|| self.stack.join_top()));
        }
        self.stack.clear();
        if is_idle {
            device.clear(&mut self.slots[0]).map_err(on_device)?;
        }
        if ranks == 1 {
            return self.pay_owed(device).map(|()| &self.slots[0]);
        }
        self.reduce_buckets(edges, None, device)
    }

    fn reduce_extent(
        &mut self,
        edges: &[usize],
        extent: Extent,
        device: &mut Cuda,
    ) -> Result<&GradBuffer> {
        self.stack.clear();
        if self.options.ranks == 1 {
            return Ok(&self.slots[0]);
        }
        device.context.stream.record(&self.filled).map_err(on_device)?;
        self.reduce_buckets(edges, Some(extent), device)
    }

    /// NCCL does not say whom it waits for, so after the hosts' barrier, all peers are suspects.
    fn awaited(&self) -> Vec<usize> {
        let (GroupOptions { rank, ranks, .. }, absent) =
            (&self.options, Vec::from_iter(self.hosts.absent()));
        if absent.is_empty() && self.is_waiting {
            return (0..*ranks).filter(|peer| peer != rank).collect();
        }
        absent
    }
}
