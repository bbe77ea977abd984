//! A starting config for text: DistilBERT for a label, and otherwise SmolLM2 with LoRA.

use std::path::Path;

use trainer_base::ConfigError;
use trainer_base::output::print_line;

use super::columns::{Column, Kind, Table, file_lines, objective};
use super::{HEAD, data_tables, list, quoted, training_tables};

const ENCODER: &str = "hf:distilbert/distilbert-base-uncased";
const DECODER: &str = "hf:HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn config(
    data: &Path,
    table: &Table,
    texts: &[&Column],
    label: Option<&Column>,
) -> Result<String, ConfigError> {
    let (args, names) = (table.args, Vec::from_iter(texts.iter().map(|it| &it.name)));
    let (mut keys, is_chat) = match texts {
        [only] if only.kind == Kind::Chats => {
            (format!("messages = {}\n", quoted(&only.name)), true)
        }
        [only] => (format!("text = {}\n", quoted(&only.name)), false),
        [_, _] if label.is_some() && texts.iter().all(|it| it.kind != Kind::Chats) => {
            (list("text", names.clone()), false)
        }
        _ => return Err(table.refuse(format!("it has text in {names:?}; choose with --text"))),
    };
    let (model, aim, rest) = match label {
        Some(label) => {
            let (is_quantity, aim) = table.task_of(label)?;
            let (loss, metrics) = objective(label, is_quantity);
            let task = if is_quantity { "regression" } else { "classification" };
            keys += &format!(
                "label = {}\ntask = \"{task}\"\ntokenizer = \"{ENCODER}\"\nmax_length = 256\n",
                quoted(&label.name)
            );
            let model = format!("plugin = \"bert\"\nweights = \"{ENCODER}\"    # for English\n");
            (
                model,
                format!("The label is {:?}: {aim}", label.name),
                metrics + &training_tables(loss, 0.00005, [3, 16]),
            )
        }
        None => {
            keys += &format!(
                "tokenizer = \"{DECODER}\"\nmax_length = 1024\n{}",
                if is_chat { "" } else { "add_eos = true\n" }
            );
            let model = format!(
                "plugin = \"llama\"\nweights = \"{DECODER}\"\nlora = {{ rank = 8, alpha = 16 }}\n"
            );
            let aim = if is_chat {
                "The target is the assistant's turns"
            } else {
                "There is no label, so the target is the next token"
            };
            (model, aim.to_owned(), training_tables("cross-entropy", 0.0005, [2, 8]))
        }
    };
    print_line(format_args!("Found {} rows, with text in {names:?}. {aim}.", table.rows));
    let eval = args.eval.as_deref().map(|path| file_lines(path, args)).transpose()?;
    let data =
        data_tables(&(file_lines(data, args)? + &keys), eval.as_deref(), [""; 2], table.rows);
    Ok(format!("{HEAD}\n[model]\n{model}\n{data}{rest}"))
}
