//! One direction's cipher, as Noise specifies it for AES-GCM. The `snow` crate's own copies each
//! record before it seals or opens it, which costs a quarter of a large all-reduce's time.

use std::io::{self, ErrorKind};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

pub(crate) const TAG: usize = 16;
/// AES-GCM weakens with the amount that one key seals, and a run moves terabytes.
pub(crate) const RECORDS_A_KEY: u64 = 1024;

pub(crate) type Key = [u8; 32];
pub(crate) type Tag = [u8; TAG];

pub(crate) struct Cipher {
    key: LessSafeKey,
    /// So far. It is the nonce, so none comes twice.
    records: u64,
}

impl Cipher {
    pub fn new(key: &Key) -> io::Result<Self> {
        let key = UnboundKey::new(&AES_256_GCM, key).map_err(refused)?;
        Ok(Self { key: LessSafeKey::new(key), records: 0 })
    }

    pub fn seal(&mut self, body: &mut [u8]) -> io::Result<Tag> {
        let tag = self.seal_under(self.records, body)?;
        self.count().map(|()| tag)
    }

    pub fn open(&mut self, body: &mut [u8], tag: Tag) -> io::Result<()> {
        let (nonce, tag) = (nonce(self.records), tag.into());
        self.key
            .open_in_place_separate_tag(nonce, Aad::empty(), tag, body, 0..)
            .map_err(refused)?;
        self.count()
    }

    /// As [`open`](Self::open), of a body with its tag behind it.
    pub fn open_whole(&mut self, sealed: &mut [u8]) -> io::Result<()> {
        let (body, tag) = sealed.split_last_chunk_mut().ok_or(()).map_err(refused)?;
        self.open(body, *tag)
    }

    fn seal_under(&self, number: u64, body: &mut [u8]) -> io::Result<Tag> {
        let tag = self.key.seal_in_place_separate_tag(nonce(number), Aad::empty(), body);
        tag.map_err(refused)?.as_ref().try_into().map_err(refused)
    }

    fn count(&mut self) -> io::Result<()> {
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_A_KEY) {
            let mut next = Key::default();
            self.seal_under(u64::MAX, &mut next)?;
            self.key = Self::new(&next)?.key;
        }
        Ok(())
    }
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

fn refused<E>(_: E) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a record is forged or damaged")
}
