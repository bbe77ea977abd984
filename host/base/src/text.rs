//! Text for people: safe to print, and helpful about misspellings.

use sha2::{Digest, Sha256};

use crate::limits::TEXT_CHARS;

/// Spells out control characters, so that a name from a file or plugin cannot drive the terminal
/// or pose as a line of ours.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// One of our own files, such as a config: UTF-8, or what its byte-order mark says.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if !is_malformed {
        return Ok(text);
    }
    let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
    Err(format!("line {line} is not {}; save the file as UTF-8", encoding.name()))
}

/// Cuts a plugin's text to a length worth reading.
pub fn clipped(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(TEXT_CHARS) {
        text.truncate(end);
        text.push('…');
    }
    text
}

/// A path as one word of a command that someone will paste into a shell.
pub fn shell_word(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    let is_plain = path.chars().all(|c| c.is_alphanumeric() || "/._-+@,:".contains(c));
    if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) }
}

/// As `1 rank` or `2 ranks`.
pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// As `sha256sum` writes it.
pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Plugins choose names, so one that is taken gets underscores after it.
pub fn unused_name(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = name.to_owned();
    while is_taken(&name) {
        name.push('_');
    }
    name
}

/// The known name that `wrong` most likely is a misspelling of.
pub fn nearest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let fold = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    let wrong = fold(wrong);
    let likeness = |name: &str| {
        let name = fold(name);
        let edits = strsim::normalized_damerau_levenshtein(&wrong, &name);
        let shortest = name.len().min(wrong.len());
        let is_part = shortest >= 3 && (name.contains(&wrong) || wrong.contains(&name));
        if is_part { 0.5 + edits / 2.0 } else { edits }
    };
    let scored = known.into_iter().map(|name| (likeness(name), name));
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.filter(|(score, _)| *score >= 0.5).map(|(_, name)| name)
}

/// Adds "did you mean" to a message in serde's form: "unknown field `x`, expected one of `a`, `b`".
pub fn with_suggestion(message: &str, also_known: &[&str]) -> String {
    let suggestion = message.split_once("unknown ").and_then(|(_, rest)| {
        let mut quoted = rest.split('`').skip(1).step_by(2);
        let wrong = quoted.next()?;
        nearest(wrong, quoted.chain(also_known.iter().copied())).filter(|&name| name != wrong)
    });
    match suggestion {
        Some(name) => format!("{message}; did you mean `{name}`?"),
        None => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_what_is_near() {
        let known = ["batch", "micro_batch", "epochs", "max_steps"];
        assert_eq!(nearest("epoch", known), Some("epochs"));
        assert_eq!(nearest("batch_size", known), Some("batch"));
        assert_eq!(nearest("Micro-Batch", known), Some("micro_batch"));
        assert_eq!(nearest("colour", known), None);
    }

    #[test]
    fn escape_codes_become_text() {
        assert_eq!(printable("a\u{1b}[2J\nb 猫"), "a\\u{1b}[2J\\nb 猫");
    }
}
