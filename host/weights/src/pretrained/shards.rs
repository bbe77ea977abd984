//! The files that a path stands for: itself, the shards of an index, or a checkpoint with its run's
//! frozen tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use trainer_base::limits::Time;
use trainer_base::watch::blocking;
use trainer_checkpoint::frozen_beside;

use super::Rejection;
use super::formats::START_BYTES;
use super::reader::Reader;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const LONGEST_INDEX: u64 = 100_000_000;

/// As transformers writes it.
#[derive(Deserialize)]
pub(super) struct Index {
    /// Each tensor's file, which lies beside the index.
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    /// `None` if the file is of another kind.
    pub fn read(file: &Reader) -> Result<Option<Self>, Rejection> {
        let text = |bytes: Vec<u8>| {
            String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
        };
        let start = text(file.read(0, file.length.min(START_BYTES))?);
        // A safetensors file starts with its header's length, which may read as a brace, and ends in zeros.
        if !start.trim_start().starts_with('{')
            || start.contains('\0')
            || !start.contains("\"weight_map\"")
        {
            return Ok(None);
        }
        let json = text(file.read(0, file.length.min(LONGEST_INDEX))?);
        let index: Self = serde_json::from_str(&json).map_err(Rejection::damaged)?;
        let is_name = |shard: &str| {
            matches!(Vec::from_iter(Path::new(shard).components())[..], [Component::Normal(_)])
        };
        let stray = index.shards().into_iter().find(|it| !is_name(it));
        match stray {
            Some(shard) => {
                Err(Rejection::new(format_args!("its shard `{shard}` is not beside it")))
            }
            None => Ok(Some(index)),
        }
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// The names of the shards, if the file is an index.
pub(crate) fn shard_names(path: &Path, io: Time) -> Result<Vec<String>, Rejection> {
    let index = Index::read(&Reader::open(path, io)?)?;
    Ok(index.iter().flat_map(Index::shards).map(str::to_owned).collect())
}

/// A folder stands for the weights in it, if they have their usual name.
pub fn weights_in(path: PathBuf, io: Time) -> PathBuf {
    let mut inside = [WEIGHTS, INDEX].map(|name| path.join(name)).into_iter();
    blocking(format!("reading {}", path.display()), io, || inside.find(|it| it.exists()))
        .unwrap_or(path)
}

/// The files that have the tensors, and the index if there is one.
pub(super) fn open(path: &Path, io: Time) -> Result<(Vec<Reader>, Option<Index>), Rejection> {
    let first = Reader::open(path, io)?;
    let other = |path: &Path| Reader::open(path, io).map_err(|it| it.of(path));
    let Some(index) = Index::read(&first)? else {
        let frozen = frozen_beside(path, io).map_err(Rejection::new)?.map(|it| other(&it));
        return Ok(([Ok(first)].into_iter().chain(frozen).collect::<Result<_, _>>()?, None));
    };
    let shards = index.shards().into_iter().map(|name| other(&path.with_file_name(name)));
    Ok((shards.collect::<Result<_, _>>()?, Some(index)))
}
