//! The lines of a list: a path, then a separator and a label if there is one.

use trainer_data::folders::has_extension;
use trainer_data::lines::Lines;
use trainer_data::pictures::EXTENSIONS;
use trainer_data::shelf::Known;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;

const SEPARATORS: [char; 4] = ['\t', ',', ';', ' '];

pub struct Entry {
    pub file: Known,
    pub label: Option<String>,
    pub line: u64,
}

pub fn for_each(
    list: &str,
    encoding: &Encoding,
    folder: &str,
    mut visit: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    let mut is_first = true;
    Lines::for_each(list, encoding, |text, line| {
        if text.chars().all(|it| it.is_whitespace() || SEPARATORS.contains(&it)) {
            return Ok(());
        }
        let (path, label) = split(text)?;
        let may_be_header = std::mem::take(&mut is_first) && !path.contains(['.', '/', '\\']);
        match Known::find_listed(folder, &path) {
            Err(_) if may_be_header => {
                host::info(format!("{list}:{line} names no file, and is taken for a header"))
            }
            Err(error) if text.contains(SEPARATORS) && has_extension(text, &EXTENSIONS) => {
                bail!("{error}; a line is a path and then its label, in that order")
            }
            found => visit(Entry { file: found?, label, line })?,
        }
        Ok(())
    })
}

/// The path ends at its closing quote; or else at a tab; or else at the first separator after an
/// image's extension; or else at the first separator.
fn split(line: &str) -> Result<(String, Option<String>)> {
    let line = line.trim_matches(' ');
    let end = line
        .strip_prefix('"')
        .and_then(|rest| Some(rest.find('"')? + 2))
        .or_else(|| line.find('\t'))
        .or_else(|| {
            let mut places = line.match_indices(SEPARATORS).map(|(at, _)| at).chain([line.len()]);
            let first = places.clone().next();
            // No path is longer, and this keeps a long line quick.
            places.find(|&at| at <= 4096 && has_extension(&line[..at], &EXTENSIONS)).or(first)
        });
    let (path, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start_matches(' ');
    let label = match rest.chars().next() {
        None => None,
        Some('\t') => Some(last_cell(&rest[1..], '\t')?.to_owned()),
        Some(mark @ (',' | ';')) => Some(unquoted(last_cell(&rest[1..], mark)?)),
        Some(_) => Some(rest.to_owned()),
    };
    Ok((unquoted(path.trim()), label))
}

fn last_cell(text: &str, separator: char) -> Result<&str> {
    let cell = text.trim_end_matches([separator, ' ']).trim();
    let is_quoted = separator != '\t' && cell.starts_with('"') && cell.ends_with('"');
    let is_alone = is_quoted && !cell.replace("\"\"", "").trim_matches('"').contains('"')
        || !cell.contains(separator);
    ensure!(
        is_alone,
        "the line has more than a path and a label; quote a label that has {separator:?} in it"
    );
    Ok(cell)
}

/// As a CSV file quotes a cell.
fn unquoted(text: &str) -> String {
    let inner = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.map_or_else(|| text.to_owned(), |inner| inner.replace("\"\"", "\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_and_label_round_trip_through_a_line() {
        for seed in 0..5000 {
            let mut random = Key(seed).stream();
            let mut text = |inner: &str| {
                let inner: Vec<_> = inner.chars().collect();
                let middle: String = (0..random.below(6))
                    .map(|_| inner[random.below(inner.len() as u64) as usize])
                    .collect();
                format!("é{middle}日")
            };
            let (path, label) =
                (text("a ,;/.") + [".png", ".JPG"][seed as usize % 2], text("b ,;\".g"));
            let quoted = format!("\"{}\"", label.replace('"', "\"\""));
            for line in [
                format!("{path}\t{label}"),
                format!(" {path}  {label} "),
                format!("{path};{quoted}"),
                format!("\"{path}\", {quoted}"),
            ] {
                assert_eq!(split(&line).unwrap(), (path.clone(), Some(label.clone())), "{line}");
            }
            assert_eq!(split(&path).unwrap(), (path.clone(), None));
        }
    }
}
