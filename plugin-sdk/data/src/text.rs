//! A text file as UTF-8 with LF line ends, however it was saved.

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult};
use trainer_sdk::prelude::*;

const PIECE: usize = 64 << 10;

/// The encoding of text files that have no byte-order mark: a WHATWG label, such as
/// `"windows-1252"`, `"gbk"` or `"shift_jis"`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Encoding(String);

impl Default for Encoding {
    fn default() -> Self {
        Self("utf-8".into())
    }
}

/// A whole JSON file. An error names it.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &str) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::from(error).at(path))
}

/// A whole file, which is UTF-8 unless it has a byte-order mark.
pub fn read_text(path: &str) -> Result<String> {
    let text = Text { advice: "save it as UTF-8", ..Text::open(path, &Encoding::default())? };
    Ok(io::read_to_string(text)?)
}

/// Its errors name the file and the line.
pub struct Text {
    path: String,
    file: File,
    decoder: Decoder,
    piece: String,
    consumed: usize,
    /// The line on which `piece` ends.
    line: usize,
    after_return: bool,
    /// What comes after `piece`.
    next: Next,
    /// Whether the text so far is the file's own bytes.
    is_verbatim: bool,
    /// What to do about bytes that are not text.
    advice: &'static str,
}

#[derive(PartialEq)]
enum Next {
    More,
    End,
    NotText,
}

impl Text {
    pub fn open(path: &str, Encoding(label): &Encoding) -> Result<Self> {
        let Some(encoding) = encoding_rs::Encoding::for_label_no_replacement(label.as_bytes())
        else {
            bail!(
                key = "encoding",
                "`{label}` is not a WHATWG encoding label, such as `windows-1252` or `gbk`"
            )
        };
        let mut file = File::open(path).map_err(|error| Error::config("path", error.message))?;
        let start = file.fill_buf()?;
        match start {
            [0x1f, 0x8b, ..] => bail!(key = "path", "{path} is gzipped; unpack it first"),
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => bail!(
                key = "path",
                "{path} is a workbook or an archive; unpack it, or save it as text"
            ),
            _ => {}
        }
        let is_verbatim =
            encoding == encoding_rs::UTF_8 && encoding_rs::Encoding::for_bom(start).is_none();
        Ok(Self {
            path: path.to_owned(),
            file,
            decoder: encoding.new_decoder(),
            piece: String::new(),
            consumed: 0,
            line: 1,
            after_return: false,
            next: Next::More,
            is_verbatim,
            advice: "set `encoding` to the file's own, such as encoding = \"windows-1252\", \
                     \"gbk\", \"shift_jis\" or \"utf-16le\"",
        })
    }

    /// Whether all that has been read is in the file just as it came.
    pub fn is_verbatim(&self) -> bool {
        self.is_verbatim
    }

    fn fill(&mut self) -> Result<()> {
        while self.consumed == self.piece.len() && self.next != Next::End {
            ensure!(
                self.next == Next::More,
                "{}:{}: this is not text in {}; {}",
                self.path,
                self.line,
                self.decoder.encoding().name(),
                self.advice
            );
            self.decode_piece()?;
        }
        Ok(())
    }

    fn decode_piece(&mut self) -> Result<()> {
        let (bytes, mut text) = (self.file.fill_buf()?, String::with_capacity(PIECE));
        let is_last = bytes.is_empty();
        let (result, read) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
        self.file.consume(read);
        let zero = text.find('\0').inspect(|&at| text.truncate(at));
        if zero.is_some() || matches!(result, DecoderResult::Malformed(..)) {
            self.next = Next::NotText;
        } else if is_last {
            self.next = Next::End;
        }

        self.consumed = usize::from(self.after_return && text.starts_with('\n'));
        self.after_return = text.ends_with('\r') || self.after_return && text.is_empty();
        if text.contains('\r') {
            (text, self.is_verbatim) = (text.replace("\r\n", "\n").replace('\r', "\n"), false);
        }
        let ends = text.bytes().skip(self.consumed).filter(|&byte| byte == b'\n').count();
        (self.line, self.piece) = (self.line.saturating_add(ends), text);
        Ok(())
    }
}

impl BufRead for Text {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill().map_err(|error| io::Error::other(error.message))?;
        Ok(&self.piece.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for Text {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}
