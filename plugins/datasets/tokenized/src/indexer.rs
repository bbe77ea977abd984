//! One pass over the files, which tokenizes each row into the index.

use trainer_data::csv::Delimited;
use trainer_data::jsonl::JsonLines;
use trainer_data::labels::{Label, Labels, trained};
use trainer_data::lines::Lines;
use trainer_data::records::RecordWriter;
use trainer_data::splits::Splits;
use trainer_data::table::{Cell, Column, Dialect, Format, Notes, Values};
use trainer_parquet::Parquet;
use trainer_sdk::Named;
use trainer_sdk::prelude::*;

use crate::chat::{self, Template};
use crate::config::{Config, FileFormat};
use crate::documents::{Document, Purpose, Summary};
use crate::packing::pack;
use crate::tokenizer::Tokenizer;

pub fn write_index(config: &Config, role: &Role) -> Result<()> {
    config.check()?;
    let tokenizer = Tokenizer::open(config, role)?;
    let vocabulary = tokenizer.vocabulary()?;
    let is_as_trained = trained(role, "input").is_none_or(|it| it.classes == vocabulary);
    ensure!(is_as_trained, key = "tokenizer", "its vocabulary is not the training set's");
    let template =
        config.messages.as_ref().map(|_| Template::open(config, &tokenizer, role)).transpose()?;
    let labels = config.label.as_ref().map(|_| Labels::new(config.task, role)).transpose()?;
    let (columns, writer, documents, lengths, [cut, empty, without_target]) = Default::default();
    let mut indexer = Indexer {
        config,
        mode: role.mode,
        tokenizer,
        template,
        labels,
        columns,
        writer,
        documents,
        lengths,
        cut,
        empty,
        without_target,
    };
    let paths = match config.format {
        _ if role.mode == Mode::Predict && config.path.ends_with(".txt") => indexer.read_lines()?,
        FileFormat::Csv => indexer.read::<Delimited>(role)?,
        FileFormat::Jsonl => indexer.read::<JsonLines>(role)?,
        FileFormat::Parquet => indexer.read::<Parquet>(role)?,
    };
    indexer.finish(paths, vocabulary)
}

/// The first row of a file settles them.
struct Columns {
    /// One or two of text, or one of chats.
    input: Vec<Column>,
    label: Option<Column>,
    positive: Option<Column>,
}

/// Rows of some sort: how many there are, and the first one's file and line.
#[derive(Default)]
struct Tally(u64, (usize, u64));

impl Tally {
    fn count(&mut self, document: &Document, is_of_sort: bool) {
        if is_of_sort {
            *self =
                Self(self.0 + 1, if self.0 == 0 { (document.file, document.line) } else { self.1 });
        }
    }
}

struct Indexer<'a> {
    config: &'a Config,
    mode: Mode,
    tokenizer: Tokenizer,
    template: Option<Template>,
    labels: Option<Labels>,
    columns: Option<Columns>,
    writer: index::Writer,
    documents: RecordWriter,
    lengths: Vec<usize>,
    cut: Tally,
    empty: Tally,
    without_target: Tally,
}

impl Indexer<'_> {
    fn read<F: Format>(&mut self, role: &Role) -> Result<Vec<String>> {
        let config @ Config { path: root, encoding, delimiter, messages, label, positive, .. } =
            self.config;
        let paths = Splits::new(config.all_splits, role).shards_at(root, F::EXTENSIONS)?;
        let expected = Vec::from_iter(
            config.texts().iter().chain(messages).chain(label).chain(positive).map(String::as_str),
        );
        for (file, path) in paths.iter().enumerate() {
            let (notes, dialect) =
                (F::notes(path)?, Dialect { encoding, delimiter: *delimiter, expected: &expected });
            self.columns = None;
            F::read_under(root, path, &dialect, &mut |cells, line| {
                self.add(cells, &notes, file, line)
            })?;
        }
        Ok(paths)
    }

    /// Plain text, with a sample on each line.
    fn read_lines(&mut self) -> Result<Vec<String>> {
        let config @ Config { path, encoding, .. } = self.config;
        let [column] = config.texts() else {
            bail!("{path} is plain text, and the run reads pairs or chats")
        };
        Lines::for_each(path, encoding, |text, line| match text.trim() {
            "" => Ok(()),
            _ => self.add(
                vec![(column.clone(), Cell::Text(text.into()))],
                &Notes::default(),
                0,
                line,
            ),
        })?;
        Ok(vec![path.clone()])
    }

    fn find_columns(&self, row: &mut Values) -> Result<Columns> {
        let (config @ Config { messages, label, positive, .. }, is_prediction) =
            (self.config, self.mode == Mode::Predict);
        let input = config
            .texts()
            .iter()
            .map(|name| ("text", name))
            .chain(messages.iter().map(|name| ("messages", name)));
        Ok(Columns {
            input: input.map(|(key, name)| row.require(key, name)).collect::<Result<_>>()?,
            label: match label {
                Some(name) if is_prediction => row.column(name),
                name => name.as_ref().map(|name| row.require("label", name)).transpose()?,
            },
            positive: positive
                .as_ref()
                .filter(|_| !is_prediction)
                .map(|name| row.require("positive", name))
                .transpose()?,
        })
    }

    fn add(&mut self, cells: Named<Cell>, notes: &Notes, file: usize, line: u64) -> Result<()> {
        let mut row = Values::new(cells);
        let columns = self.columns.take().map_or_else(|| self.find_columns(&mut row), Ok)?;
        let mut is_empty = false;
        let (tokens, learned) = match (&self.template, &columns.input[..]) {
            (Some(template), [column]) => {
                row.take(column, |cell| match (chat::turns(cell)?, self.mode) {
                    (turns, Mode::Predict) if self.labels.is_none() => {
                        Ok((template.prompt(&turns, &self.tokenizer)?, Vec::new()))
                    }
                    (turns, _) => template.tokenize(&turns, &self.tokenizer),
                })?
            }
            (_, input) => {
                let texts = input
                    .iter()
                    .map(|column| row.take(column, text))
                    .collect::<Result<Vec<_>>>()?;
                is_empty = texts.iter().all(|it| it.trim().is_empty());
                let tokens =
                    self.tokenizer.of_texts(&texts[0], texts.get(1).map(String::as_str))?;
                let all = 0..tokens.ids.len();
                (tokens, vec![all])
            }
        };
        let positive = columns
            .positive
            .as_ref()
            .map(|column| self.tokenizer.of_texts(&row.take(column, text)?, None))
            .transpose()?;
        let label = match (&mut self.labels, &columns.label) {
            (Some(labels), Some(column)) => {
                row.take(column, |cell| labels.read_cell(&cell, notes.classes_of(column), line))?
            }
            _ => Label::NONE,
        };
        let is_cut = tokens.is_cut || positive.as_ref().is_some_and(|it| it.is_cut);
        // A model needs a token to look at, even for an empty text.
        let filled = |ids: Vec<u32>, with| if ids.is_empty() { vec![with] } else { ids };
        let document = Document {
            file,
            line,
            label,
            ids: filled(tokens.ids, self.tokenizer.padding()),
            types: if columns.input.len() == 2 { filled(tokens.types, 0) } else { Vec::new() },
            learned,
            positive: positive
                .map(|it| filled(it.ids, self.tokenizer.padding()))
                .unwrap_or_default(),
        };
        self.columns = Some(columns);
        self.cut.count(&document, is_cut);
        self.empty.count(&document, is_empty);
        self.without_target.count(&document, !document.has_next_token());
        self.lengths.push(document.ids.len());
        self.documents.push(&mut self.writer, &document)
    }

    fn finish(mut self, paths: Vec<String>, vocabulary: Vec<String>) -> Result<()> {
        let (Config { path, .. }, rows, max_length) =
            (self.config, self.documents.length(), self.tokenizer.max_length);
        ensure!(rows > 0, "{path} has no rows");
        let report = |&Tally(count, (file, line)): &Tally, what: &str| {
            if count > 0 {
                host::warn(format!(
                    "{count} of {rows} rows {what}, the first being {}:{line}",
                    paths[file]
                ));
            }
        };
        ensure!(
            self.empty.0 < rows || self.mode == Mode::Predict,
            key = "text",
            "it is empty in every row of {path}"
        );
        report(&self.empty, "have no text");
        report(&self.cut, &format!("are truncated to max_length = {max_length}"));
        let purpose = match self.labels {
            Some(labels) => Purpose::Label(labels.finish(path, rows)?),
            None if self.config.positive.is_some() => Purpose::Matching,
            None => Purpose::NextToken,
        };
        if matches!(purpose, Purpose::NextToken) && self.mode != Mode::Predict {
            let needed = if self.template.is_some() {
                "a turn of the `assistant` within `max_length`"
            } else {
                "two tokens"
            };
            ensure!(
                self.without_target.0 < rows,
                "{path}: no row has a target, which takes {needed}"
            );
            report(&self.without_target, "have no target, and add nothing to the loss");
        }

        let documents = self.documents.finish(&mut self.writer)?;
        let mut packs = None;
        if self.config.pack && self.mode != Mode::Predict {
            let mut records = RecordWriter::default();
            pack(&self.lengths, max_length)
                .iter()
                .try_for_each(|it| records.push(&mut self.writer, it))?;
            host::info(format!("{path}: {rows} rows are packed into {} samples", records.length()));
            packs = Some(records.finish(&mut self.writer)?);
        }
        let (padding, has_types) = (self.tokenizer.padding(), self.config.texts().len() == 2);
        self.writer.finish_with(&Summary {
            paths,
            documents,
            packs,
            purpose,
            vocabulary,
            padding,
            max_length,
            has_types,
        })
    }
}

fn text(cell: Cell) -> Result<String> {
    ensure!(!matches!(cell, Cell::Missing), "the text is missing; fill it in, or remove the row");
    cell.text()
        .map(Into::into)
        .ok_or_else(|| Error::new(format!("it is {}, not text", cell.kind())))
}
