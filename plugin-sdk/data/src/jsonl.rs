//! JSON Lines files.

use serde_json::Value as Json;
use trainer_sdk::prelude::*;

use crate::lines::Lines;
use crate::table::{Cell, Dialect, Format, Visitor};

pub struct JsonLines;

impl Format for JsonLines {
    const EXTENSIONS: &[&str] = &["jsonl", "ndjson"];

    fn read(path: &str, dialect: &Dialect, visit: Visitor) -> Result<()> {
        Lines::for_each(path, dialect.encoding, |line, number| match line.trim() {
            "" => Ok(()),
            line => visit(
                parse(line)?.into_iter().map(|(key, value)| (key, cell(value))).collect(),
                number,
            ),
        })
    }
}

fn parse(line: &str) -> Result<serde_json::Map<String, Json>> {
    const FORM: &str = "each line must be one whole JSON object";
    ensure!(!line.starts_with('['), "this is a JSON list; {FORM}");
    serde_json::from_str(line).map_err(|error| {
        // Python writes these for missing values, though JSON has no such words.
        let is_python = ["NaN", "Infinity"].iter().any(|word| line.contains(word));
        let cause = error.to_string().replace(" at line 1 column", " at column");
        Error::new(format!(
            "{cause}; {}",
            if is_python { "NaN and Infinity cannot be used" } else { FORM }
        ))
    })
}

fn cell(value: Json) -> Cell {
    match value {
        Json::Null => Cell::Missing,
        Json::Bool(truth) => Cell::Number(truth.into()),
        Json::Number(number) => number
            .as_i128()
            .map(Cell::whole)
            .or(number.as_f64().map(Cell::Number))
            .unwrap_or(Cell::Missing),
        Json::String(text) => Cell::Text(text),
        Json::Array(items) => Cell::List(items.into_iter().map(cell).collect()),
        Json::Object(object) => Cell::Object(object),
    }
}
