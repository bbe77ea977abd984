//! The bytes of a text file, as UTF-8 with LF line ends, cut into windows for a language model.
//! A file that is saved that way is read in place; any other is converted into the index.

mod tokenizer;

use std::io::BufRead;

use trainer_data::npy;
use trainer_data::shelf::{Place, Shelf};
use trainer_data::text::{self, Encoding};
use trainer_data::windows::{Corpus, Cut, Tokens, WHOLE, Windows};
use trainer_sdk::prelude::*;

const USE_RAW: &str = "set raw = true to train on its bytes as they are";

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "train.txt", "context": 16 }]))]
struct Text {
    /// The text file.
    #[schemars(example = &"train.txt")]
    path: String,
    /// The number of tokens in a sample. The training set needs it, and other sets have the
    /// training set's by default.
    context: Option<usize>,
    /// The number of tokens from one window's start to the next. By default, `context`.
    stride: Option<u64>,
    /// The fractions of the file to start and end at, so that one file can give both sets.
    #[schemars(extend("default" = WHOLE))]
    part: Option<[f64; 2]>,
    /// Takes the bytes as they are. Otherwise they are those of UTF-8 with LF line ends.
    #[serde(default)]
    raw: bool,
    #[serde(default)]
    encoding: Encoding,
}

impl Corpus for Text {
    type Config = Self;

    fn index(config: Self, role: &Role, writer: &mut index::Writer) -> Result<(Tokens, Cut)> {
        if role.training.is_none() {
            tokenizer::keep()?;
        }
        let Self { path, context, stride, part, raw, encoding } = config;
        let advised = |error: Error| Error { message: format!("{error}; or {USE_RAW}"), ..error };
        let (place, shelf, count) = if raw || is_verbatim(&path, &encoding).map_err(advised)? {
            let (place, shelf) = Place::in_lone_file(&path, 0, writer)?;
            (place, shelf, files::stat(&path)?.size)
        } else {
            let place = Place::next_in(writer);
            convert(&path, &encoding, writer).map_err(advised)?;
            (place, Shelf::default(), writer.position() - place.offset)
        };
        let encoding = npy::Encoding::parse("u1")?;
        Ok((
            Tokens { path, shelf, place, encoding, count, vocabulary: 256 },
            Cut { context, stride, part },
        ))
    }
}

dataset!(Windows<Text>);

/// Whether the file is UTF-8 with LF line ends, and no byte-order mark.
fn is_verbatim(path: &str, encoding: &Encoding) -> Result<bool> {
    let mut text = text::Text::open(path, encoding)?;
    while text.is_verbatim()
        && let count @ 1.. = text.fill_buf()?.len()
    {
        text.consume(count);
    }
    Ok(text.is_verbatim())
}

fn convert(path: &str, encoding: &Encoding, writer: &mut index::Writer) -> Result<()> {
    let mut text = text::Text::open(path, encoding)?;
    while let piece @ [_, ..] = text.fill_buf()? {
        let count = piece.len();
        writer.append(piece)?;
        text.consume(count);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{json, open_dataset, prediction, put_file, training};

    use super::*;

    #[test]
    fn prediction_covers_the_whole_text() -> Result<()> {
        put_file("new.txt", "abcde");
        let table = json!({"path": "new.txt", "context": 3, "stride": 1, "part": [0.9, 1.0]});
        let windows: Windows<Text> = open_dataset(&table, &prediction(Description::default()))?;
        assert_eq!(windows.describe()?.length, 2);
        for (ids, index) in [vec![97i64, 98, 99], vec![100, 101]].into_iter().zip(0..) {
            assert_eq!(windows.get(index)?, Sample::default().with("input", Tensor::vector(ids)));
        }
        Ok(())
    }

    #[test]
    fn any_text_gives_the_same_bytes_however_it_is_saved() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        for seed in 0..60 {
            let mut random = Key(seed).stream();
            // Long enough to cross the first reads' ends.
            let rest = (0..random.below(9000))
                .map(|_| ['a', '\n', 'é', '€', ' '][random.below(5) as usize]);
            let clean: String = "Né ".chars().chain(rest).collect();
            let text = clean.replace('\n', ["\n", "\r\n", "\r"][seed as usize % 3]);
            let marked = format!("\u{feff}{text}");
            for (bytes, encoding) in [
                (text.clone().into_bytes(), "utf-8"),
                (marked.clone().into_bytes(), "gbk"),
                (encoding_rs::WINDOWS_1252.encode(&text).0.into(), "windows-1252"),
                (marked.encode_utf16().flat_map(u16::to_be_bytes).collect(), "utf-8"),
                (text.encode_utf16().flat_map(u16::to_le_bytes).collect(), "utf-16le"),
            ] {
                std::fs::write(&file, bytes)?;
                let (path, context) = (file.path(), clean.len() - 1);
                let table = json!({"path": path, "context": context, "encoding": encoding});
                let windows: Windows<Text> = open_dataset(&table, &training())?;
                assert_eq!(windows.describe()?.length, 1);
                let expected: Vec<_> = clean.bytes().skip(1).map(i64::from).collect();
                assert_eq!(windows.get(0)?.tensor("target")?.values::<i64>()?, expected);
            }
        }
        Ok(())
    }
}
