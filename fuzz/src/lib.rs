//! What the targets share.

pub mod job;
pub mod mutate;
pub mod safetensors;
pub mod weights;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Into the folder that `./x fuzz` names, before libFuzzer reads it.
pub fn write_seeds(seeds: impl IntoIterator<Item = Vec<u8>>) {
    let Some(folder) = std::env::var_os("TRAINER_FUZZ_SEEDS").map(PathBuf::from) else { return };
    for (nth, seed) in seeds.into_iter().enumerate() {
        fs::write(folder.join(format!("seed-{nth}")), seed).unwrap();
    }
}

/// This process's own, which `./x fuzz` removes.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| tempfile::tempdir().unwrap().keep());

/// In place, since some file systems flush a file that is emptied and written again.
pub fn write(path: &Path, bytes: &[u8]) {
    let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
}
