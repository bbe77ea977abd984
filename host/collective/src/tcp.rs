//! The fixed summation tree between machines, over TCP. One rank of each machine takes part.
//!
//! Each machine is sent its share of the columns of every subtree, finishes the tree there, and
//! sends the result to all. So what one sends and receives does not grow with their number. It goes
//! a bucket at a time, and each bucket's results travel beside the next one's subtrees.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::cast_slice_mut;
use rustix::event::{PollFd, PollFlags, poll};
use trainer_base::limits::Time;
use trainer_base::watch::{AwakeClock, Cancel, Poll, WAITING, Wait, moved, note_progress};
use trainer_base::{Fault, FaultKind};
use trainer_net::{Channel, RECORD, Writer};

use crate::tree::{Stack, finishing_joins, subtrees};
use crate::waiting::{SPIN, TIMEOUT_SETTING};
use crate::{PeerListener, Topology};

/// The floats of a bucket, which stays in the cache from the wire to the sum.
const BUCKET: usize = 8 * RECORD / size_of::<f32>();
/// But with many machines a share is at least this, to be worth a call to the kernel.
const SMALLEST_SHARE: usize = 1 << 12;

enum Connection {
    Awaited,
    Open(Box<Channel>),
    /// Its rank has most likely died or been halted, and then this one is halted too.
    Broken(AwakeClock, io::Error),
}

enum Part<'a> {
    Kept(&'a [u8]),
    /// Nothing needs it once it is sent.
    Spent(&'a mut [u8]),
}

impl Part<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Kept(bytes) => bytes.len(),
            Self::Spent(bytes) => bytes.len(),
        }
    }

    /// Leaves what the writer did not take.
    fn write_to(&mut self, writer: &mut Writer) -> io::Result<()> {
        match self {
            Self::Kept(bytes) => _ = bytes.split_off(..writer.write(bytes)?),
            Self::Spent(bytes) => {
                let taken = writer.write_in_place(bytes)?;
                _ = bytes.split_off_mut(..taken);
            }
        }
        Ok(())
    }
}

/// What is still to go to one machine, and to come from it, each with its last part first.
#[derive(Default)]
struct Traffic<'a> {
    outgoing: Vec<Part<'a>>,
    incoming: Vec<&'a mut [u8]>,
    is_unflushed: bool,
}

impl Traffic<'_> {
    fn is_sending(&self) -> bool {
        self.is_unflushed || !self.outgoing.is_empty()
    }

    fn is_done(&self) -> bool {
        !self.is_sending() && self.incoming.is_empty()
    }

    /// Sends a little and takes a little, where the socket allows. Says whether it did either.
    fn advance(&mut self, Channel { reader, writer }: &mut Channel) -> io::Result<bool> {
        let mut has_moved = false;
        if let Some(part) = self.outgoing.last_mut()
            && unless_blocked(part.write_to(writer))?.is_some()
        {
            (self.is_unflushed, has_moved) = (true, true);
            self.outgoing.pop_if(|part| part.len() == 0);
        }
        self.is_unflushed = self.is_unflushed && unless_blocked(writer.flush())?.is_none();
        if let Some(part) = self.incoming.last_mut()
            && let Some(count) = unless_blocked(reader.read(part))?
        {
            if count == 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it was closed"));
            }
            (*part, has_moved) = (&mut std::mem::take(part)[count..], true);
            self.incoming.pop_if(|part| part.is_empty());
        }
        Ok(has_moved)
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let is_passing = |kind| matches!(kind, ErrorKind::WouldBlock | ErrorKind::Interrupted);
    result.map(Some).or_else(|error| if is_passing(error.kind()) { Ok(None) } else { Err(error) })
}

/// Makes the joins. The sum ends in the memory that was at `home`, which is then the first place.
fn add_up(places: &mut [&mut [f32]], joins: &[(usize, usize)], mut home: usize) {
    for &(into, from) in joins {
        // Addition commutes, so either side can take the sum.
        if from == home {
            places.swap(into, from);
            home = into;
        }
        let (lower, upper) = places.split_at_mut(from);
        lower[into].iter_mut().zip(&*upper[0]).for_each(|(sum, part)| *sum += part);
    }
}

pub(crate) struct TcpAllReduce {
    topology: Topology,
    connections: Vec<Connection>,
    take_channel: Box<dyn Fn(usize) -> Option<io::Result<Channel>> + Send>,
    /// This machine's share of a bucket of each subtree of the others.
    received: Vec<f32>,
    /// The first group rank of each machine that it was last waiting for.
    pub awaited: Vec<usize>,
    pub bytes_sent: u64,
    patience: Time,
    /// How long after a connection breaks a halt may take to come.
    grace: Duration,
    cancel: Cancel,
}

impl TcpAllReduce {
    pub fn open(
        peer_listener: &PeerListener,
        topology: Topology,
        [patience, grace]: [Time; 2],
        cancel: Cancel,
    ) -> io::Result<Self> {
        peer_listener.call_round(&topology, &cancel)?;
        Ok(Self {
            connections: topology.addresses.iter().map(|_| Connection::Awaited).collect(),
            take_channel: Box::new(peer_listener.channels_of(topology.generation)),
            topology,
            received: Vec::new(),
            awaited: Vec::new(),
            bytes_sent: 0,
            patience,
            grace: grace.0,
            cancel,
        })
    }

    fn no_traffic<'a>(&self) -> Vec<Traffic<'a>> {
        self.connections.iter().map(|_| Traffic::default()).collect()
    }

    /// Returns once every machine has reached this barrier.
    pub fn barrier(&mut self, pulse: &AtomicU64) -> Result<(), Fault> {
        let (mut heard, mut traffic) = (vec![0; self.connections.len()], self.no_traffic());
        for (traffic, byte) in traffic.iter_mut().zip(heard.chunks_mut(1)) {
            (traffic.outgoing, traffic.incoming) = (vec![Part::Kept(&[0])], vec![byte]);
        }
        self.carry(traffic, pulse)
    }

    /// Leaves the sum of all leaves in `own[0]`, and overwrites the rest. `own` has this machine's
    /// subtrees, or just room for the sum if it holds none. Group rank `s` holds leaves
    /// `edges[s]..edges[s + 1]`. With a `receiver`, only that rank's machine gets the sum.
    pub fn reduce(
        &mut self,
        edges: &[usize],
        own: &mut [&mut [f32]],
        receiver: Option<usize>,
        pulse: &AtomicU64,
    ) -> Result<(), Fault> {
        let (me, machines) = (self.topology.machine, self.connections.len());
        let receiver =
            receiver.map(|it| self.topology.rank_offsets.partition_point(|&first| first <= it) - 1);
        let gets_sum = |machine| receiver.is_none_or(|it| it == machine);
        let edges: Vec<_> =
            self.topology.rank_offsets.iter().map(|&group_rank| edges[group_rank]).collect();
        let held: Vec<_> = edges.windows(2).map(|it| subtrees(it[0]..it[1]).count()).collect();
        // Subtrees are numbered from the first machine's first.
        let firsts: Vec<_> =
            held.iter().scan(0, |sum, count| Some(std::mem::replace(sum, *sum + count))).collect();
        let mut joins = Vec::new();
        finishing_joins(
            &edges,
            |machine, nth| firsts[machine] + nth,
            &mut joins,
            &mut Stack::default(),
        );

        let length = own[0].len();
        let share = (BUCKET / machines).max(SMALLEST_SHARE).min(length.div_ceil(machines));
        let columns = |bucket: usize, machine: usize| -> Range<usize> {
            let edge = |machine: usize| ((bucket * machines + machine) * share).min(length);
            edge(machine)..edge(machine + 1)
        };
        let mut received = std::mem::take(&mut self.received);
        received.resize(held.iter().sum::<usize>() * share, 0.0);

        for bucket in 0..=length.div_ceil(share * machines) {
            let (mine, mut traffic) = (columns(bucket, me), self.no_traffic());
            let (start, before) = (columns(bucket, 0).start, bucket.checked_sub(1));
            let mut rooms = received.chunks_mut(share).map(|room| &mut room[..mine.len()]);
            for (traffic, &count) in traffic.iter_mut().zip(&held) {
                traffic.incoming.extend(rooms.by_ref().take(count).map(cast_slice_mut));
            }
            let mut finished: &mut [f32] = &mut [];
            for (nth, subtree) in own.iter_mut().enumerate() {
                let (behind, ahead) = subtree.split_at_mut(start);
                if let (0, Some(before)) = (nth, before) {
                    finished = &mut behind[columns(before, 0).start..];
                }
                let takers = traffic.iter_mut().filter(|_| nth < held[me]);
                for (traffic, theirs) in takers.zip(ahead.chunks_mut(share)) {
                    traffic.outgoing.push(Part::Spent(cast_slice_mut(theirs)));
                }
            }
            let mut shares: Vec<&mut [u8]> =
                finished.chunks_mut(share).map(cast_slice_mut).collect();
            shares.resize_with(machines, Default::default);
            let ours = &*std::mem::take(&mut shares[me]);
            for (machine, (traffic, theirs)) in traffic.iter_mut().zip(shares).enumerate() {
                traffic.outgoing.extend(gets_sum(machine).then_some(Part::Kept(ours)));
                traffic.incoming.extend(gets_sum(me).then_some(theirs));
            }
            self.carry(traffic, pulse)?;

            let mut places: Vec<_> =
                received.chunks_mut(share).map(|it| &mut it[..mine.len()]).collect();
            let mut own = own.iter_mut().map(|subtree| &mut subtree[mine.clone()]);
            for (place, subtree) in places[firsts[me]..][..held[me]].iter_mut().zip(&mut own) {
                *place = subtree;
            }
            add_up(&mut places, &joins, firsts[me]);
            own.for_each(|room| room.copy_from_slice(places[0]));
        }
        self.received = received;
        Ok(())
    }

    /// Sends and receives all of it, with every machine at once.
    fn carry(&mut self, mut traffic: Vec<Traffic>, pulse: &AtomicU64) -> Result<(), Fault> {
        traffic[self.topology.machine] = Traffic::default();
        for Traffic { outgoing, incoming, .. } in &mut traffic {
            outgoing.retain(|part| part.len() > 0);
            incoming.retain(|part| !part.is_empty());
            outgoing.reverse();
            incoming.reverse();
            self.bytes_sent += outgoing.iter().map(|part| part.len() as u64).sum::<u64>();
        }
        let (cancel, limit) = (self.cancel.clone(), Some((self.patience, TIMEOUT_SETTING)));
        let (mut last_move, mut seen) = (Instant::now(), pulse.load(Relaxed));
        let wait = Wait { name: "other machines at the all-reduce", limit, cancel: &cancel };
        let carried = wait.until(|slice| {
            match self.advance(&mut traffic) {
                Err(fault) => return Poll::Ready(Err(fault)),
                Ok(_) if traffic.iter().all(Traffic::is_done) => return Poll::Ready(Ok(())),
                Ok(true) => {
                    note_progress();
                    last_move = Instant::now();
                    return Poll::Progress;
                }
                Ok(false) if last_move.elapsed() < SPIN => thread::yield_now(),
                Ok(false) => self.sleep(&traffic, slice),
            }
            WAITING.fetch_add(1, Relaxed);
            moved(pulse, &mut seen)
        });
        let unfinished = traffic.iter().enumerate().filter(|(_, traffic)| !traffic.is_done());
        self.awaited = unfinished.map(|(machine, _)| self.topology.rank_offsets[machine]).collect();
        carried?
    }

    fn advance(&mut self, traffic: &mut [Traffic]) -> Result<bool, Fault> {
        let mut has_moved = false;
        for (machine, (connection, traffic)) in self.connections.iter_mut().zip(traffic).enumerate()
        {
            let moved = match connection {
                _ if traffic.is_done() => continue,
                Connection::Awaited => (self.take_channel)(machine).map_or(Ok(false), |channel| {
                    let channel = channel?;
                    channel.socket().set_nonblocking(true)?;
                    *connection = Connection::Open(channel.into());
                    Ok(true)
                }),
                Connection::Open(channel) => traffic.advance(channel),
                Connection::Broken(since, why) => {
                    if since.read() < self.grace {
                        continue;
                    }
                    let address = self.topology.addresses[machine];
                    let message = format_args!("the connection to {address} failed: {why}");
                    return Err(Fault::new(FaultKind::RankStall, message));
                }
            };
            match moved {
                Ok(moved) => has_moved |= moved,
                Err(why) => *connection = Connection::Broken(AwakeClock::start(), why),
            }
        }
        Ok(has_moved)
    }

    /// Until a socket is ready, or for `slice`.
    fn sleep(&self, traffic: &[Traffic], mut slice: Duration) {
        let mut sockets = Vec::new();
        for (connection, traffic) in
            self.connections.iter().zip(traffic).filter(|(_, it)| !it.is_done())
        {
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::OUT, traffic.is_sending());
            wanted.set(PollFlags::IN, !traffic.incoming.is_empty());
            match connection {
                Connection::Open(channel) => sockets.push(PollFd::new(&**channel.socket(), wanted)),
                // Another thread brings it, which no socket here would tell.
                Connection::Awaited => slice = slice.min(Duration::from_millis(1)),
                Connection::Broken(..) => {}
            }
        }
        // Timed out, interrupted or ready: the next advance tells.
        _ = poll(&mut sockets, slice.try_into().ok().as_ref());
    }
}
