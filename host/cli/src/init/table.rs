//! A starting config for a CSV file: a small MLP on standardized columns.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use trainer_base::output::print_line;
use trainer_base::watch::blocking;
use trainer_base::{ConfigError, Limits};
use trainer_loader::{Load, Pipeline};

use super::{HEAD, data_tables, open, quoted, quoted_path, training_tables};
use crate::args::InitArgs;

/// The rows from which each column's mean and deviation are taken.
const ROWS: u64 = 2000;
/// Integer labels need `--task` if they have more distinct values than this, and than a tenth of
/// the rows.
const MANY_CLASSES: usize = 20;
const LARGEST_TARGET: f32 = 100.0;
const HEADER_BYTES: u64 = 16 << 20;

pub fn config(data: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    let label = args.label.clone().map_or_else(|| guess_label(data, args), Ok)?;
    let text =
        |key: &str, value: &Option<String>| Some(format!("{key} = {}\n", quoted(value.as_ref()?)));
    let list = |key: &str, names: &[String]| {
        (!names.is_empty()).then(|| format!("{key} = {}\n", toml::Value::from(names.to_vec())))
    };
    let options = [
        list("ignore", &args.ignore),
        list("keep", &args.keep),
        text("task", &args.task),
        text("encoding", &args.encoding),
    ];
    let options: String = options.into_iter().flatten().collect();
    let lines = |path: &Path| {
        let (path, label) = (quoted_path(path)?, quoted(&label));
        Ok(format!("plugin = \"csv\"\npath = {path}\nlabel = {label}\n{options}"))
    };
    let (train, eval) = (lines(data)?, args.eval.as_deref().map(lines).transpose()?);
    let mut pipeline = open(&train, eval.as_deref()).map_err(|error| {
        let advice =
            format!("The label is {label:?}. --label, --ignore, --keep, --task and --encoding set those keys.");
        error.with_lines([advice])
    })?;

    let refuse = |why: String| ConfigError::new(data.display(), why);
    let [mean, std] = moments(&mut pipeline, "input").map_err(refuse)?;
    let scaled = |set: &str| {
        format!(
            "\n[[data.{set}.transforms]]\nplugin = \"normalize\"\nmean = {mean:?}\nstd = {std:?}\n"
        )
    };
    let description = pipeline.description().clone();
    let classes = description.field("target").map_or(&[][..], |target| &target.classes);
    let (loss, aim) = match classes {
        [] => {
            let [mean, std] = moments(&mut pipeline, "target").map_err(refuse)?.map(|it| it[0]);
            if mean.abs() + std > LARGEST_TARGET {
                tracing::warn!(
                    "the label has a mean of {mean} and a standard deviation of {std}, and a \
                     network learns such large values very slowly; scale that column to about 1 in \
                     the file"
                );
            }
            ("mse", "a regression target".into())
        }
        [only] => return Err(refuse(format!("every row has {only:?} as its label, {label:?}"))),
        _ => {
            let are_numbers =
                classes.len() > 2 && classes.iter().all(|it| it.parse::<f64>().is_ok());
            let is_many = classes.len() > MANY_CLASSES.max(description.length as usize / 10);
            if are_numbers && is_many && args.task.is_none() {
                return Err(refuse(format!(
                    "{label:?} could be a regression target, or one of {} classes; pass --task \
                     regression or --task classification",
                    classes.len()
                )));
            }
            let doubt = if are_numbers && args.task.is_none() {
                " (for regression, pass --task regression)"
            } else {
                ""
            };
            ("cross-entropy", format!("{} classes{doubt}", classes.len()))
        }
    };
    let (rows, features) = (description.length, mean.len());
    print_line(format_args!(
        "Found {rows} rows of {features} features. The label is {label:?}: {aim}."
    ));
    let data = data_tables(&train, eval.as_deref(), [&scaled("train"), &scaled("eval")]);
    Ok(format!(
        "{HEAD}\n[model]\nplugin = \"mlp\"\nhidden = [128, 64]\n\n{data}{}",
        training_tables(loss, 20)
    ))
}

/// Only a guess: the `csv` plugin reads the file, and refuses what is wrong with it.
fn guess_label(path: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    let mut start = Vec::new();
    let read = || File::open(path)?.take(HEADER_BYTES).read_to_end(&mut start);
    blocking(format!("reading {}", path.display()), Limits::default().io, read)
        .map_err(|error| ConfigError::new(path.display(), error))?;
    let encoding = args.encoding.as_ref().and_then(|it| Encoding::for_label(it.as_bytes()));
    let (text, ..) = encoding.unwrap_or(UTF_8).decode(&start);
    let header = |delimiter: u8| {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        let is_header = |row: &csv::StringRecord| {
            !row.as_slice().is_empty()
                && !row.as_slice().trim_start_matches('"').starts_with("sep=")
        };
        reader.from_reader(text.as_bytes()).into_records().flatten().find(is_header)
    };
    let header = b"|\t;,".iter().copied().filter_map(header).max_by_key(csv::StringRecord::len);
    // The reader takes a quote after a space for text.
    let names = header.iter().flatten().map(|name| match name.strip_prefix('"') {
        Some(quoted) => quoted.strip_suffix('"').unwrap_or(name),
        None => name,
    });
    let names: Vec<_> =
        names.filter(|name| !name.is_empty() && args.ignore.iter().all(|it| it != name)).collect();
    let is_usual = |name: &&&str| ["label", "target", "class"].contains(&&*name.to_lowercase());
    let label = names.iter().find(is_usual).or(names.last());
    label
        .map(|&it| it.into())
        .ok_or_else(|| ConfigError::new(path.display(), "it has no header row"))
}

/// Each column's mean and standard deviation, to four digits of the deviation.
fn moments(pipeline: &mut Pipeline, field: &str) -> Result<[Vec<f32>; 2], String> {
    let length = pipeline.description().length;
    let count = length.min(ROWS);
    let places = (0..count).map(|nth| Some(nth * length / count)).collect();
    let batch = pipeline.load(&Load { places, ..Load::default() }).map_err(|it| it.to_string())?;
    let values = batch.tensor(field).and_then(|it| it.values::<f32>()).map_err(|it| it.message)?;
    let width = values.len() / batch.size;
    let of_column = |column: usize| {
        let cells = || values.iter().skip(column).step_by(width).map(|&cell| f64::from(cell));
        let mean = cells().sum::<f64>() / count as f64;
        let std = (cells().map(|cell| (cell - mean).powi(2)).sum::<f64>() / count as f64).sqrt();
        let std = if (std as f32).is_normal() { std } else { 1.0 };
        let unit = 10f64.powf(std.log10().floor() - 3.0);
        [mean, std].map(|value| ((value / unit).round() * unit) as f32).into()
    };
    let (means, deviations) =
        (0..width).map(of_column).collect::<Vec<(_, _)>>().into_iter().unzip();
    Ok([means, deviations])
}
