//! What the index holds.

use std::ops::Range;

use trainer_data::labels::{Label, Target};
use trainer_data::records::Records;
use trainer_sdk::prelude::*;

/// One row.
#[derive(Serialize, Deserialize)]
pub struct Document {
    pub file: usize,
    pub line: u64,
    pub label: Label,
    pub ids: Vec<u32>,
    /// For a pair: which text each token is from.
    pub types: Vec<u32>,
    /// The tokens that are targets, if they have one before them.
    pub learned: Vec<Range<usize>>,
    pub positive: Vec<u32>,
}

impl Document {
    pub fn next_tokens(&self) -> Vec<i64> {
        let mut targets = vec![Field::NO_CLASS; self.ids.len()];
        for place in self.learned.iter().cloned().flatten().filter(|&place| place > 0) {
            targets[place - 1] = self.ids[place].into();
        }
        targets
    }

    pub fn has_next_token(&self) -> bool {
        self.learned.iter().any(|span| span.end > span.start.max(1))
    }
}

#[derive(Serialize, Deserialize)]
pub enum Purpose {
    Label(Target),
    NextToken,
    Matching,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub paths: Vec<String>,
    pub documents: Records,
    /// If documents are packed: the numbers of each sample's.
    pub packs: Option<Records>,
    pub purpose: Purpose,
    /// Each id's token.
    pub vocabulary: Vec<String>,
    pub padding: u32,
    pub max_length: usize,
    pub has_types: bool,
}
