//! What each column of a table seems to hold, for `trainer init`.

use std::collections::{HashMap, HashSet};

use trainer_sdk::prelude::*;

use crate::identifiers::is_id;
use crate::numbers::{is_missing, parse};
use crate::table::{Cell, Dialect, Format};

/// Distinct values are counted among this many cells of the table.
const COUNTED_CELLS: u64 = 1 << 24;
/// With this many words a cell on average, a column is prose, and no longer names.
const PROSE: u64 = 5;
const EXAMPLE_CHARACTERS: usize = 30;
/// So few values are categories, however few the rows.
const FEW: u64 = 20;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Numbers,
    Categories,
    Prose,
    Chats,
    Identifiers,
    /// Short texts that are nearly all different, such as names.
    Unique,
    Constant,
    /// Lists, dates and the like.
    Other,
}

#[derive(Default, Serialize)]
struct Column {
    name: String,
    kind: Option<Kind>,
    /// The start of its first value.
    example: String,
    /// Rows that have no value.
    gaps: u64,
    distinct: u64,
    /// Of its numbers, if all are whole: the largest less the least.
    whole_range: Option<f64>,
    #[serde(skip)]
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    filled: u64,
    counted: u64,
    hashes: HashSet<u64>,
    numbers: u64,
    wholes: u64,
    ends: Option<[f64; 2]>,
    words: u64,
    chats: u64,
    others: u64,
}

impl Seen {
    fn add(&mut self, cell: &Cell, is_counted: bool) {
        let Some(text) = cell.text() else {
            let is_turn = |cell: &Cell| matches!(cell, Cell::Object(it) if it.contains_key("role"));
            let is_chat = matches!(cell, Cell::List(turns) if turns.first().is_some_and(is_turn));
            self.filled += 1;
            *(if is_chat { &mut self.chats } else { &mut self.others }) += 1;
            return;
        };
        let text = text.trim();
        if is_missing(text) {
            return;
        }
        self.filled += 1;
        self.words += text.split_whitespace().count() as u64;
        self.chats += u64::from(text.starts_with("[{") && text.contains("\"role\""));
        if is_counted {
            self.counted += 1;
            self.hashes.insert(Key(0).named(text).0);
        }
        if let Some(number) = parse(text) {
            let [low, high] = self.ends.unwrap_or([number; 2]);
            self.ends = Some([low.min(number), high.max(number)]);
            (self.numbers, self.wholes) =
                (self.numbers + 1, self.wholes + u64::from(number.fract() == 0.0));
        }
    }
}

impl Column {
    fn settle(&mut self, rows: u64) {
        let Seen { filled, counted, numbers, wholes, ends, words, chats, others, .. } = self.seen;
        (self.gaps, self.distinct) = (rows.saturating_sub(filled), self.seen.hashes.len() as u64);
        self.whole_range = ends.filter(|_| wholes == filled).map(|[low, high]| high - low);
        let counts_rows = rows > 2 * FEW
            && self.distinct == rows
            && [0.0, 1.0].iter().any(|&first| ends == Some([first, first + rows as f64 - 1.0]));
        self.kind = Some(match self.distinct {
            _ if chats > 0 => Kind::Chats,
            _ if others > 0 => Kind::Other,
            0 => Kind::Constant,
            1 if self.gaps == 0 && counted == filled => Kind::Constant,
            _ if wholes == filled && (counts_rows || is_id(self.name.trim())) => Kind::Identifiers,
            // A stray word among numbers is a typo, which the dataset will point to.
            _ if 50 * (filled - numbers) <= filled => Kind::Numbers,
            distinct if words >= PROSE * filled && (distinct > FEW || 2 * distinct > counted) => {
                Kind::Prose
            }
            distinct if 2 * distinct <= counted => Kind::Categories,
            _ if is_id(self.name.trim()) => Kind::Identifiers,
            distinct if distinct <= FEW => Kind::Categories,
            _ => Kind::Unique,
        });
    }
}

/// The index becomes a JSON list: the number of rows, and then the columns.
pub fn write<F: Format>(path: &str, dialect: &Dialect) -> Result<()> {
    let (notes, mut columns, mut places) = (F::notes(path)?, Vec::<Column>::new(), HashMap::new());
    let (mut rows, mut cells) = (0, 0);
    F::read(path, dialect, &mut |row, _| {
        (rows, cells) = (rows + 1, cells + row.len() as u64);
        for (name, cell) in row.iter().filter(|(name, _)| !notes.is_index(name)) {
            let place = *places.entry(name.clone()).or_insert_with(|| {
                columns.push(Column { name: name.clone(), ..Column::default() });
                columns.len() - 1
            });
            let Column { seen, example, .. } = &mut columns[place];
            if seen.filled == 0 {
                *example =
                    cell.text().unwrap_or_default().chars().take(EXAMPLE_CHARACTERS).collect();
            }
            seen.add(cell, cells <= COUNTED_CELLS);
        }
        Ok(())
    })?;
    ensure!(rows > 0, "{path} has no rows");
    columns.iter_mut().for_each(|column| column.settle(rows));
    let mut writer = index::Writer::default();
    serde_json::to_writer(&mut writer, &(rows, columns))?;
    writer.finish()
}
