//! Copies between the host and the device, always through pinned memory, so that none blocks.

use trainer_base::limits::Time;
use trainer_core::Result;

use crate::driver::{Address, Event, Memory, Pinned, Stream};
use crate::slice::ALIGNMENT;

/// Large copies go in pieces of this size, so that no more memory is pinned.
pub(crate) const PIECE: usize = 8 << 20;

/// The device memory that the two lanes come to hold, for uploads of these parts and of a state.
pub(crate) fn landing_bytes(parts: impl Iterator<Item = usize>, state: usize) -> usize {
    let batch: usize = parts.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum();
    2 * room_for(batch.max(state.min(PIECE)))
}

/// Rounded up, since growing a lane waits for the device.
fn room_for(bytes: usize) -> usize {
    bytes.next_power_of_two().min(bytes.next_multiple_of(PIECE))
}

/// One of the two ways by which bytes reach the device.
struct Lane {
    pinned: Pinned,
    /// They wait here, since the arena may be in use until their turn comes.
    landing: Memory,
    landed: Event,
    taken: Event,
}

pub(crate) struct Transfer {
    copies: Stream,
    lanes: [Lane; 2],
    turn: usize,
    returns: Pinned,
    returned: Event,
    stall: Time,
}

impl Transfer {
    pub fn new(stall: Time) -> Result<Self> {
        let lane = || -> Result<_> {
            let (pinned, landing) = (Pinned::new(0)?, Memory::default());
            Ok(Lane { pinned, landing, landed: Event::new()?, taken: Event::new()? })
        };
        let (returns, returned) = (Pinned::new(PIECE)?, Event::new()?);
        Ok(Self {
            copies: Stream::new()?,
            lanes: [lane()?, lane()?],
            turn: 0,
            returns,
            returned,
            stall,
        })
    }

    /// The parts cross the bus beside the work that is already on `stream`, and are in place before
    /// any later work on it. The host gets no more than two uploads ahead of the device.
    pub fn upload(&mut self, stream: &Stream, parts: &[(Address, &[u8])]) -> Result<()> {
        let places =
            parts.iter().filter(|(_, bytes)| !bytes.is_empty()).scan(0, |end, &(to, bytes)| {
                let start = std::mem::replace(end, *end + bytes.len().next_multiple_of(ALIGNMENT));
                Some((to, bytes, start))
            });
        let Some(size) = places.clone().last().map(|(_, bytes, start)| start + bytes.len()) else {
            return Ok(());
        };
        self.turn ^= 1;
        let lane = &mut self.lanes[self.turn];
        lane.taken.wait(self.stall)?;
        if lane.pinned.bytes < size {
            let room = room_for(size);
            lane.landing.at_least(room)?;
            lane.pinned = Pinned::new(room)?;
        }
        // SAFETY: the lane's last copy has landed, since it has been taken.
        let staged = unsafe { lane.pinned.contents() };
        places
            .clone()
            .for_each(|(_, bytes, start)| staged[start..][..bytes.len()].copy_from_slice(bytes));
        self.copies.upload(lane.landing.address, &lane.pinned, size)?;
        self.copies.record(&lane.landed)?;
        stream.wait_for(&lane.landed)?;
        for (to, bytes, start) in places {
            stream.copy(to, lane.landing.address + start as u64, bytes.len())?;
        }
        stream.record(&lane.taken)
    }

    pub fn upload_large(&mut self, stream: &Stream, to: Address, bytes: &[u8]) -> Result<()> {
        let mut pieces = bytes.chunks(PIECE).zip((to..).step_by(PIECE));
        pieces.try_for_each(|(piece, to)| self.upload(stream, &[(to, piece)]))
    }

    /// Waits for the stream. The parts, of a [`PIECE`] in all, come back end to end.
    pub fn download(&mut self, stream: &Stream, parts: &[(Address, usize)]) -> Result<&[u8]> {
        let mut end = 0;
        for &(from, bytes) in parts.iter().filter(|(_, bytes)| *bytes > 0) {
            stream.download(&self.returns, end, from, bytes)?;
            end += bytes;
        }
        stream.record(&self.returned)?;
        self.returned.wait(self.stall)?;
        // SAFETY: every copy into it is done, and the borrow keeps the next from starting.
        Ok(&unsafe { self.returns.contents() }[..end])
    }

    pub fn download_large(
        &mut self,
        stream: &Stream,
        from: Address,
        into: &mut [u8],
    ) -> Result<()> {
        for (piece, from) in into.chunks_mut(PIECE).zip((from..).step_by(PIECE)) {
            piece.copy_from_slice(self.download(stream, &[(from, piece.len())])?);
        }
        Ok(())
    }
}
