//! The all-reduce among the ranks of one machine. With several machines it continues over a
//! [`TcpAllReduce`].
//!
//! Each rank keeps its stack of partial sums in its own slots. An all-reduce is: a barrier; each
//! rank finishes the tree for its share of the columns, across all ranks' slots; another barrier.
//! The sum is then in the slot of the first subtree, where all read it, and a third barrier, which
//! a rank reaches early and awaits late, keeps that from being written meanwhile. So outside an
//! all-reduce a slot has one user, and inside it a column has one. With several machines the ranks
//! make their machine's subtrees instead, and the first rank exchanges those over TCP while the
//! others wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;
use std::{io, thread};

use rustix::thread::futex;
use trainer_base::limits::Time;
use trainer_base::watch::{Cancel, Poll, WAITING, Wait, moved, note_progress};
use trainer_base::{Fault, SharedFile};

use crate::memory::{Memory, ShmLayout};
use crate::tcp::TcpAllReduce;
use crate::tree::{Stack, Subtree, deepest_stack, finishing_joins, sibling_joins};
use crate::waiting::{SPIN, TIMEOUT_SETTING};
use crate::{PeerListener, Topology, self_test};

/// Columns taken through the whole tree at once, so that they stay in the cache.
pub(crate) const BLOCK: usize = 2048;

/// Which floats of the buffers are added up, and for whom.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// From the start.
    pub floats: usize,
    /// The one group rank that gets the sum. With none, all do.
    pub receiver: Option<usize>,
}

/// The last sum lies in a slot that its rank may not write until all have read it.
#[derive(Clone, Copy, PartialEq)]
enum LastSum {
    BeingRead,
    /// By this rank.
    Released,
    Gone,
}

/// One rank's end of the all-reduce. After an error it panics if it is used again.
pub struct ShmAllReduce {
    memory: Arc<Memory>,
    /// Among this machine's.
    rank: usize,
    /// The group rank of this machine's first rank, and the number of ranks on all machines.
    first_group_rank: usize,
    world_size: usize,
    /// With several machines, the first rank of each has it.
    tcp: Option<TcpAllReduce>,
    /// It is waiting for that rank, which is not to blame while it talks to other machines.
    awaits_first_rank: bool,
    /// An all-reduce has begun and not ended, so peers may still be at this rank's slots.
    is_reducing: bool,
    last_sum: LastSum,
    has_freed_slots: bool,
    stack: Stack<usize>,
    /// The additions that finish the tree, as (into, from) slots.
    joins: Vec<(usize, usize)>,
    patience: Time,
    cancel: Cancel,
}

impl ShmAllReduce {
    /// A wait for peers ends on `cancel`, or when no rank's pulse has moved for `patience`.
    pub fn join(
        shared: &SharedFile,
        shm_layout: ShmLayout,
        rank: usize,
        patience: Time,
        cancel: Cancel,
    ) -> io::Result<Self> {
        let map = shared.map_shared()?;
        if map.len() != shm_layout.bytes() || rank >= shm_layout.ranks {
            return Err(io::Error::other("the ranks disagree on the size of the gradient"));
        }
        let (memory, joins) = (Arc::new(Memory::new(map, shm_layout)), Vec::new());
        Ok(Self {
            memory,
            rank,
            first_group_rank: 0,
            world_size: shm_layout.ranks,
            tcp: None,
            awaits_first_rank: false,
            is_reducing: false,
            last_sum: LastSum::Gone,
            has_freed_slots: false,
            stack: Stack::default(),
            joins,
            patience,
            cancel,
        })
    }

    /// Makes it one machine's part of a larger all-reduce. A broken connection is a fault once no
    /// cancel has explained it for `grace`.
    pub fn across(
        mut self,
        peer_listener: &PeerListener,
        topology: Topology,
        grace: Time,
    ) -> io::Result<Self> {
        (self.first_group_rank, self.world_size) =
            (topology.local_ranks().start, topology.rank_offsets[topology.addresses.len()]);
        if self.rank == 0 && self.has_other_machines() {
            let (times, cancel) = ([self.patience, grace], self.cancel.clone());
            self.tcp = Some(TcpAllReduce::open(peer_listener, topology, times, cancel)?);
        }
        Ok(self)
    }

    fn has_other_machines(&self) -> bool {
        self.world_size > self.memory.shm_layout.ranks
    }

    /// The bytes of gradients that this rank has sent to other machines.
    pub fn bytes_sent(&self) -> u64 {
        self.tcp.as_ref().map_or(0, |tcp| tcp.bytes_sent)
    }

    /// Tells the ranks that wait in `shared` that one on another machine is making progress.
    pub fn relay_pulse(shared: &SharedFile) -> io::Result<()> {
        let shm_layout = ShmLayout { ranks: 0, length: 0, leaves: 0 };
        Memory::new(shared.map_shared()?, shm_layout).pulse().fetch_add(1, Relaxed);
        Ok(())
    }

    /// A function that tells waiting peers that this rank is making progress.
    pub fn pulse(&self) -> impl Fn() + Send + Sync + use<> {
        let memory = self.memory.clone();
        move || _ = memory.pulse().fetch_add(1, Relaxed)
    }

    fn top_slot(&self) -> usize {
        assert!(!self.is_reducing, "an all-reduce is used again after it failed");
        assert!(self.stack.depth() < deepest_stack(self.memory.shm_layout.leaves));
        self.memory.shm_layout.first_slot(self.rank) + self.stack.depth()
    }

    /// Where the next micro-batch's gradient goes.
    pub fn next_leaf(&mut self) -> Result<&mut [f32], Fault> {
        self.await_readers()?;
        // SAFETY: outside an all-reduce, only this rank uses its slots.
        Ok(unsafe { self.memory.write(self.top_slot(), &(0..self.memory.shm_layout.length)) })
    }

    /// Says that this rank has read the last sum. It never waits.
    pub fn release(&mut self) {
        if self.last_sum == LastSum::BeingRead {
            self.last_sum = LastSum::Released;
            self.arrive();
        }
    }

    fn await_readers(&mut self) -> Result<(), Fault> {
        self.release();
        if self.last_sum == LastSum::Released {
            self.await_peers()?;
            self.last_sum = LastSum::Gone;
        }
        Ok(())
    }

    /// Takes in what was written to [`next_leaf`](Self::next_leaf) as the sum of `subtree`, calling
    /// `add(into, from)` for each larger one that it completes.
    pub fn push<E>(
        &mut self,
        subtree: Subtree,
        mut add: impl FnMut(&mut [f32], &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.stack.push(subtree, self.top_slot());
        let all = 0..self.memory.shm_layout.length;
        while let Some((into, from)) = self.stack.join_siblings() {
            // SAFETY: two different slots of this rank's, outside an all-reduce.
            unsafe { add(self.memory.write(into, &all), self.memory.read(from, &all))? };
        }
        Ok(())
    }

    /// The sum of all leaves. Group rank `s` must have pushed leaves `edges[s]..edges[s + 1]`.
    pub fn reduce(&mut self, edges: &[usize]) -> Result<&[f32], Fault> {
        self.reduce_extent(edges, Extent { floats: self.memory.shm_layout.length, receiver: None })
    }

    pub fn reduce_extent(&mut self, edges: &[usize], extent: Extent) -> Result<&[f32], Fault> {
        let has_failed = std::mem::replace(&mut self.is_reducing, true);
        assert!(!has_failed, "an all-reduce is used again after it failed");
        self.await_readers()?;
        let shm_layout = self.memory.shm_layout;
        let (all, slot) = (0..extent.floats, |rank, nth| shm_layout.first_slot(rank) + nth);
        let own_edges = &edges[self.first_group_rank..][..=shm_layout.ranks];
        let result = slot(own_edges.windows(2).position(|it| it[0] < it[1]).unwrap_or(0), 0);
        if self.has_other_machines() {
            sibling_joins(own_edges, slot, &mut self.joins, &mut self.stack);
            let own: Vec<_> = [result].into_iter().chain(self.stack.places().skip(1)).collect();
            self.stack.clear();
            self.add_up(extent.floats)?;
            self.on_first_rank(|tcp, memory| {
                // SAFETY: the slots all differ, and the machine's other ranks wait for this one.
                let write = |&slot: &usize| unsafe { memory.write(slot, &all) };
                let mut own: Vec<_> = own.iter().map(write).collect();
                tcp.reduce(edges, &mut own, extent.receiver, memory.pulse())
            })?;
        } else {
            finishing_joins(edges, slot, &mut self.joins, &mut self.stack);
            self.add_up(extent.floats)?;
        }
        // While a new rank is filled, the others take its micro-batches, in slots that no later step needs.
        let is_one_idle =
            edges.last() >= Some(&self.world_size) && edges.windows(2).any(|it| it[0] == it[1]);
        if is_one_idle && !std::mem::replace(&mut self.has_freed_slots, true) {
            // SAFETY: the all-reduce is over, and the sum lies in a first slot.
            unsafe { self.memory.free_deeper_slots(self.rank) };
        }
        (self.is_reducing, self.last_sum) = (false, LastSum::BeingRead);
        // SAFETY: the slot is next written after this rank has released it, which the borrow of `self`
        // rules out.
        Ok(unsafe { self.memory.read(result, &all) })
    }

    /// Makes the joins in this rank's columns.
    fn add_up(&self, floats: usize) -> Result<(), Fault> {
        self.local_barrier()?;
        let columns = self.memory.shm_layout.columns(self.rank, floats);
        for start in columns.clone().step_by(BLOCK) {
            let block = start..columns.end.min(start + BLOCK);
            for &(into, from) in &self.joins {
                // SAFETY: between the two barriers these columns are this rank's, in every slot; and the
                // two slots differ.
                let (into, from) =
                    unsafe { (self.memory.write(into, &block), self.memory.read(from, &block)) };
                into.iter_mut().zip(from).for_each(|(sum, part)| *sum += part);
            }
        }
        note_progress();
        self.local_barrier()
    }

    /// The machine's first rank does `work`, and the others wait for it.
    fn on_first_rank(
        &mut self,
        work: impl FnOnce(&mut TcpAllReduce, &Memory) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.tcp.as_mut().map_or(Ok(()), |tcp| work(tcp, &self.memory))?;
        self.awaits_first_rank = self.tcp.is_none();
        self.local_barrier()?;
        self.awaits_first_rank = false;
        Ok(())
    }

    /// An all-reduce whose answer is known, to check the transport before a step relies on it.
    pub fn self_test(&mut self) -> Result<(), Fault> {
        let (group_rank, leaves) =
            (self.first_group_rank + self.rank, self.memory.shm_layout.leaves.min(self.world_size));
        if group_rank < leaves {
            self_test::fill(self.next_leaf()?, group_rank);
            self.stack.push(Subtree::leaf(group_rank), self.top_slot());
        }
        let edges: Vec<_> =
            (0..=self.world_size).map(|group_rank| group_rank.min(leaves)).collect();
        self_test::check(self.reduce(&edges)?, leaves)?;
        self.release();
        Ok(())
    }

    /// Gives every rank the first rank's bytes. There must be one for each float of a gradient
    /// buffer.
    pub fn broadcast(&mut self, bytes: &mut [u8]) -> Result<(), Fault> {
        if self.first_group_rank + self.rank == 0 {
            self.next_leaf()?.iter_mut().zip(&*bytes).for_each(|(at, &byte)| *at = byte.into());
            self.stack.push(Subtree::leaf(0), self.top_slot());
        }
        let edges: Vec<_> = (0..=self.world_size).map(|group_rank| group_rank.min(1)).collect();
        bytes.iter_mut().zip(self.reduce(&edges)?).for_each(|(byte, &value)| *byte = value as u8);
        Ok(())
    }

    /// The group ranks that have not reached this rank's latest barrier. Another machine is listed
    /// as its first rank.
    pub fn absent(&self) -> impl Iterator<Item = usize> {
        let before = self.memory.barrier_count(self.rank).load(Relaxed).wrapping_sub(1);
        let ranks = (0..self.memory.shm_layout.ranks).filter(|_| !self.awaits_first_rank);
        let here =
            ranks.filter(move |&peer| self.memory.barrier_count(peer).load(Acquire) == before);
        let remote = self.tcp.iter().flat_map(|tcp| tcp.awaited.iter().copied());
        here.map(|peer| self.first_group_rank + peer).chain(remote)
    }

    /// Returns once every rank of every machine has reached this barrier.
    pub fn barrier(&mut self) -> Result<(), Fault> {
        self.await_readers()?;
        self.local_barrier()?;
        match self.has_other_machines() {
            true => self.on_first_rank(|tcp, memory| tcp.barrier(memory.pulse())),
            false => Ok(()),
        }
    }

    fn local_barrier(&self) -> Result<(), Fault> {
        self.arrive();
        self.await_peers()
    }

    fn arrive(&self) {
        let mine = self.memory.barrier_count(self.rank);
        mine.fetch_add(1, Release);
        // Waking can fail only on a bad address.
        let _ = futex::wake(mine, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Until all have come to the barrier that this rank reached last.
    fn await_peers(&self) -> Result<(), Fault> {
        let before = self.memory.barrier_count(self.rank).load(Relaxed).wrapping_sub(1);
        let (arrived, mut pulse) = (Instant::now(), self.memory.pulse().load(Relaxed));
        for peer in 0..self.memory.shm_layout.ranks {
            let theirs = self.memory.barrier_count(peer);
            let limit = Some((self.patience, TIMEOUT_SETTING));
            Wait { name: "peers at the all-reduce", limit, cancel: &self.cancel }.until(
                |slice| {
                    if theirs.load(Acquire) != before {
                        return Poll::Ready(());
                    }
                    WAITING.fetch_add(1, Relaxed);
                    if arrived.elapsed() < SPIN {
                        thread::yield_now();
                    } else {
                        let timeout = futex::Timespec::try_from(slice).unwrap_or_default();
                        // Timed out, interrupted or woken: the next poll tells.
                        let _ = futex::wait(theirs, futex::Flags::empty(), before, Some(&timeout));
                    }
                    moved(self.memory.pulse(), &mut pulse)
                },
            )?;
        }
        Ok(())
    }
}
