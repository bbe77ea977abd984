//! An encrypted stream, as records: two bytes of length, the sealed bytes, and their tag.
//!
//! Both halves keep their place when the socket would block or times out, so they serve a thread
//! that waits and one that polls alike.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use snow::StatelessTransportState;

use crate::handshake::broken;

const HEADER: usize = 2;
const TAG: usize = 16;
/// The most plain bytes in a record: whole cache lines, within Noise's limit and loopback's packet.
const RECORD: usize = 65_408;
const RECORDS_A_WRITE: usize = 4;
/// AES-GCM weakens with the amount that one key seals, and a run moves terabytes.
const RECORDS_A_KEY: u64 = 1024;

pub(crate) const fn sealed_size(plain: usize) -> usize {
    HEADER + plain + TAG
}

pub struct Channel {
    pub reader: Reader,
    pub writer: Writer,
}

impl Channel {
    pub(crate) fn new(stream: Arc<TcpStream>, keys: StatelessTransportState) -> Self {
        let end = End { stream, keys: Arc::new(keys.into()), records: 0 };
        let (sealed, plain) = (Buffer::default, Buffer::default());
        let writer = Writer { end: end.clone(), sealed: sealed() };
        Self { reader: Reader { end, sealed: sealed(), plain }, writer }
    }

    /// For its addresses and options. Bytes that bypass the halves would end the channel.
    pub fn socket(&self) -> &Arc<TcpStream> {
        &self.reader.end.stream
    }
}

#[derive(Clone)]
struct End {
    stream: Arc<TcpStream>,
    keys: Arc<RwLock<StatelessTransportState>>,
    /// So far, in this direction.
    records: u64,
}

impl End {
    /// Seals or opens the next record, and gives the size of the result.
    fn next(
        &mut self,
        rekey: fn(&mut StatelessTransportState),
        work: impl FnOnce(&StatelessTransportState, u64) -> Result<usize, snow::Error>,
    ) -> io::Result<usize> {
        let size = work(&self.keys.read().unwrap_or_else(PoisonError::into_inner), self.records);
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_A_KEY) {
            rekey(&mut self.keys.write().unwrap_or_else(PoisonError::into_inner));
        }
        size.map_err(broken)
    }
}

/// It takes memory only as it needs it, since most channels of a large job carry little.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    held: Range<usize>,
}

impl Buffer {
    fn held(&self) -> &[u8] {
        &self.bytes[self.held.clone()]
    }

    /// Moves what is held to the front, and gives what follows it: at least `wanted` bytes.
    fn room(&mut self, wanted: usize) -> &mut [u8] {
        if self.held.start > 0 {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        self.bytes.resize(self.bytes.len().max(self.held.end + wanted), 0);
        &mut self.bytes[self.held.end..]
    }
}

pub struct Writer {
    end: End,
    sealed: Buffer,
}

impl Write for Writer {
    /// What it takes is not all on its way until a `flush` has succeeded.
    fn write(&mut self, plain: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let plain = &plain[..plain.len().min(RECORD * RECORDS_A_WRITE)];
        for part in plain.chunks(RECORD) {
            let (header, body) = self.sealed.room(sealed_size(part.len())).split_at_mut(HEADER);
            let size = self.end.next(StatelessTransportState::rekey_outgoing, |keys, nonce| {
                keys.write_message(nonce, part, body)
            })?;
            header.copy_from_slice(&(size as u16).to_le_bytes());
            self.sealed.held.end += HEADER + size;
        }
        Ok(plain.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.sealed.held.is_empty() {
            match (&*self.end.stream).write(self.sealed.held()) {
                Ok(count) => self.sealed.held.start += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub struct Reader {
    end: End,
    sealed: Buffer,
    /// What is left of a record that was larger than the read.
    plain: Buffer,
}

impl Reader {
    /// Checks the record that ends the handshake.
    pub(crate) fn open_first(&mut self, record: &[u8]) -> io::Result<()> {
        open(&mut self.end, &record[HEADER..], self.plain.room(record.len())).map(drop)
    }

    /// Reads until a whole record is held, and gives its body's place. `None` at the stream's end.
    fn take_record(&mut self) -> io::Result<Option<Range<usize>>> {
        loop {
            let held = self.sealed.held();
            let size = held.first_chunk().map_or(0, |header| u16::from_le_bytes(*header).into());
            let lacking = (HEADER + size).saturating_sub(held.len());
            if lacking == 0 {
                let start = self.sealed.held.start + HEADER;
                self.sealed.held.start = start + size;
                return Ok(Some(start..start + size));
            }
            // No further than the next header, in a stream of full records: then nothing is moved.
            let wanted = (lacking + HEADER).max(1024);
            match (&*self.end.stream).read(&mut self.sealed.room(wanted)[..wanted])? {
                0 => return Ok(None),
                count => self.sealed.held.end += count,
            }
        }
    }
}

fn open(end: &mut End, sealed: &[u8], into: &mut [u8]) -> io::Result<usize> {
    end.next(StatelessTransportState::rekey_incoming, |keys, nonce| {
        keys.read_message(nonce, sealed, into)
    })
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.plain.held.is_empty() && !into.is_empty() {
            let Some(body) = self.take_record()? else { return Ok(0) };
            let sealed = &self.sealed.bytes[body];
            // A record is opened in place, so it needs room for its tag too.
            if sealed.len() > TAG && into.len() >= sealed.len() {
                return open(&mut self.end, sealed, into);
            }
            self.plain.held.end = open(&mut self.end, sealed, self.plain.room(sealed.len()))?;
        }
        let count = self.plain.held().read(into)?;
        self.plain.held.start += count;
        Ok(count)
    }
}
