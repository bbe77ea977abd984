//! The IDX format: two zero bytes, an element type, the number of axes, each axis's size as a
//! big-endian u32, and the elements.

use std::cmp::Ordering;
use std::io::{self, BufRead, Read};

use flate2::bufread::MultiGzDecoder;
use trainer_sdk::MAX_ELEMENTS;
use trainer_sdk::prelude::*;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;
const READ_SIZE: usize = 1 << 18;

/// A file of bytes with `AXES` axes, read as far as the end of its header.
pub struct IdxFile<const AXES: usize> {
    pub sizes: [u32; AXES],
    path: String,
    elements: Box<dyn Read>,
    /// The size of the file, unless it is gzipped.
    plain_size: Option<u64>,
}

impl<const AXES: usize> IdxFile<AXES> {
    const HEADER_SIZE: u64 = 4 + 4 * AXES as u64;

    /// `contents` says what the file should hold, for messages.
    pub fn open(path: &str, contents: &str) -> Result<Self> {
        let mut file = File::open(path)?;
        let plain_size = (!file.fill_buf()?.starts_with(&GZIP_MAGIC)).then_some(file.size());
        let mut elements: Box<dyn Read> = match plain_size {
            Some(_) => Box::new(file),
            None => Box::new(MultiGzDecoder::new(file)),
        };
        let mut word = || {
            let mut word = [0; 4];
            elements.read_exact(&mut word).map(|()| word).map_err(|error| unreadable(path, &error))
        };
        let [0, 0, element_type, axes] = word()? else { bail!("{path} is not an IDX file") };
        ensure!(
            element_type == UNSIGNED_BYTES,
            "{path} has elements of type {element_type:#04x}; only unsigned bytes (0x08) are read"
        );
        ensure!(
            usize::from(axes) == AXES,
            "{path} has {axes} dimensions, and {contents} have {AXES}"
        );
        let mut sizes = [0; AXES];
        for size in &mut sizes {
            *size = u32::from_be_bytes(word()?);
        }
        ensure!(!sizes.contains(&0), "{path} is empty: its sizes are {sizes:?}");
        let fits = product(&sizes[1..]) <= MAX_ELEMENTS as u64;
        ensure!(fits, "{path} is damaged: its header gives sizes {sizes:?}");
        Ok(Self { sizes, path: path.to_owned(), elements, plain_size })
    }

    /// Where the elements start, if they can be read in place.
    pub fn offset_in_file(&self) -> Result<Option<u64>> {
        let Some(size) = self.plain_size else { return Ok(None) };
        self.check_count(size.saturating_sub(Self::HEADER_SIZE))?;
        Ok(Some(Self::HEADER_SIZE))
    }

    /// Passes on every element, a piece at a time.
    pub fn read_all(mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (mut buffer, mut count) = (vec![0; READ_SIZE], 0);
        // Reading on to the end makes gzip verify its checksum.
        while count <= product(&self.sizes) {
            match self.elements.read(&mut buffer).map_err(|error| unreadable(&self.path, &error))? {
                0 => break,
                read => {
                    take(&buffer[..read])?;
                    count += read as u64;
                }
            }
        }
        self.check_count(count)
    }

    fn check_count(&self, found: u64) -> Result<()> {
        let (Self { path, sizes, .. }, wanted) = (self, product(&self.sizes));
        match found.cmp(&wanted) {
            Ordering::Equal => Ok(()),
            Ordering::Less => {
                bail!(
                    "{path} is truncated: sizes {sizes:?} need {wanted} bytes, and it has {found}"
                )
            }
            Ordering::Greater => {
                bail!("{path} has more than the {wanted} bytes that its sizes {sizes:?} need")
            }
        }
    }
}

fn product(sizes: &[u32]) -> u64 {
    sizes.iter().fold(1, |count, &size| count.saturating_mul(size.into()))
}

fn unreadable(path: &str, error: &io::Error) -> Error {
    Error::new(match error.kind() {
        io::ErrorKind::UnexpectedEof => format!("{path} is truncated"),
        _ => format!("{path} cannot be read: {error}"),
    })
}
