//! What the standard datasets and samplers share. It uses only the public API of `trainer-sdk`, and
//! other plugins are welcome to it.

pub mod csv;
pub mod drawing;
pub mod features;
pub mod folders;
pub mod identifiers;
pub mod jsonl;
pub mod labels;
pub mod lines;
mod masking;
pub mod npy;
pub mod numbers;
pub mod pictures;
pub mod profile;
pub mod records;
pub mod shelf;
pub mod splits;
pub mod survey;
pub mod table;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
pub mod text;
pub mod windows;

pub use masking::{Mask, Maskable};
use trainer_sdk::Error;

/// A cell or a name, cut short enough for a message.
pub fn excerpt(text: &str) -> String {
    const MAX: usize = 40;
    let mut short: String = text.chars().take(MAX).collect();
    if short.len() < text.len() {
        short.push('…');
    }
    short.replace('\n', " ")
}

/// The refusal of the config's `key`, which names a column that is not among the `known`.
pub fn unknown_column<'a>(key: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    const MAX: usize = 1000;
    let known = known.take(MAX).map(excerpt).collect::<Vec<_>>().join("`, `");
    Error::config(key, format!("unknown column `{name}`, expected one of `{known}`"))
}
