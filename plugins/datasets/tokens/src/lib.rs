//! Token ids, cut into windows for a language model: a `.npy` array, raw binary, or text.

use std::io::{BufRead, Read, Seek, SeekFrom};

use trainer_data::excerpt;
use trainer_data::labels::{MAX_CLASSES, trained};
use trainer_data::lines::Lines;
use trainer_data::npy::{Encoding, Header, MAGIC};
use trainer_data::shelf::{Place, Shelf};
use trainer_data::text;
use trainer_data::windows::{Corpus, Cut, Tokens, WHOLE, Windows};
use trainer_sdk::prelude::*;

const PIECE: u64 = 1 << 20;

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Width {
    Uint8,
    Uint16,
    Uint32,
    Int32,
    Int64,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "train.npy", "context": 16 }]))]
struct Ids {
    /// The file of ids: an `.npy` array, raw binary, or numbers as text.
    #[schemars(example = &"train.npy")]
    path: String,
    /// The type of an id in raw little-endian binary. An `.npy` array or a text file needs none.
    dtype: Option<Width>,
    /// The number of ids, up to 262,144; giving it saves a pass over the file. By default, the
    /// training set's, or else the largest id plus one.
    vocabulary: Option<usize>,
    /// The number of tokens in a sample. The training set needs it, and other sets have the
    /// training set's by default.
    context: Option<usize>,
    /// The number of tokens from one window's start to the next. By default, `context`.
    stride: Option<u64>,
    /// The fractions of the file to start and end at, so that one file can give both sets.
    #[schemars(extend("default" = WHOLE))]
    part: Option<[f64; 2]>,
    #[serde(default)]
    encoding: text::Encoding,
}

impl Corpus for Ids {
    type Config = Self;

    fn index(config: Self, role: &Role, writer: &mut index::Writer) -> Result<(Tokens, Cut)> {
        let Self { path, dtype, vocabulary, context, stride, part, encoding } = config;
        let vocabulary = vocabulary.or(trained(role, "target").map(|target| target.classes.len()));
        let mut file = File::open(&path)?;
        let (mut tokens, largest) =
            match binary_form(&mut file, dtype).map_err(|error| error.at(&path))? {
                Some((encoding, start)) => {
                    let (place, shelf) = Place::in_lone_file(&path, start, writer)?;
                    let count = (file.size() - start) / encoding.bytes as u64;
                    let largest =
                        if vocabulary.is_some() { 0 } else { largest(file, start, encoding)? };
                    (Tokens { path, shelf, place, encoding, count, vocabulary: 0 }, largest)
                }
                None => copy_written(path, &encoding, writer)?,
            };
        tokens.vocabulary =
            vocabulary.unwrap_or(largest.try_into().unwrap_or(MAX_CLASSES).saturating_add(1));
        let fits = (1..=MAX_CLASSES).contains(&tokens.vocabulary);
        ensure!(fits || vocabulary.is_none(), key = "vocabulary", "it must be 1 to {MAX_CLASSES}");
        ensure!(
            fits,
            "{} has token {largest}, and a vocabulary at most {MAX_CLASSES}; is `dtype` right?",
            tokens.path
        );
        Ok((tokens, Cut { context, stride, part }))
    }
}

dataset!(Windows<Ids>);

/// How the ids are stored, and where they start; `None` if they are text.
fn binary_form(file: &mut File, dtype: Option<Width>) -> Result<Option<(Encoding, u64)>> {
    let size = file.size();
    if file.fill_buf()?.starts_with(MAGIC) {
        let Header { encoding, shape, start, .. } = Header::read(file, size)?;
        ensure!(encoding.is_whole(), "token ids must be whole numbers");
        let is_run = shape.iter().filter(|&&size| size != 1).count() <= 1;
        ensure!(
            is_run,
            "its shape is {shape:?}; save a flat array of ids, or use the npy dataset for rows"
        );
        return Ok(Some((encoding, start)));
    }
    let start = file.fill_buf()?;
    let is_text = start.len() > 16 && start.iter().all(|&byte| is_of_number(byte));
    ensure!(dtype.is_none() || !is_text, "its ids are stored as text, so leave `dtype` out");
    let encoding = Encoding::parse(match dtype {
        Some(Width::Uint8) => "u1",
        Some(Width::Uint16) => "<u2",
        Some(Width::Uint32) => "<u4",
        Some(Width::Int32) => "<i4",
        Some(Width::Int64) => "<i8",
        None if is_written(file.fill_buf()?) => return Ok(None),
        None => bail!(
            "it is neither a .npy array nor a list of numbers; if it is raw binary, set `dtype`, such as \"uint16\""
        ),
    })?;
    ensure!(
        size.is_multiple_of(encoding.bytes as u64),
        "its {size} bytes are not a whole number of ids; is `dtype` right?"
    );
    Ok(Some((encoding, 0)))
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || ",;[]".contains(character)
}

fn is_of_number(byte: u8) -> bool {
    b"0123456789.e+".contains(&byte) || byte.is_ascii() && is_separator(byte.into())
}

fn is_written(start: &[u8]) -> bool {
    let is_utf16 = start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]);
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    is_utf16 || start.iter().take(16).all(|&byte| is_of_number(byte))
}

fn largest(mut file: File, start: u64, encoding: Encoding) -> Result<i64> {
    file.seek(SeekFrom::Start(start))?;
    let (mut largest, mut piece) = (0, Vec::new());
    while (&mut file).take(PIECE).read_to_end(&mut piece)? > 0 {
        largest = encoding.integers(&piece).fold(largest, i64::max);
        piece.clear();
    }
    Ok(largest)
}

fn copy_written(
    path: String,
    encoding: &text::Encoding,
    writer: &mut index::Writer,
) -> Result<(Tokens, i64)> {
    let (place, mut count, mut largest) = (Place::next_in(writer), 0, 0);
    Lines::for_each(&path, encoding, |line, _| {
        ensure!(
            !line.starts_with(','),
            "this looks like pandas' header; save with index=False and header=False"
        );
        line.split(is_separator).filter(|word| !word.is_empty()).try_for_each(|word| {
            // NumPy's `savetxt` writes floats.
            let id = word.parse::<f64>().ok().filter(|&id| f64::from(id as u32) == id);
            let Some(id) = id.map(|id| id as u32) else {
                bail!("`{}` is not a token id", excerpt(word))
            };
            (count, largest) = (count + 1, id.max(largest));
            writer.append(&id.to_le_bytes())
        })
    })?;
    let (shelf, encoding) = (Shelf::default(), Encoding::parse("<u4")?);
    Ok((Tokens { path, shelf, place, encoding, count, vocabulary: 0 }, largest.into()))
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{json, open_dataset, training};

    use super::*;

    #[test]
    fn windows_follow_the_ids_whether_they_are_written_or_binary() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        for seed in 0..200 {
            let mut random = Key(seed).stream();
            let (context, stride) = (1 + random.below(5) as usize, 1 + random.below(7) as usize);
            let ids: Vec<_> = (0..6 + random.below(30)).map(|_| random.below(700) as i64).collect();
            let written: String = ids
                .iter()
                .map(|id| format!("{id}{}", [" ", ", ", "\r\n"][random.below(3) as usize]))
                .collect();
            let binary = ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect();
            for (bytes, dtype) in [(written.into_bytes(), None), (binary, Some("uint16"))] {
                std::fs::write(&file, bytes)?;
                let table = json!({"path": file.path(), "dtype": dtype, "context": context, "stride": stride});
                let windows: Windows<Ids> = open_dataset(&table, &training())?;
                let (data, expected) =
                    (windows.describe()?, ids.windows(context + 1).step_by(stride));
                assert_eq!(data.length, expected.len() as u64);
                assert_eq!(
                    Some(data.field("target")?.classes.len() as i64 - 1),
                    ids.iter().copied().max()
                );
                for (expected, index) in expected.zip(0..) {
                    let sample = windows.get(index)?;
                    assert_eq!(sample.tensor("input")?.values::<i64>()?, &expected[..context]);
                    assert_eq!(sample.tensor("target")?.values::<i64>()?, &expected[1..]);
                }
            }
        }
        Ok(())
    }
}
