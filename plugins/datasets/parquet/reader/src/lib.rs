//! The rows of Parquet files.

mod source;
mod zstd;

use parquet::basic::LogicalType;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::record::Field as Stored;
use parquet::record::reader::TreeBuilder;
use serde_json::Value as Json;
use source::Source;
use trainer_data::labels::composed;
use trainer_data::table::{Cell, Dialect, Format, Notes, Visitor};
use trainer_sdk::prelude::*;

/// Few, since a row may hold an image.
const ROWS_AT_ONCE: usize = 64;

const TIME: Cell = Cell::Other("a date or time");

pub struct Parquet;

impl Format for Parquet {
    const EXTENSIONS: &[&str] = &["parquet", "pq"];

    fn notes(path: &str) -> Result<Notes> {
        let (_, metadata) = open(path)?;
        let written_by = |library: &str| {
            let mut all = metadata.file_metadata().key_value_metadata().into_iter().flatten();
            let text = all.find(|it| it.key == library).and_then(|it| it.value.as_deref());
            text.and_then(|text| text.parse::<Json>().ok()).unwrap_or_default()
        };
        let (hub, pandas) = (written_by("huggingface"), written_by("pandas"));
        let features = hub["info"]["features"].as_object().into_iter().flatten();
        let classes =
            features.filter(|(_, it)| it["_type"] == "ClassLabel").filter_map(|(column, it)| {
                let names = it["names"].as_array()?.iter().map(|name| name.as_str().map(composed));
                Some((column.clone(), names.collect::<Option<_>>()?))
            });
        let index = pandas["index_columns"].as_array().into_iter().flatten();
        let index = index.filter_map(Json::as_str).map(str::to_owned);
        Ok(Notes { classes: classes.collect(), index: index.collect() })
    }

    fn read(path: &str, _: &Dialect, visit: Visitor) -> Result<()> {
        let (source, metadata) = open(path)?;
        let columns = metadata.file_metadata().schema().get_fields().iter();
        // Those in nanoseconds would come as plain numbers.
        let is_time: Vec<_> = columns
            .map(|it| {
                matches!(
                    it.get_basic_info().logical_type_ref(),
                    Some(LogicalType::Timestamp { .. } | LogicalType::Time { .. })
                )
            })
            .collect();

        let mut number = 1;
        let read = metadata.row_groups().iter().try_for_each(|metadata| {
            let (group, reader) =
                (source.row_group(metadata), TreeBuilder::new().with_batch_size(ROWS_AT_ONCE));
            for row in reader.as_iter(metadata.schema_descr_ptr(), &group)? {
                visit(
                    row?.get_column_iter()
                        .zip(&is_time)
                        .map(|((name, value), &is_time)| {
                            (name.clone(), if is_time { TIME } else { cell(value) })
                        })
                        .collect(),
                    number,
                )?;
                number += 1;
            }
            Ok(())
        });
        read.map_err(|error: Error| error.at(format_args!("{path}, row {number}")))
    }
}

/// Hash tables ask for random keys. A sandbox has none to give, and no result depends on them.
#[cfg(target_arch = "wasm32")]
#[unsafe(no_mangle)]
unsafe extern "Rust" fn __getrandom_v03_custom(
    into: *mut u8,
    length: usize,
) -> Result<(), getrandom::Error> {
    // SAFETY: getrandom passes a buffer of that length.
    unsafe { into.write_bytes(0x5b, length) };
    Ok(())
}

fn open(path: &str) -> Result<(Source, ParquetMetaData)> {
    let source = Source::open(path)?;
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&source);
    let damaged = |error| Error::from(error).at(format_args!("{path} is not a whole Parquet file"));
    Ok((source, metadata.map_err(damaged)?))
}

fn cell(value: &Stored) -> Cell {
    Cell::Number(match *value {
        Stored::Bool(truth) => truth.into(),
        Stored::Byte(number) => number.into(),
        Stored::Short(number) => number.into(),
        Stored::Int(number) => number.into(),
        Stored::Long(number) => return Cell::whole(number.into()),
        Stored::UByte(number) => number.into(),
        Stored::UShort(number) => number.into(),
        Stored::UInt(number) => number.into(),
        Stored::ULong(number) => return Cell::whole(number.into()),
        Stored::Float16(number) => number.into(),
        Stored::Float(number) => number.into(),
        Stored::Double(number) => number,
        Stored::Decimal(_) => value.to_string().parse().unwrap_or(f64::NAN),
        Stored::Null => return Cell::Missing,
        Stored::Str(ref text) => return Cell::Text(text.clone()),
        Stored::Bytes(ref bytes) => return Cell::Bytes(bytes.data().to_vec()),
        Stored::ListInternal(ref list) => {
            return Cell::List(list.elements().iter().map(cell).collect());
        }
        // Hugging Face's datasets store an image as its `bytes` and its `path`.
        Stored::Group(ref parts) => {
            let bytes = parts.get_column_iter().find(|(name, _)| *name == "bytes");
            let object = || {
                parts.get_column_iter().map(|(name, part)| (name.clone(), cell(part).into_json()))
            };
            return bytes
                .map_or_else(|| Cell::Object(object().collect()), |(_, bytes)| cell(bytes));
        }
        Stored::MapInternal(_) => return Cell::Other("a map"),
        _ => return TIME,
    })
}
