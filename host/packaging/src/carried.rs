//! The files that are embedded in the binary, and writing them out.

use std::fs;
use std::path::Path;

use trainer_core::{Error, Result};

/// Each by its path in the repository.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

/// Paths within some folder, each with its contents.
pub type Tree = Vec<(String, Vec<u8>)>;

pub fn file(path: &str) -> &'static str {
    FILES.iter().find(|(other, _)| *other == path).expect("the build script lists it").1
}

/// What lies under `folder`, with `prefix` in its place.
pub fn tree(folder: &str, prefix: &str) -> Tree {
    let moved = FILES.iter().filter_map(|&(path, text)| {
        let within = path.strip_prefix(folder)?.strip_prefix('/')?;
        Some((format!("{prefix}{within}"), text.into()))
    });
    moved.collect()
}

/// Leaves alone a file that is right already, so that nothing is compiled again for it.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|found| found == contents) {
        return Ok(());
    }
    let written = path.parent().map_or(Ok(()), fs::create_dir_all);
    written.and_then(|()| fs::write(path, contents)).map_err(at(path))
}

pub fn at<E: std::error::Error>(path: &Path) -> impl Fn(E) -> Error {
    move |error| Error::from(error).at(path.display())
}

/// The project's copy of the SDK.
pub(crate) const SDK: &str = "trainer_sdk";

pub(crate) const WORLD: &str = "contract";
