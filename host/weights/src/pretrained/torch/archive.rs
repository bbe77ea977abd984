//! The directory of a zip archive whose entries are stored as they are.
//!
//! The `zip` crate searches a whole file that is truncated, makes room for as many entries as one
//! claims, and refuses the entries that PyTorch writes without checksums.

use std::collections::HashMap;

use trainer_base::limits::{Size, ZIP_DIRECTORY_BYTES};

use super::SAVE_AGAIN;
use crate::pretrained::Rejection;
use crate::pretrained::reader::Reader;
use crate::pretrained::stored::Span;

const END: usize = 22;
const LOCATOR: usize = 20;
const WIDE_END: usize = 56;
const LISTING: usize = 46;
const LOCAL_HEADER: usize = 30;
/// In place of a number that is among the zip64 ones.
const WIDE: u64 = u32::MAX as u64;

struct Entry {
    header: u64,
    length: u64,
    crc: u32,
    is_stored: bool,
}

pub(super) struct Archive<'a> {
    file: &'a Reader,
    /// By their names within the archive's one folder.
    entries: HashMap<Vec<u8>, Entry>,
    /// `torch.serialization.set_crc32_options(False)` leaves zeros in their place.
    has_checksums: bool,
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a Reader) -> Result<Self, Rejection> {
        let (start, length) = find_directory(file)?;
        if length > ZIP_DIRECTORY_BYTES {
            let most = Size(ZIP_DIRECTORY_BYTES);
            return Err(Rejection::new(format_args!("its zip directory is over {most}")));
        }
        let broken = || Rejection::damaged("its zip directory is invalid");
        if start.saturating_add(length) > file.length {
            return Err(broken());
        }
        let directory = file.read(start, length)?;
        let (mut rest, mut entries) = (&directory[..], HashMap::new());
        while !rest.is_empty() {
            let (name, entry) = next_entry(&mut rest).ok_or_else(broken)?;
            if let Some(name) = name.splitn(2, |&byte| byte == b'/').nth(1) {
                entries.insert(name.to_vec(), entry);
            }
        }
        let has_checksums = entries.get(&b"data.pkl"[..]).is_some_and(|entry| entry.crc != 0);
        Ok(Self { file, entries, has_checksums })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name.as_bytes())
    }

    pub fn locate(&self, name: &str) -> Result<Span, Rejection> {
        let Some(&Entry { header, length, crc, is_stored }) = self.entries.get(name.as_bytes())
        else {
            return Err(Rejection::damaged(format_args!("it has no entry `{name}`")));
        };
        if !is_stored {
            let why = format!("its entry `{name}` is compressed, which torch.save never does");
            return Err(Rejection::new(why).with_lines([SAVE_AGAIN.to_owned()]));
        }
        let misplaced = || Rejection::damaged(format_args!("`{name}` is not where it is listed"));
        if header.saturating_add(LOCAL_HEADER as u64) > self.file.length {
            return Err(misplaced());
        }
        let local = self.file.read(header, LOCAL_HEADER as u64)?;
        let start = header + LOCAL_HEADER as u64 + number(&local[26..28]) + number(&local[28..]);
        if !local.starts_with(b"PK\x03\x04") || start.saturating_add(length) > self.file.length {
            return Err(misplaced());
        }
        Ok(Span { file: 0, start, length, crc: self.has_checksums.then_some(crc) })
    }

    pub fn read(&self, name: &str, most: u64) -> Result<Vec<u8>, Rejection> {
        let Span { start, length, crc, .. } = self.locate(name)?;
        if length > most {
            return Err(Rejection::new(format_args!("its `{name}` is over {}", Size(most))));
        }
        let bytes = self.file.read(start, length)?;
        if crc.is_some_and(|crc| crc != crc32fast::hash(&bytes)) {
            return Err(Rejection::wrong_checksum(name));
        }
        Ok(bytes)
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Its start and length, from the records that end the file. A comment may follow them.
fn find_directory(file: &Reader) -> Result<(u64, u64), Rejection> {
    let length = file.length.min((WIDE_END + LOCATOR + END) as u64 + u64::from(u16::MAX));
    let tail = file.read(file.length - length, length)?;
    let Some(at) = tail.windows(END).rposition(|record| record.starts_with(b"PK\x05\x06")) else {
        return Err(Rejection::cut_short("its zip directory is missing"));
    };
    let wide = at.checked_sub(WIDE_END + LOCATOR).map(|at| &tail[at..]);
    Ok(match wide.filter(|wide| wide.starts_with(b"PK\x06\x06")) {
        Some(wide) => (number(&wide[48..56]), number(&wide[40..48])),
        None => (number(&tail[at + 16..at + 20]), number(&tail[at + 12..at + 16])),
    })
}

fn next_entry<'d>(directory: &mut &'d [u8]) -> Option<(&'d [u8], Entry)> {
    let fixed = directory.split_off(..LISTING).filter(|it| it.starts_with(b"PK\x01\x02"))?;
    let mut part = |at: usize| directory.split_off(..number(&fixed[at..at + 2]) as usize);
    let (name, extra, _comment) = (part(28)?, part(30)?, part(32)?);

    let mut wide = wide_numbers(extra).unwrap_or_default().chunks_exact(8).map(number);
    let mut field = |at: usize| match number(&fixed[at..at + 4]) {
        WIDE => wide.next(),
        narrow => Some(narrow),
    };
    let (length, _packed, header) = (field(24)?, field(20)?, field(42)?);
    let (is_stored, crc) = (number(&fixed[10..12]) == 0, number(&fixed[16..20]) as u32);
    Some((name, Entry { header, length, crc, is_stored }))
}

/// The extra field of zip64.
fn wide_numbers(mut extra: &[u8]) -> Option<&[u8]> {
    loop {
        let (tag, length) = extra.split_off(..4)?.split_at(2);
        let contents = extra.split_off(..number(length) as usize)?;
        if number(tag) == 1 {
            return Some(contents);
        }
    }
}
