//! A Hugging Face tokenizer, which cuts text as transformers does.

use serde_json::{Map, Value as Json};
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, TruncationParams};
use trainer_data::labels::MAX_CLASSES;
use trainer_data::text::{read_json, read_text};
use trainer_sdk::prelude::*;

use crate::config::Config;

const USUAL_LENGTH: usize = 1024;
const LONGEST: usize = 1 << 20;
/// A longer text is tokenized only as far as it is needed.
const SHORT_BYTES: usize = 1 << 16;
/// No token depends on text that is this many tokens further on.
const LOOKAHEAD: usize = 1024;

/// Older configs leave these to transformers' class, which has them by these spellings.
const USUAL_SPECIAL: [(&str, &[&str]); 7] = [
    ("pad_token", &["[PAD]", "<pad>"]),
    ("unk_token", &["[UNK]", "<unk>"]),
    ("cls_token", &["[CLS]"]),
    ("sep_token", &["[SEP]"]),
    ("mask_token", &["[MASK]", "<mask>"]),
    ("bos_token", &["<s>"]),
    ("eos_token", &["</s>", "<|endoftext|>"]),
];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// tokenizer_config.json.
    pub settings: Map<String, Json>,
    pub max_length: usize,
    /// What each text ends with, for `add_eos`.
    end: Option<u32>,
}

/// A text's tokens, as far as they fit.
pub struct Tokens {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    /// The bytes of the text that each has come from.
    pub offsets: Vec<(usize, usize)>,
    pub is_cut: bool,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::new(error.to_string())
}

/// With the class that follows tokenizer.json, as training did. A model's own class may rebuild it
/// otherwise.
fn keep_settings(mut settings: Map<String, Json>, is_pair: bool) -> Result<()> {
    settings.retain(|key, _| {
        !matches!(&**key, "add_bos_token" | "add_eos_token" | "add_prefix_space" | "auto_map")
    });
    settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    let inputs =
        ["input_ids", "attention_mask"].into_iter().chain(is_pair.then_some("token_type_ids"));
    settings.insert("model_input_names".into(), inputs.collect());
    host::keep("tokenizer_config.json", &serde_json::to_vec_pretty(&settings)?)
}

impl Tokenizer {
    /// The training set's is kept with the run.
    pub fn open(config: &Config, role: &Role) -> Result<Self> {
        let in_key = |key| move |error: Error| Error::config(key, error.message);
        let text = read_text(&config.tokenizer).map_err(in_key("tokenizer"))?;
        let inner = text.parse().map_err(|why| {
            Error::config(
                "tokenizer",
                format!("{} is not a tokenizer.json: {why}", config.tokenizer),
            )
        });
        let mut inner: tokenizers::Tokenizer = inner?;
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        host::progress();
        let settings = config
            .tokenizer_config
            .as_deref()
            .map(read_json)
            .transpose()
            .map_err(in_key("tokenizer_config"))?;
        let mut settings: Map<_, _> = settings.unwrap_or_default();
        for (name, spellings) in USUAL_SPECIAL {
            if let Some(&token) =
                spellings.iter().find(|it| inner.get_added_vocabulary().is_special_token(it))
            {
                settings.entry(name).or_insert(token.into());
            }
        }
        if role.training.is_none() {
            host::keep("tokenizer.json", text.as_bytes())?;
            keep_settings(settings.clone(), config.texts().len() == 2)?;
        }

        let own_length = settings
            .get("model_max_length")
            .and_then(Json::as_f64)
            .filter(|&it| it <= LONGEST as f64);
        let max_length =
            config.max_length.or(own_length.map(|it| it as usize)).unwrap_or(USUAL_LENGTH);
        let mut this = Self { inner, settings, max_length, end: None };
        if config.add_eos {
            this.end = this.special_id("eos_token");
            ensure!(
                this.end.is_some(),
                key = "add_eos",
                "the tokenizer's config names no `eos_token`"
            );
        }
        let least = this.added(config.texts().len() == 2) + 2;
        ensure!(
            (least..=LONGEST).contains(&max_length),
            key = "max_length",
            "it must be {least} to {LONGEST}"
        );
        Ok(this)
    }

    /// A token that the config names, such as `eos_token`.
    pub fn special(&self, name: &str) -> Option<&str> {
        let token = self.settings.get(name)?;
        token.as_str().or(token["content"].as_str())
    }

    fn special_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.special(name)?)
    }

    /// No real token sees it, so any id would do.
    pub fn padding(&self) -> u32 {
        self.special_id("pad_token").unwrap_or(0)
    }

    pub fn vocabulary(&self) -> Result<Vec<String>> {
        let tokens = self.inner.get_vocab(true);
        let last = tokens.values().copied().max().unwrap_or(0);
        ensure!((last as usize) < 4 * MAX_CLASSES, key = "tokenizer", "it has ids up to {last}");
        Ok((0..=last).map(|id| self.inner.id_to_token(id).unwrap_or_default()).collect())
    }

    fn added(&self, is_pair: bool) -> usize {
        self.inner.get_post_processor().map_or(0, |it| it.added_tokens(is_pair))
    }

    /// With the special tokens that the tokenizer adds.
    pub fn of_texts(&self, first: &str, second: Option<&str>) -> Result<Tokens> {
        let room = self.max_length - self.added(second.is_some());
        let mut tokens = self.encode(first, second, room, true)?;
        // A text that was cut has not ended.
        if let Some(end) = self
            .end
            .filter(|&it| tokens.ids.len() < self.max_length && tokens.ids.last() != Some(&it))
        {
            tokens.ids.push(end);
            tokens.types.push(tokens.types.last().copied().unwrap_or(0));
        }
        Ok(tokens)
    }

    /// A template has written any special tokens itself.
    pub fn of_chat(&self, text: &str) -> Result<Tokens> {
        self.encode(text, None, self.max_length, false)
    }

    fn encode(
        &self,
        first: &str,
        second: Option<&str>,
        room: usize,
        adds_special: bool,
    ) -> Result<Tokens> {
        let (first, second) =
            (self.enough_of(first)?, second.map(|it| self.enough_of(it)).transpose()?);
        let is_cut = first.len() + second.as_ref().map_or(0, Encoding::len) > room;
        let limit = TruncationParams { max_length: room, ..TruncationParams::default() };
        let (mut first, mut second) = truncate_encodings(first, second, &limit).map_err(failed)?;
        // Joining a pair would join each overflowing piece of one with each of the other.
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        let all = if adds_special {
            self.inner.post_process(first, second, true).map_err(failed)?
        } else {
            first
        };
        let (ids, types, offsets) =
            (all.get_ids().into(), all.get_type_ids().into(), all.get_offsets().into());
        Ok(Tokens { ids, types, offsets, is_cut })
    }

    fn enough_of(&self, text: &str) -> Result<Encoding> {
        let mut bytes = SHORT_BYTES;
        loop {
            host::progress();
            let encoding = self
                .inner
                .encode(&text[..text.floor_char_boundary(bytes)], false)
                .map_err(failed)?;
            if bytes >= text.len() || encoding.len() > self.max_length + LOOKAHEAD {
                return Ok(encoding);
            }
            bytes *= 2;
        }
    }
}
