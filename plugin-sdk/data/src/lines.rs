//! A file's lines as text, in whichever encoding and with whichever line ends it was saved.

use std::io::BufRead;

use trainer_sdk::prelude::*;

/// Room for a million columns, and little enough that a file without line ends fails fast.
pub const MAX_LINE_BYTES: usize = 16 << 20;

/// Bytes 0x80 to 0x9f. The others are Latin-1. `encoding_rs` would bring all its other tables into
/// every plugin that reads lines.
#[rustfmt::skip]
const WINDOWS_1252: [char; 32] = [
    '€', '\u{81}', '‚', 'ƒ', '„', '…', '†', '‡', 'ˆ', '‰', 'Š', '‹', 'Œ', '\u{8d}', 'Ž', '\u{8f}',
    '\u{90}', '‘', '’', '“', '”', '•', '–', '—', '˜', '™', 'š', '›', 'œ', '\u{9d}', 'ž', 'Ÿ',
];

#[derive(Clone, Copy)]
enum Encoding {
    /// UTF-8, or Windows-1252 in a line that is not valid UTF-8.
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
}

pub struct Lines {
    file: File,
    encoding: Encoding,
    /// Of the line last read, from 1.
    pub number: u64,
    after_carriage_return: bool,
}

impl Lines {
    pub fn open(path: &str) -> Result<Self> {
        let mut file = File::open(path).map_err(|error| Error::config("path", error.message))?;
        let encoding = match file.fill_buf()? {
            [0x1f, 0x8b, ..] => bail!(key = "path", "{path} is gzipped; unpack it first"),
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                bail!(
                    key = "path",
                    "{path} is a workbook or an archive; unpack it, or save it as text"
                )
            }
            [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => Encoding::Utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => Encoding::Utf16(u16::from_be_bytes),
            _ => Encoding::Bytes,
        };
        if file.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            file.consume(3);
        }
        Ok(Self { file, encoding, number: 0, after_carriage_return: false })
    }

    /// Calls `visit` with each line and its number. An error gains the file and the line.
    pub fn for_each(path: &str, mut visit: impl FnMut(&str, u64) -> Result<()>) -> Result<()> {
        let mut lines = Self::open(path)?;
        loop {
            let line = lines.read();
            let visited =
                line.and_then(|line| line.map(|line| visit(&line, lines.number)).transpose());
            if visited.map_err(|error| error.at(format_args!("{path}:{}", lines.number)))?.is_none()
            {
                return Ok(());
            }
        }
    }

    /// The next line, without its end: LF, CRLF or CR.
    pub fn read(&mut self) -> Result<Option<String>> {
        self.number += 1;
        loop {
            let (mut line, end) = match self.encoding {
                Encoding::Bytes => self.read_bytes()?,
                Encoding::Utf16(unit) => self.read_utf16(unit)?,
            };
            let inside_crlf = self.after_carriage_return && line.is_empty() && end == Some(b'\n');
            self.after_carriage_return = end == Some(b'\r');
            if inside_crlf {
                continue;
            }
            ensure!(!line.contains('\0'), "this is not text: it has a zero byte");
            if line.starts_with('\u{feff}') {
                line.remove(0);
            }
            return Ok((end.is_some() || !line.is_empty()).then_some(line));
        }
    }

    /// The text up to the next CR or LF, and which of them it was.
    fn read_bytes(&mut self) -> Result<(String, Option<u8>)> {
        let mut bytes = Vec::new();
        let end = loop {
            let buffer = self.file.fill_buf()?;
            let length = buffer.iter().take_while(|byte| !matches!(byte, b'\r' | b'\n')).count();
            let end = buffer.get(length).copied();
            bytes.extend_from_slice(&buffer[..length]);
            self.file.consume(length + usize::from(end.is_some()));
            check_length(bytes.len())?;
            if end.is_some() || length == 0 {
                break end;
            }
        };
        let text = String::from_utf8(bytes)
            .unwrap_or_else(|error| error.as_bytes().iter().copied().map(windows_1252).collect());
        Ok((text, end))
    }

    fn read_utf16(&mut self, unit: fn([u8; 2]) -> u16) -> Result<(String, Option<u8>)> {
        let mut units = Vec::new();
        let end = loop {
            let Some(first) = self.byte()? else { break None };
            let Some(second) = self.byte()? else {
                bail!("the file ends inside a UTF-16 character")
            };
            match unit([first, second]) {
                end @ (0x0a | 0x0d) => break Some(end as u8),
                unit => units.push(unit),
            }
            check_length(2 * units.len())?;
        };
        Ok((String::from_utf16(&units)?, end))
    }

    fn byte(&mut self) -> Result<Option<u8>> {
        let byte = self.file.fill_buf()?.first().copied();
        self.file.consume(usize::from(byte.is_some()));
        Ok(byte)
    }
}

fn check_length(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_LINE_BYTES, "the line is longer than {} MiB", MAX_LINE_BYTES >> 20);
    Ok(())
}

fn windows_1252(byte: u8) -> char {
    match byte {
        0x80..0xa0 => WINDOWS_1252[usize::from(byte - 0x80)],
        _ => byte.into(),
    }
}
