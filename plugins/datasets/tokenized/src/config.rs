//! The keys of a table that has a `tokenizer`.

use trainer_data::labels::Task;
use trainer_data::splits::AllSplits;
use trainer_data::text::Encoding;
use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Csv,
    Jsonl,
    Parquet,
}

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// A file, a folder of such files, or a pattern.
    #[schemars(example = &"train.csv")]
    pub path: String,
    /// The files' format. Under `csv`, `jsonl` or `parquet` it is that, and is left out.
    #[schemars(example = &"csv")]
    pub format: FileFormat,
    /// A tokenizer.json, a folder that holds one, or `hf:OWNER/NAME`.
    #[schemars(example = &"tokenizer.json")]
    pub tokenizer: String,
    /// The column of text, or two that the tokenizer joins as a pair.
    pub text: Option<OneOrMany<String>>,
    /// In place of `text`, a column of chats: lists of turns, each with a `role` and its `content`.
    pub messages: Option<String>,
    /// The column to predict. Without it the target is the next token; in a chat, only the
    /// assistant's.
    pub label: Option<String>,
    /// In place of `label`, for embeddings: a column whose text matches that of `text`.
    pub positive: Option<String>,
    /// The most tokens in a sample; the rest are cut from its end. By default the tokenizer's
    /// `model_max_length`, or else 1,024.
    pub max_length: Option<usize>,
    /// Fills each sample with as many whole rows as fit `max_length`. None attends to another.
    #[serde(default)]
    pub pack: bool,
    /// Ends each text with the tokenizer's `eos_token`, so that a language model learns to stop.
    #[serde(default)]
    pub add_eos: bool,
    /// A file with a Jinja template for `messages`. By default, the tokenizer's own.
    pub chat_template: Option<String>,
    /// The file with the special tokens. By default, the tokenizer_config.json beside the
    /// tokenizer.
    pub tokenizer_config: Option<String>,
    #[serde(default)]
    pub task: Task,
    /// For CSV: the one character between cells. By default, it is found.
    pub delimiter: Option<char>,
    #[serde(default)]
    pub encoding: Encoding,
    #[serde(default)]
    pub all_splits: AllSplits,
    /// Columns that no key names are never read, so this changes nothing.
    #[serde(default)]
    #[schemars(skip)]
    #[expect(dead_code)]
    ignore: Vec<String>,
}

impl Config {
    pub fn texts(&self) -> &[String] {
        self.text.as_ref().map_or(&[], |it| &it.0)
    }

    pub fn check(&self) -> Result<()> {
        let Self { text, messages, label, positive, .. } = self;
        ensure!(
            text.is_some() != messages.is_some(),
            "give one of `text` and `messages`: the column to tokenize"
        );
        ensure!(
            text.is_none() || matches!(self.texts().len(), 1 | 2),
            key = "text",
            "give one column, or two"
        );
        let is_alone = label.is_none() && self.texts().len() == 1;
        ensure!(
            positive.is_none() || is_alone,
            key = "positive",
            "it goes with one column of `text`, and no `label`"
        );
        ensure!(
            !self.pack || label.is_none() && positive.is_none(),
            key = "pack",
            "it is only for the next token"
        );
        Ok(())
    }
}
