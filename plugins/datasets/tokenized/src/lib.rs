//! The text or chats of a table, tokenized once, into the index.
//!
//! It stands in for `csv`, `jsonl` or `parquet` where they have a `tokenizer`, so that other runs
//! need not compile it.

mod chat;
mod config;
mod documents;
mod indexer;
mod packing;
mod tokenizer;

use trainer_data::Maskable;
use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;

use crate::config::Config;
use crate::documents::{Document, Purpose, Summary};

const SHORTEST_PADDED: usize = 8;

struct Tokenized {
    summary: Summary,
    is_prediction: bool,
}

impl Dataset for Tokenized {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        indexer::write_index(&config, role)
    }

    fn open(_config: Config, role: &Role) -> Result<Self> {
        Ok(Self { summary: index::summary()?, is_prediction: role.mode == Mode::Predict })
    }

    fn describe(&self) -> Result<Description> {
        let Summary {
            vocabulary, padding, purpose, max_length, has_types, packs, documents, ..
        } = &self.summary;
        let padded_lengths =
            if packs.is_some() { vec![*max_length] } else { padded_lengths(*max_length) };
        let row = |name: &str, classes: &[String], padding: i64| {
            let (padded_lengths, must_be_read) = (padded_lengths.clone(), name == "positions");
            attributes::set_field(
                name,
                &FieldAttributes { padded_lengths, must_be_read, ..attributes::of_field(name) },
            )?;
            Ok(Field {
                classes: classes.into(),
                padding: padding as f64,
                ..Field::varying(name, DType::Int64, &[None])
            })
        };
        let fields = [
            Some(row("input", vocabulary, (*padding).into())),
            has_types.then(|| row("token_type_ids", &[], 0)),
            packs.map(|_| row("positions", &[], 0)),
            match purpose {
                Purpose::Label(target) => Some(Ok(target.field())),
                _ if self.is_prediction => None,
                Purpose::NextToken => Some(row("target", vocabulary, Field::NO_CLASS)),
                Purpose::Matching => Some(row("positive", &[], (*padding).into())),
            },
        ];
        let fields = fields.into_iter().flatten().collect::<Result<_>>()?;
        Ok(Description { length: packs.unwrap_or(*documents).length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let (Summary { purpose, has_types, packs, .. }, documents) =
            (&self.summary, self.documents(index)?);
        let joined =
            |of: fn(&Document) -> Vec<i64>| Tensor::vector(documents.iter().flat_map(of).collect());
        let mut sample = Sample::default().with("input", joined(|it| wide(&it.ids)));
        if *has_types {
            sample.set("token_type_ids", joined(|it| wide(&it.types)));
        }
        if packs.is_some() {
            sample.set("positions", joined(|it| (0..it.ids.len() as i64).collect()));
        }
        Ok(match purpose {
            Purpose::Label(target) => sample.with("target", target.tensor(documents[0].label)),
            _ if self.is_prediction => sample,
            Purpose::NextToken => sample.with("target", joined(Document::next_tokens)),
            Purpose::Matching => sample.with("positive", joined(|it| wide(&it.positive))),
        })
    }

    fn name(&self, index: u64) -> Result<String> {
        let place = |it: &Document| format!("{}:{}", self.summary.paths[it.file], it.line);
        Ok(Vec::from_iter(self.documents(index)?.iter().map(place)).join(", "))
    }
}

impl Tokenized {
    fn documents(&self, index: u64) -> Result<Vec<Document>> {
        let numbers = self.summary.packs.map_or(Ok(vec![index]), |packs| packs.get(index))?;
        numbers.into_iter().map(|nth| self.summary.documents.get(nth)).collect()
    }
}

fn wide(ids: &[u32]) -> Vec<i64> {
    ids.iter().map(|&id| id.into()).collect()
}

/// 8, 16, 24, 32, 48, 64, 96 and so on, and last `longest`.
fn padded_lengths(longest: usize) -> Vec<usize> {
    let next = |&length: &usize| Some(length + ((1 << length.ilog2()) / 2).max(SHORTEST_PADDED));
    std::iter::successors(Some(SHORTEST_PADDED), next)
        .take_while(|&it| it < longest)
        .chain([longest])
        .collect()
}

dataset!(Maskable<Tokenized>);
