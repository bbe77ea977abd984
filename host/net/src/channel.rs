//! An encrypted stream, as records: two bytes of length, the sealed bytes, and their tag.
//!
//! Both halves keep their place when the socket would block or times out, so they serve a thread
//! that waits and one that polls alike.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use crate::cipher::{Cipher, Key, TAG};

const HEADER: usize = 2;
/// The most plain bytes in a record: whole cache lines, within Noise's limit and loopback's packet.
pub const RECORD: usize = 65_408;
const RECORDS_A_WRITE: usize = 4;
/// A smaller record is copied out of a buffer, to save calls to the kernel.
const READ_AHEAD: usize = 1024;

pub(crate) const fn sealed_size(plain: usize) -> usize {
    HEADER + plain + TAG
}

fn header(plain: &[u8]) -> [u8; HEADER] {
    ((plain.len() + TAG) as u16).to_le_bytes()
}

pub struct Channel {
    pub reader: Reader,
    pub writer: Writer,
}

impl Channel {
    pub(crate) fn new(stream: &Arc<TcpStream>, sending: &Key, taking: &Key) -> io::Result<Self> {
        let end = |key| {
            let (stream, sealed) = (stream.clone(), Buffer::default());
            Cipher::new(key).map(|cipher| End { stream, cipher, sealed })
        };
        let reader = Reader { end: end(taking)?, plain: 0..0 };
        Ok(Self { reader, writer: Writer(end(sending)?) })
    }

    /// For its addresses and options. Bytes that bypass the halves would end the channel.
    pub fn socket(&self) -> &Arc<TcpStream> {
        &self.reader.end.stream
    }
}

struct End {
    stream: Arc<TcpStream>,
    cipher: Cipher,
    sealed: Buffer,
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

    /// Moves what is held to the front, and gives the `wanted` bytes that follow it.
    fn room(&mut self, wanted: usize) -> &mut [u8] {
        if self.held.start > 0 {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        self.bytes.resize(self.bytes.len().max(self.held.end + wanted), 0);
        &mut self.bytes[self.held.end..][..wanted]
    }

    /// Gives the copy.
    fn append(&mut self, more: &[u8]) -> &mut [u8] {
        self.room(more.len()).copy_from_slice(more);
        self.held.end += more.len();
        &mut self.bytes[self.held.end - more.len()..self.held.end]
    }
}

pub struct Writer(End);

impl Writer {
    /// As `write`, but it seals what it takes where it lies, which saves a copy.
    pub fn write_in_place(&mut self, plain: &mut [u8]) -> io::Result<usize> {
        self.flush()?;
        let End { stream, cipher, sealed } = &mut self.0;
        let taken = plain.len().min(RECORD * RECORDS_A_WRITE);
        let mut frames = [([0; HEADER], [0; TAG]); RECORDS_A_WRITE];
        for (frame, body) in frames.iter_mut().zip(plain[..taken].chunks_mut(RECORD)) {
            *frame = (header(body), cipher.seal(body)?);
        }
        let records = frames.iter().zip(plain[..taken].chunks(RECORD));
        let parts = records.flat_map(|((header, tag), body)| [header, body, tag]);
        let mut parts: Vec<_> = parts.map(IoSlice::new).collect();
        // The flush meets the same error, if there was one.
        let (sent, mut unsent) = ((&**stream).write_vectored(&parts).unwrap_or(0), &mut parts[..]);
        IoSlice::advance_slices(&mut unsent, sent);
        unsent.iter().for_each(|part| _ = sealed.append(part));
        Ok(taken)
    }
}

impl Write for Writer {
    /// What it takes is not all on its way until a `flush` has succeeded.
    fn write(&mut self, plain: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let End { cipher, sealed, .. } = &mut self.0;
        let plain = &plain[..plain.len().min(RECORD * RECORDS_A_WRITE)];
        for body in plain.chunks(RECORD) {
            sealed.append(&header(body));
            let tag = cipher.seal(sealed.append(body))?;
            sealed.append(&tag);
        }
        Ok(plain.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let End { stream, sealed, .. } = &mut self.0;
        while !sealed.held.is_empty() {
            match (&**stream).write(sealed.held()) {
                Ok(count) => sealed.held.start += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub struct Reader {
    end: End,
    /// What is left of a record that was opened in the buffer.
    plain: Range<usize>,
}

impl Reader {
    /// Checks the record that ends the handshake.
    pub(crate) fn open_first(&mut self, record: &mut [u8]) -> io::Result<()> {
        self.end.cipher.open_whole(&mut record[HEADER..])
    }

    /// Reads the rest of a record, of which only the start is held, straight to its reader. If less
    /// comes, that goes to the buffer after all. Gives how much came, and whether it is open.
    fn read_in_place(&mut self, body: &mut [u8]) -> io::Result<(usize, bool)> {
        let End { stream, cipher, sealed } = &mut self.end;
        let (early, rest) = body.split_at_mut(sealed.held.len() - HEADER);
        let mut tail = [0; TAG + HEADER];
        let count = (&**stream).read_vectored(&mut [&mut *rest, &mut tail].map(IoSliceMut::new))?;
        let (in_rest, in_tail) = (count.min(rest.len()), count.saturating_sub(rest.len()));
        let Some((tag, next)) = tail[..in_tail].split_first_chunk() else {
            sealed.append(&rest[..in_rest]);
            sealed.append(&tail[..in_tail]);
            return Ok((count, false));
        };
        early.copy_from_slice(&sealed.held()[HEADER..]);
        sealed.held = 0..0;
        sealed.append(next);
        cipher.open(body, *tag).map(|()| (count, true))
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.plain.is_empty() && !into.is_empty() {
            let End { stream, cipher, sealed } = &mut self.end;
            let held = sealed.held();
            let size = held.first_chunk().map_or(0, |header| u16::from_le_bytes(*header).into());
            let lacking = (HEADER + size).saturating_sub(held.len());
            if lacking == 0 {
                let start = sealed.held.start + HEADER;
                sealed.held.start = start + size;
                cipher.open_whole(&mut sealed.bytes[start..start + size])?;
                self.plain = start..start + size - TAG;
            } else if lacking > READ_AHEAD && size - TAG <= into.len() {
                match self.read_in_place(&mut into[..size - TAG])? {
                    (0, _) => return Ok(0),
                    (_, true) => return Ok(size - TAG),
                    (_, false) => {}
                }
            } else {
                match (&**stream).read(sealed.room((lacking + HEADER).max(READ_AHEAD)))? {
                    0 => return Ok(0),
                    count => sealed.held.end += count,
                }
            }
        }
        let count = (&self.end.sealed.bytes[self.plain.clone()]).read(into)?;
        self.plain.start += count;
        Ok(count)
    }
}
