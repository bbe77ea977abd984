//! A tokenizer whose ids are bytes, which `trainer export --format hf` puts beside the model.

use serde_json::{Map, json};
use trainer_sdk::prelude::*;

pub fn keep() -> Result<()> {
    // A byte-level tokenizer spells the bytes that are not printable as the characters from U+0100
    // on.
    let mut spare = '\u{100}'..;
    let spelt = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => spare.next(),
    };
    let vocabulary: Map<_, _> = (0..=u8::MAX)
        .filter_map(spelt)
        .zip(0..)
        .map(|(token, id)| (token.into(), json!(id)))
        .collect();
    let bytes = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": false,
        "use_regex": false,
    });
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": model,
    });
    host::keep("tokenizer.json", tokenizer.to_string().as_bytes())?;
    host::keep("tokenizer_config.json", br#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#)
}
