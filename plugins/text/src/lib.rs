//! The bytes of a text file, as UTF-8 with LF line ends, cut into windows for a language model.
//! A file that is saved that way is read in place; any other is converted into the index.

use std::io::{BufRead, Read};

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use trainer_data::npy;
use trainer_data::shelf::{Place, Shelf};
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
    /// The shares of the run to start and end at, so that one file can give both sets.
    #[schemars(extend("default" = WHOLE))]
    part: Option<[f64; 2]>,
    /// Takes the bytes as they are. Otherwise they are those of UTF-8 with LF line ends.
    #[serde(default)]
    raw: bool,
}

impl Corpus for Text {
    type Config = Self;

    fn index(config: Self, _role: &Role, writer: &mut index::Writer) -> Result<(Tokens, Cut)> {
        let Self { path, context, stride, part, raw } = config;
        let (place, shelf, count) = match if raw { None } else { needs_converting(&path)? } {
            None => {
                let (place, shelf) = Place::in_lone_file(&path, 0, writer)?;
                (place, shelf, files::stat(&path)?.size)
            }
            Some(encoding) => {
                let place = Place::next_in(writer);
                convert(&path, encoding, writer)?;
                (place, Shelf::default(), writer.position() - place.offset)
            }
        };
        let encoding = npy::Encoding::parse("u1")?;
        Ok((
            Tokens { path, shelf, place, encoding, count, vocabulary: 256 },
            Cut { context, stride, part },
        ))
    }
}

dataset!(Windows<Text>);

/// The file's encoding, unless it is plain UTF-8 with LF line ends.
fn needs_converting(path: &str) -> Result<Option<&'static Encoding>> {
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    match (Encoding::for_bom(&start), &start[..]) {
        (Some((encoding, _)), _) => return Ok(Some(encoding)),
        (_, [1..=0xff, 0, ..]) => return Ok(Some(UTF_16LE)),
        (_, [0, 1..=0xff, ..]) => return Ok(Some(UTF_16BE)),
        (_, [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4]) => {
            bail!(key = "path", "{path} is compressed; unpack it, or {USE_RAW}")
        }
        _ => {}
    }
    let (mut has_returns, mut is_ascii) = (false, true);
    let flaw = decode(path, UTF_8, |text| {
        has_returns |= text.contains('\r');
        is_ascii &= text.is_ascii();
        Ok(())
    })?;
    if let Some(line) = flaw {
        ensure!(
            is_ascii,
            "{path}:{line}: this is not UTF-8, though earlier lines are; mend it, or {USE_RAW}"
        );
        host::warn(format!(
            "{path}:{line} is not UTF-8, so the file is read as Windows-1252; or {USE_RAW}"
        ));
    }
    Ok(flaw.map(|_| WINDOWS_1252).or(has_returns.then_some(UTF_8)))
}

fn convert(path: &str, encoding: &'static Encoding, writer: &mut index::Writer) -> Result<()> {
    let mut after_return = false;
    let flaw = decode(path, encoding, |text| {
        let kept = text.bytes().filter_map(|byte| {
            let is_inside_crlf =
                std::mem::replace(&mut after_return, byte == b'\r') && byte == b'\n';
            (!is_inside_crlf).then_some(if byte == b'\r' { b'\n' } else { byte })
        });
        writer.append(&kept.collect::<Vec<_>>())
    })?;
    flaw.map_or(Ok(()), |line| bail!("{path}:{line}: this is not {}", encoding.name()))
}

/// Shows `visit` the text, up to the first bytes that are not in the encoding. Gives their line.
fn decode(
    path: &str,
    encoding: &'static Encoding,
    mut visit: impl FnMut(&str) -> Result<()>,
) -> Result<Option<usize>> {
    let (mut file, mut decoder) = (File::open(path)?, encoding.new_decoder_with_bom_removal());
    let (mut text, mut line) = (String::with_capacity(1 << 20), 1usize);
    loop {
        let bytes = file.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read) =
            decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
        file.consume(read);
        line = line.saturating_add(text.bytes().filter(|&byte| byte == b'\n').count());
        ensure!(
            !text.contains('\0'),
            "{path} has a zero, so it is not text in {}; save it as UTF-8, or {USE_RAW}",
            encoding.name()
        );
        visit(&text)?;
        text.clear();
        match result {
            DecoderResult::Malformed(..) => return Ok(Some(line)),
            _ if is_last => return Ok(None),
            _ => {}
        }
    }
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
            for bytes in [
                text.clone().into_bytes(),
                marked.clone().into_bytes(),
                WINDOWS_1252.encode(&text).0.into(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ] {
                std::fs::write(&file, bytes)?;
                let table = json!({"path": file.path(), "context": clean.len() - 1, "stride": 1});
                let windows: Windows<Text> = open_dataset(&table, &training())?;
                assert_eq!(windows.describe()?.length, 1);
                let expected: Vec<_> = clean.bytes().skip(1).map(i64::from).collect();
                assert_eq!(windows.get(0)?.tensor("target")?.values::<i64>()?, expected);
            }
        }
        Ok(())
    }
}
