//! Copies between the host and the device, always through pinned memory, so that none blocks.

use std::ops::Range;

use trainer_base::limits::Time;
use trainer_core::Result;

use crate::driver::{Address, Event, Memory, Pinned, Stream};
use crate::slice::ALIGNMENT;
use crate::staging::{Staged, room_for};

/// Large copies go in pieces of this size, so that no more memory is pinned.
pub(crate) const PIECE: usize = 8 << 20;

/// The device memory that the two lanes come to hold, for uploads of these parts and of a state.
pub(crate) fn landing_bytes(parts: impl Iterator<Item = usize>, state: usize) -> usize {
    let batch: usize = parts.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum();
    2 * room_for(batch.max(state.min(PIECE)))
}

/// One of the two ways by which bytes reach the device.
struct Lane {
    pinned: Pinned,
    /// In place of its own pinned memory, until the bytes have been taken.
    staged: Option<Staged>,
    /// They wait here, since the arena may be in use until their turn comes.
    landing: Memory,
    landed: Event,
    taken: Event,
}

/// Where each span of pinned memory goes.
type Spans = [(Address, Range<usize>)];

impl Lane {
    fn cross(&mut self, [copies, stream]: [&Stream; 2], spans: &Spans) -> Result<()> {
        let spans = spans.iter().filter(|(_, span)| !span.is_empty());
        let size = spans.clone().map(|(_, span)| span.end).max().unwrap_or(0);
        self.landing.at_least(room_for(size))?;
        let from = self.staged.as_ref().map_or(&self.pinned, Staged::pinned);
        copies.upload(self.landing.address, from, size)?;
        copies.record(&self.landed)?;
        stream.wait_for(&self.landed)?;
        for (to, span) in spans {
            stream.copy(*to, self.landing.address + span.start as u64, span.len())?;
        }
        stream.record(&self.taken)
    }
}

pub(crate) struct Transfer {
    copies: Stream,
    lanes: [Lane; 2],
    turn: usize,
    pub downloads: Downloads,
}

impl Transfer {
    pub fn new(stall: Time) -> Result<Self> {
        let lane = || -> Result<_> {
            let (pinned, landing) = (Pinned::new(0)?, Memory::default());
            Ok(Lane { pinned, staged: None, landing, landed: Event::new()?, taken: Event::new()? })
        };
        let (lanes, downloads) = ([lane()?, lane()?], Downloads::new(stall)?);
        Ok(Self { copies: Stream::new()?, lanes, turn: 0, downloads })
    }

    /// The host gets no more than two uploads ahead of the device.
    fn next_lane(&mut self) -> Result<(&mut Lane, &Stream)> {
        self.turn ^= 1;
        let lane = &mut self.lanes[self.turn];
        lane.taken.wait(self.downloads.stall)?;
        lane.staged = None;
        Ok((lane, &self.copies))
    }

    /// The parts cross the bus beside the work that is already on `stream`, and are in place before
    /// any later work on it.
    pub fn upload(&mut self, stream: &Stream, parts: &[(Address, &[u8])]) -> Result<()> {
        let (mut spans, mut size) = (Vec::new(), 0);
        for &(to, bytes) in parts {
            spans.push((to, size..size + bytes.len()));
            size += bytes.len().next_multiple_of(ALIGNMENT);
        }
        if size == 0 {
            return Ok(());
        }
        let (lane, copies) = self.next_lane()?;
        if lane.pinned.bytes < size {
            lane.pinned = Pinned::new(room_for(size))?;
        }
        // SAFETY: the lane's last copy has landed, since it has been taken.
        let pinned = unsafe { lane.pinned.contents() };
        for ((_, span), (_, bytes)) in spans.iter().zip(parts) {
            pinned[span.clone()].copy_from_slice(bytes);
        }
        lane.cross([copies, stream], &spans)
    }

    /// Likewise, for parts that are in pinned memory already.
    pub fn upload_staged(&mut self, stream: &Stream, staged: Staged, spans: &Spans) -> Result<()> {
        if spans.iter().all(|(_, span)| span.is_empty()) {
            return Ok(());
        }
        let (lane, copies) = self.next_lane()?;
        lane.staged = Some(staged);
        lane.cross([copies, stream], spans)
    }

    pub fn upload_large(&mut self, stream: &Stream, to: Address, bytes: &[u8]) -> Result<()> {
        let mut pieces = bytes.chunks(PIECE).zip((to..).step_by(PIECE));
        pieces.try_for_each(|(piece, to)| self.upload(stream, &[(to, piece)]))
    }
}

pub(crate) struct Downloads {
    pinned: Pinned,
    landed: Event,
    stall: Time,
}

impl Downloads {
    pub fn new(stall: Time) -> Result<Self> {
        Ok(Self { pinned: Pinned::new(PIECE)?, landed: Event::new()?, stall })
    }

    /// Waits for the stream. The parts, of a [`PIECE`] in all, come back end to end.
    pub fn gather(&mut self, stream: &Stream, parts: &[(Address, usize)]) -> Result<&[u8]> {
        let mut end = 0;
        for &(from, bytes) in parts.iter().filter(|(_, bytes)| *bytes > 0) {
            stream.download(&self.pinned, end, from, bytes)?;
            end += bytes;
        }
        stream.record(&self.landed)?;
        self.landed.wait(self.stall)?;
        // SAFETY: every copy into it is done, and the borrow keeps the next from starting.
        Ok(&unsafe { self.pinned.contents() }[..end])
    }

    pub fn fill(&mut self, stream: &Stream, from: Address, into: &mut [u8]) -> Result<()> {
        for (piece, from) in into.chunks_mut(PIECE).zip((from..).step_by(PIECE)) {
            piece.copy_from_slice(self.gather(stream, &[(from, piece.len())])?);
        }
        Ok(())
    }
}
