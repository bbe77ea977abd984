//! Arrays by name: those of an archive, those of a folder, or a lone file.

use std::io::{self, Read, Seek, SeekFrom};

use trainer_data::folders::{has_extension, is_litter, parent, within};
use trainer_data::npy::{Encoding, Header};
use trainer_sdk::prelude::*;
use zip::{CompressionMethod, ZipArchive};

const PIECE: usize = 1 << 20;

pub struct Store {
    path: String,
    names: Vec<String>,
    form: Form,
}

enum Form {
    Archive(ZipArchive<File>),
    Folder,
    Lone,
}

/// An array whose header has been read.
pub struct Reading<'a> {
    pub header: Header,
    pub title: String,
    /// The file and the offset of its elements, unless they are compressed.
    pub place: Option<(String, u64)>,
    elements: Elements<'a>,
}

enum Elements<'a> {
    Plain(File),
    Inflating(Box<dyn Read + 'a>),
}

fn stem(name: &str) -> String {
    name[..name.len() - if has_extension(name, &["npy"]) { 4 } else { 0 }].to_owned()
}

impl Store {
    pub fn open(path: &str) -> Result<Self> {
        let (names, form) = if files::stat(path)?.is_folder {
            (files::entries(path)?, Form::Folder)
        } else if files::read_at(path, 0, 2).is_ok_and(|start| start == b"PK") {
            let archive =
                ZipArchive::new(File::open(path)?).map_err(|error| Error::from(error).at(path))?;
            (archive.file_names().map(str::to_owned).collect(), Form::Archive(archive))
        } else {
            return Ok(Self { path: path.into(), names: vec![path.into()], form: Form::Lone });
        };
        let is_array =
            |name: &String| has_extension(name, &["npy"]) && !name.split('/').any(is_litter);
        let names: Vec<_> = names.into_iter().filter(is_array).collect();
        ensure!(!names.is_empty(), key = "path", "{path} has no .npy array");
        Ok(Self { path: path.into(), names, form })
    }

    pub fn listed(&self) -> String {
        format!("`{}`", self.names.iter().map(|name| stem(name)).collect::<Vec<_>>().join("`, `"))
    }

    /// Whether an archive or a folder has an array of that name.
    pub fn has(&self, name: &str) -> bool {
        !matches!(self.form, Form::Lone) && self.choose("", Some(name), &[]).is_ok()
    }

    /// The array that config key `key` names, or else the first of the `usual` ones.
    pub fn choose(&self, key: &str, given: Option<&str>, usual: &[&str]) -> Result<Option<String>> {
        let like = |wanted: &str| {
            let exact = self.names.iter().find(|name| stem(name) == stem(wanted));
            exact
                .or_else(|| {
                    self.names.iter().find(|name| stem(name).eq_ignore_ascii_case(&stem(wanted)))
                })
                .cloned()
        };
        Ok(match (given, &self.form, &self.names[..]) {
            (Some(other), Form::Lone, _) => Some(within(parent(&self.path), other)),
            (None, _, [only]) => Some(only.clone()),
            (None, ..) => usual.iter().find_map(|name| like(name)),
            (Some(given), ..) => Some(like(given).ok_or_else(|| {
                Error::config(
                    key,
                    format!("unknown array `{given}`, expected one of {}", self.listed()),
                )
            })?),
        })
    }

    pub fn title(&self, name: &str) -> String {
        match self.form {
            Form::Archive(_) => format!("{}[{}]", self.path, stem(name)),
            Form::Folder => files::join(&self.path, name),
            Form::Lone => name.to_owned(),
        }
    }

    pub fn read(&mut self, name: &str) -> Result<Reading<'_>> {
        let title = self.title(name);
        let placed = |error: Error| error.at(&title);
        let (path, start, size) = match &mut self.form {
            Form::Archive(archive) => {
                let mut member = archive.by_name(name).map_err(|error| placed(error.into()))?;
                let (size, is_stored) =
                    (member.size(), member.compression() == CompressionMethod::Stored);
                let Some(start) = member.data_start().filter(|_| is_stored) else {
                    let header = Header::read(&mut member, size).map_err(placed)?;
                    return Ok(Reading {
                        header,
                        title,
                        place: None,
                        elements: Elements::Inflating(Box::new(member)),
                    });
                };
                (self.path.clone(), start, Some(size))
            }
            _ => (title.clone(), 0, None),
        };
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::Start(start))?;
        let size = size.unwrap_or(file.size());
        let header = Header::read(&mut file, size).map_err(placed)?;
        Ok(Reading {
            place: Some((path, start + header.start)),
            header,
            title,
            elements: Elements::Plain(file),
        })
    }
}

impl Reading<'_> {
    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        let filled = match &mut self.elements {
            Elements::Plain(file) => file.read_exact(bytes),
            Elements::Inflating(member) => member.read_exact(bytes),
        };
        host::progress();
        filled.map_err(|error| Error::from(error).at(&self.title))
    }

    pub fn skip(&mut self, bytes: u64) -> Result<()> {
        let skipped = match &mut self.elements {
            Elements::Plain(file) => file.seek(SeekFrom::Current(bytes.try_into()?)),
            Elements::Inflating(member) => io::copy(&mut member.take(bytes), &mut io::sink()),
        };
        skipped.map(drop).map_err(|error| Error::from(error).at(&self.title))
    }

    /// Shows `visit` all the elements, as they are stored.
    pub fn for_each_piece(
        mut self,
        mut visit: impl FnMut(Encoding, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (encoding, mut left) = (self.header.encoding, self.header.bytes);
        let mut piece = vec![0; PIECE.next_multiple_of(encoding.bytes)];
        while left > 0 {
            piece.truncate(left.min(piece.len() as u64) as usize);
            self.fill(&mut piece)?;
            visit(encoding, &piece)?;
            left -= piece.len() as u64;
        }
        // An archive's checksum is compared by the read that finds the end.
        self.skip(1)
    }
}
