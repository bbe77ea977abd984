//! The paths that a plugin's config table lets it read, and the names of the files there.

use std::collections::HashSet;
use std::io::{
    ErrorKind, {self},
};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::PATH_BYTES;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A file's name within a run, which stays the same when the data is copied elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileName {
    /// The dotted key of the table that grants it.
    pub table: String,
    /// Which of the table's [`Grants::origins`] it is under; with none, `rest` is its whole path.
    origin: Option<u32>,
    rest: String,
}

impl FileName {
    /// Identifies it among its table's files, where names would take too much memory.
    pub(crate) fn id(&self) -> u64 {
        xxh3_64_with_seed(self.rest.as_bytes(), self.origin.map_or(u64::MAX, u64::from))
    }

    pub(crate) fn join(&self, name: &str) -> Self {
        Self { rest: format!("{}/{name}", self.rest), ..self.clone() }
    }

    /// Its name in `folder`, if it lies directly there.
    pub(crate) fn within(&self, folder: &Self) -> Option<&str> {
        let (parent, name) = self.rest.rsplit_once('/')?;
        (self.origin == folder.origin && parent == folder.rest).then_some(name)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grants {
    /// The table's dotted key.
    pub table: String,
    /// What relative paths start from.
    pub base: PathBuf,
    /// Files and folders, with every link resolved.
    pub roots: Vec<PathBuf>,
    pub pattern: Option<Arc<Pattern>>,
    /// The table's `path` and `read` as they are spelt, from `base`. A pattern gives its folder.
    pub origins: Vec<PathBuf>,
    /// Its files are rescanned at each epoch, and may grow meanwhile.
    pub is_rescanned: bool,
}

/// A `path` that matches several. Only those are granted, and not the folder that they are in.
#[derive(Debug, Serialize, Deserialize)]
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

    /// Links are not followed, so one that is pointed at another file is a file that has changed.
    pub(crate) fn name_of(&self, path: &str) -> FileName {
        let whole = self.base.join(path).components().collect::<PathBuf>();
        let whole = whole.to_string_lossy();
        let rests = self.origins.iter().zip(0..).filter_map(|(origin, nth)| {
            let rest = whole.strip_prefix(origin.to_str()?)?;
            let is_inside = matches!(rest, "" | ".data") || rest.starts_with('/');
            is_inside.then_some((Some(nth), rest))
        });
        let (origin, rest) = rests.min_by_key(|(_, rest)| rest.len()).unwrap_or((None, &whole));
        FileName { table: self.table.clone(), origin, rest: rest.to_owned() }
    }

    /// Where the file is under these grants, unless they have no such origin.
    pub fn locate(&self, file: &FileName) -> Option<PathBuf> {
        let origin = file.origin.map_or(Some(Path::new("")), |nth| {
            self.origins.get(nth as usize).map(PathBuf::as_path)
        });
        let mut path = origin?.as_os_str().to_owned();
        path.push(&file.rest);
        Some(path.into())
    }

    pub(crate) fn matches(&self, path: &str) -> Option<&[String]> {
        self.pattern.as_ref().filter(|it| it.text == path).map(|it| &it.matches[..])
    }

    /// The real place of `path`, if that is granted. Links are followed first, so none leads out.
    pub(crate) fn resolve(&self, path: &str) -> io::Result<PathBuf> {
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
