//! A starting config for a table: a small MLP on its numbers and categories.

use std::path::Path;

use trainer_base::ConfigError;
use trainer_base::output::print_line;

use super::columns::{Column, Kind, Table, file_lines, objective};
use super::{Datasets, HEAD, data_tables, list, quoted, text, training_tables};
use crate::args::InitArgs;

/// A column with more categories than this is embedded.
const MOST_ONE_HOT: u64 = 100;
/// With fewer rows than this for each category, an embedding would only memorize them.
const ROWS_PER_CATEGORY: u64 = 8;
/// Beside this many other features, a column of text is not taken for the input.
const SEVERAL: usize = 3;

const MODEL: &str = "\n[model]\nplugin = \"mlp\"\nhidden = [128, 64]\ndropout = 0.1\n";

pub fn config(data: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    if args.pretrained {
        return Err(ConfigError::new("--pretrained", "it is for a folder of images"));
    }
    let datasets = Datasets::new()?;
    let table = Table::read(&datasets, data, args)?;
    let ((others, label), kept) = (table.split()?, table.all_named(&args.keep)?);
    let is_feature = |it: &Column| match it.kind {
        Kind::Categories => {
            it.distinct <= MOST_ONE_HOT.max((table.rows - it.gaps) / ROWS_PER_CATEGORY)
        }
        kind => kind == Kind::Numbers,
    };
    let (features, left_out): (Vec<&Column>, Vec<_>) =
        others.iter().partition(|it| is_feature(it) || kept.contains(it));
    let of_kind = |kind| Vec::from_iter(left_out.iter().copied().filter(|it| it.kind == kind));
    let mut texts = table.all_named(&args.text)?;
    if texts.is_empty() {
        texts = of_kind(Kind::Chats);
    }
    if texts.is_empty() && features.len() < SEVERAL {
        // With nothing else to learn from, even short texts are the input.
        texts = [of_kind(Kind::Prose), of_kind(Kind::Unique)]
            .into_iter()
            .take(1 + usize::from(features.is_empty()))
            .find(|it| !it.is_empty())
            .unwrap_or_default();
    }
    if !texts.is_empty() {
        return text::config(data, &table, &texts, label);
    }
    let label =
        label.ok_or_else(|| table.refuse("no column looks like a label; name it with --label"))?;
    if features.is_empty() {
        return Err(table.refuse(format!(
            "beside the label, {:?}, no column looks like a feature; see --keep and --text",
            label.name
        )));
    }

    let (is_quantity, aim) = table.task_of(label)?;
    let ignored = table.all_named(&args.ignore)?.into_iter().map(|it| (it, "as asked"));
    let ignored = Vec::from_iter(ignored.chain(left_out.iter().map(|&it| (it, reason(it.kind)))));
    let task = if is_quantity { "regression" } else { "classification" };
    let mut keys = format!("label = {}\ntask = \"{task}\"\n", quoted(&label.name));
    if !ignored.is_empty() {
        let lines =
            ignored.iter().map(|(it, why)| format!("    {},    # {why}\n", quoted(&it.name)));
        keys += &format!("ignore = [\n{}]\n", String::from_iter(lines));
    }
    keys += &list("keep", kept.iter().map(|it| &it.name));
    let train = file_lines(data, args)? + &keys + &encoding_keys(&features, is_quantity);
    let eval = args.eval.as_deref().map(|path| Ok(file_lines(path, args)? + &keys)).transpose()?;
    datasets.describe(&train, eval.as_deref()).map_err(|error| {
        error.with_lines([format!(
            "The label is {:?}. --label, --ignore, --keep, --task and --encoding set those keys.",
            label.name
        )])
    })?;

    let Table { rows, .. } = table;
    print_line(format_args!(
        "Found {rows} rows of {} features. The label is {:?}: {aim}.",
        features.len(),
        label.name
    ));
    left_out.iter().for_each(|it| {
        print_line(format_args!(
            "Left out {:?}, as in {:?}: {}.",
            it.name,
            it.example,
            reason(it.kind)
        ))
    });
    let (loss, metrics) = objective(label, is_quantity);
    let epochs = match rows {
        ..600 => 40,
        600..10_000 => 20,
        _ => 5,
    };
    let (data, training) = (
        data_tables(&train, eval.as_deref(), [""; 2], rows),
        training_tables(loss, 0.003, [epochs, 64]),
    );
    Ok(format!("{HEAD}{MODEL}\n{data}{metrics}{training}"))
}

fn reason(kind: Kind) -> &'static str {
    match kind {
        Kind::Identifiers => "an identifier",
        Kind::Categories => "too few rows have each of its values",
        Kind::Unique => "not plain numbers, and nearly every row has its own value",
        Kind::Constant => "the same in every row",
        Kind::Prose | Kind::Chats => "text, which `init --text` learns from",
        _ => "neither a number nor a category",
    }
}

/// An evaluation set has none of these: it is encoded as the training set was.
fn encoding_keys(features: &[&Column], is_quantity: bool) -> String {
    let (numbers, categories): (Vec<&Column>, Vec<_>) =
        features.iter().partition(|it| it.kind == Kind::Numbers || it.whole_range.is_some());
    let (one_hot, embedded): (Vec<_>, Vec<_>) =
        categories.into_iter().partition(|it| it.distinct <= MOST_ONE_HOT);
    let [one_hot, embedded] = [("categorical", one_hot), ("embedded", embedded)]
        .map(|(key, columns)| list(key, columns.iter().map(|it| &it.name)));
    let gaps = numbers.iter().filter(|it| it.gaps > 0).count();
    let missing = format!(
        "missing = \"median\"    # {gaps} of the {} columns of numbers have gaps\n",
        numbers.len()
    );
    let scale = if is_quantity {
        "scale_label = true    # predictions stay in its own units\n"
    } else {
        ""
    };
    format!("{one_hot}{embedded}{missing}standardize = true\n{scale}")
}
