//! An array whose rows can be read one by one: where they lie, or else from a copy in the index.

use trainer_data::npy::{Encoding, Header};
use trainer_data::shelf::{Known, Place, Shelf, ShelfWriter};
use trainer_sdk::MAX_AXES;
use trainer_sdk::prelude::*;

use crate::store::Store;

const LARGEST_ROW: u64 = 1 << 28;
/// An array in Fortran order is turned this many bytes at a time, with a pass over it for each.
const BLOCK: u64 = 1 << 27;

#[derive(Serialize, Deserialize)]
pub struct Array {
    pub title: String,
    pub encoding: Encoding,
    pub length: u64,
    /// Of a row.
    pub shape: Vec<usize>,
    place: Place,
}

impl Array {
    pub fn index(
        store: &mut Store,
        name: &str,
        writer: &mut index::Writer,
        shelf: &mut ShelfWriter,
    ) -> Result<Self> {
        let reading = store.read(name)?;
        let (&Header { encoding, bytes, is_fortran, .. }, title) =
            (&reading.header, reading.title.clone());
        let [length, ref row @ ..] = reading.header.shape[..] else {
            bail!("{title} is one number, not rows")
        };
        ensure!(bytes > 0, "{title} is empty: its shape is {:?}", reading.header.shape);
        ensure!(row.len() < MAX_AXES, "{title}: a sample has at most {} dimensions", MAX_AXES - 1);
        ensure!(
            bytes / length <= LARGEST_ROW,
            "{title}: a row of {row:?} is over {} MiB",
            LARGEST_ROW >> 20
        );
        let shape: Vec<_> = row.iter().map(|&size| size as usize).collect();
        let mut array = Self { title, encoding, length, shape, place: Place::next_in(writer) };

        let is_scattered = is_fortran && array.row_bytes() > encoding.bytes;
        if let Some((path, offset)) = reading.place.clone().filter(|_| !is_scattered) {
            array.place =
                Place { file: Some(shelf.push(writer, &Known::find(&path)?, &())?), offset };
            return Ok(array);
        }
        writer
            .reserve(bytes)
            .map_err(|error| error.at(format_args!("{} must be unpacked", array.title)))?;
        if !is_scattered {
            return reading.for_each_piece(|_, piece| writer.append(piece)).map(|()| array);
        }
        drop(reading);
        let rows = (BLOCK / array.row_bytes() as u64).max(1);
        for first in (0..length.div_ceil(rows)).map(|block| block * rows) {
            writer.append(&array.turn(store, name, first, rows.min(length - first) as usize)?)?;
        }
        Ok(array)
    }

    /// Rows in C order, out of an array that has each place of a row as a run over all rows.
    fn turn(&self, store: &mut Store, name: &str, first: u64, rows: usize) -> Result<Vec<u8>> {
        let (mut reading, width, row_bytes) =
            (store.read(name)?, self.encoding.bytes, self.row_bytes());
        let (mut block, mut run) = (vec![0; rows * row_bytes], vec![0; rows * width]);
        for nth in 0..row_bytes / width {
            reading.skip(first * width as u64)?;
            reading.fill(&mut run)?;
            reading.skip((self.length - first - rows as u64) * width as u64)?;
            let (place, _) = self
                .shape
                .iter()
                .fold((0, nth), |(place, rest), size| (place * size + rest % size, rest / size));
            for (row, element) in block.chunks_exact_mut(row_bytes).zip(run.chunks_exact(width)) {
                row[place * width..][..width].copy_from_slice(element);
            }
        }
        reading.skip(1).map(|()| block)
    }

    fn row_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.encoding.bytes
    }

    pub fn row(&self, shelf: Shelf, nth: u64) -> Result<Tensor> {
        let bytes = self.place.read(shelf, nth * self.row_bytes() as u64, self.row_bytes())?;
        self.encoding.tensor(&self.shape, bytes)
    }
}
