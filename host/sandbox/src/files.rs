//! Read-only access to the paths that a plugin's config table names.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use trainer_base::limits::{FOLDER_ENTRIES, OPEN_FILES, PATH_BYTES, Time};
use trainer_base::watch::{Reader, blocking_for};

/// A large read goes in pieces, so that `limits.io` measures a stall and not a slow disk.
const READ_PIECE: usize = 1 << 20;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Grants {
    /// What relative paths start from.
    pub base: PathBuf,
    /// Files and folders, with every link resolved.
    pub roots: Vec<PathBuf>,
    pub pattern: Option<Arc<Pattern>>,
}

/// A `path` that stands for several. Only those are granted, and not the folder that they are in.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Pattern {
    pub text: String,
    /// As the plugin is to spell them, and with every link resolved.
    pub matches: Vec<String>,
    pub roots: HashSet<PathBuf>,
}

impl Grants {
    pub fn all_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.roots.iter().chain(self.pattern.iter().flat_map(|pattern| &pattern.roots))
    }

    fn matches(&self, path: &str) -> Option<&[String]> {
        self.pattern.as_ref().filter(|it| it.text == path).map(|it| &it.matches[..])
    }

    /// The real place of `path`, if that is granted. Links are followed first, so none leads out.
    fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        if path.len() > PATH_BYTES {
            let why = format!("a path of more than {PATH_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::InvalidFilename, why));
        }
        if let Some(matches) = self.matches(path) {
            let why = format!("it matches {} paths, and this plugin reads one", matches.len());
            return Err(io::Error::new(ErrorKind::InvalidFilename, why));
        }
        let is_matched =
            |path: &Path| self.pattern.as_ref().is_some_and(|it| it.roots.contains(path));
        let granted = |real: &Path| {
            self.roots.iter().any(|root| covers(root, real)) || real.ancestors().any(is_matched)
        };
        let asked = self.base.join(path);
        match asked.canonicalize() {
            Ok(real) if granted(&real) => return Ok(real),
            Ok(_) => {}
            // Outside the grants, even whether a file exists is not the plugin's to know.
            Err(error) => {
                let nearest = asked.ancestors().find_map(|folder| folder.canonicalize().ok());
                if nearest.is_some_and(|real| granted(&real)) {
                    return Err(error);
                }
            }
        }
        let advice = "outside the plugin's `path`; list it under `read` in the plugin's table";
        Err(io::Error::new(ErrorKind::PermissionDenied, advice))
    }
}

/// `NAME.onnx.data` is the second half of `NAME.onnx`, in which exporters put the weights.
fn covers(root: &Path, real: &Path) -> bool {
    let has_two_halves = root.extension().is_some_and(|it| it == "onnx");
    real.starts_with(root) || has_two_halves && real == root.with_added_extension("data")
}

struct OpenFile {
    path: String,
    file: File,
    activity: Arc<str>,
}

pub(crate) struct Files {
    grants: Grants,
    reader: Arc<Reader>,
    limit: Time,
    recent: VecDeque<OpenFile>,
}

impl Files {
    pub fn new(grants: Grants, reader: Reader, limit: Time) -> Self {
        Self { grants, reader: reader.into(), limit, recent: VecDeque::new() }
    }

    fn activity(&self, path: &str) -> Arc<str> {
        let path = &path[..path.floor_char_boundary(PATH_BYTES)];
        format!("reading {}", self.grants.base.join(path).display()).into()
    }

    fn watched<T>(&self, activity: &Arc<str>, call: impl FnOnce() -> T) -> T {
        blocking_for(Some(self.reader.clone()), activity.clone(), self.limit, call)
    }

    pub fn stat(&self, path: &str) -> io::Result<fs::Metadata> {
        self.watched(&self.activity(path), || fs::metadata(self.grants.resolve(path)?))
    }

    pub fn entries(&self, path: &str) -> io::Result<Vec<String>> {
        if let Some(matches) = self.grants.matches(path) {
            return Ok(matches.to_vec());
        }
        let activity = self.activity(path);
        let mut entries = self.watched(&activity, || fs::read_dir(self.grants.resolve(path)?))?;
        let mut names = Vec::new();
        while let Some(entry) = self.watched(&activity, || entries.next()) {
            if names.len() == FOLDER_ENTRIES {
                return Err(io::Error::other(format!("more than {FOLDER_ENTRIES} entries")));
            }
            let name = entry?.file_name().into_string();
            names.push(name.map_err(|name| io::Error::other(format!("{name:?} is not UTF-8")))?);
        }
        names.sort_unstable();
        Ok(names)
    }

    pub fn read(&mut self, path: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let at = match self.recent.iter().position(|open| open.path == path) {
            Some(at) => at,
            None => {
                let opened = self.open(path)?;
                self.recent.truncate(OPEN_FILES - 1);
                self.recent.push_front(opened);
                0
            }
        };
        let OpenFile { file, activity, .. } = &self.recent[at];
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(filled + READ_PIECE), 0);
            let read = || file.read_at(&mut bytes[filled..], offset.saturating_add(filled as u64));
            let count = self.watched(activity, read)?;
            bytes.truncate(filled + count);
            if count == 0 {
                break;
            }
        }
        Ok(bytes)
    }

    fn open(&self, path: &str) -> io::Result<OpenFile> {
        let activity = self.activity(path);
        let file = self.watched(&activity, || {
            // Without this flag, opening a pipe waits for a writer.
            let flags = OFlags::NONBLOCK.bits() as i32;
            let real = self.grants.resolve(path)?;
            let file = File::options().read(true).custom_flags(flags).open(real)?;
            match file.metadata()?.file_type() {
                kind if kind.is_file() => Ok(file),
                kind if kind.is_dir() => Err(io::Error::other("a folder, where a file is needed")),
                _ => Err(io::Error::other("a pipe or device, which cannot be read by position")),
            }
        })?;
        Ok(OpenFile { path: path.to_owned(), file, activity })
    }
}
