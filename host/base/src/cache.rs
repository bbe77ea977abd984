//! Compiled plugins and kernels, and the checks that kernels have passed, kept between runs.
//! A cache that fails only costs time.

use std::fs::{
    DirBuilder, File, {self},
};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{
    Read, Write, {self},
};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::{cmp, env};

use sha2::{Digest, Sha256};

use crate::limits::{COMPILE_CACHE_BYTES, Time};
use crate::watch::blocking;

/// The least disk space that a file takes.
const BLOCK: u64 = 4096;

/// An entry is a checksum, then the code.
pub struct CompileCache {
    folder: PathBuf,
    compiler: u64,
    limit: Time,
}

impl CompileCache {
    /// `compiler` identifies everything besides the source that the code depends on.
    pub fn open(compiler: impl Hash, limit: Time) -> Option<Self> {
        let variable = |name| env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
        let root = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?;
        let mut hasher = DefaultHasher::new();
        compiler.hash(&mut hasher);
        let cache =
            Self { folder: root.join("trainer/compiled"), compiler: hasher.finish(), limit };

        let metadata = cache.access(|| {
            DirBuilder::new().recursive(true).mode(0o700).create(&cache.folder)?;
            fs::metadata(&cache.folder)
        })?;
        if !is_private(&metadata) {
            tracing::warn!("others can write to {}, so it is not used", cache.folder.display());
            return None;
        }
        Some(cache)
    }

    pub fn get(&self, digest: &[u8]) -> Option<Vec<u8>> {
        let entry = self.access(|| {
            // The open file is checked too, since the folder may have been swapped for another
            // user's.
            let (mut file, mut entry) = (File::open(self.path(digest))?, Vec::new());
            if is_private(&file.metadata()?) {
                file.read_to_end(&mut entry)?;
            }
            Ok(entry)
        })?;
        let (checksum, code) = entry.split_at_checked(Sha256::output_size())?;
        (*checksum_of(digest, code) == *checksum).then(|| code.to_vec())
    }

    pub fn put(&self, digest: &[u8], code: &[u8]) {
        self.access(|| self.write(digest, code).and_then(|()| self.drop_oldest()));
    }

    /// Writes an empty entry. There are hundreds of these, so eviction waits for the next `put`.
    pub fn mark(&self, digest: &[u8]) {
        self.access(|| self.write(digest, &[]));
    }

    fn write(&self, digest: &[u8], code: &[u8]) -> io::Result<()> {
        let mut entry = tempfile::NamedTempFile::new_in(&self.folder)?;
        entry.write_all(&checksum_of(digest, code))?;
        entry.write_all(code)?;
        Ok(entry.persist(self.path(digest)).map(drop)?)
    }

    fn drop_oldest(&self) -> io::Result<()> {
        let mut entries: Vec<_> = fs::read_dir(&self.folder)?
            .filter_map(|entry| entry.and_then(|e| Ok((e.metadata()?, e.path()))).ok())
            .collect();
        entries.sort_by_key(|(metadata, _)| cmp::Reverse(metadata.mtime()));
        let mut total = 0;
        for (metadata, path) in entries {
            total += metadata.len().max(BLOCK);
            if total > COMPILE_CACHE_BYTES {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn path(&self, digest: &[u8]) -> PathBuf {
        let name = Sha256::new().chain_update(digest).chain_update(self.compiler.to_le_bytes());
        self.folder.join(format!("{:x}", name.finalize()))
    }

    fn access<T>(&self, call: impl FnOnce() -> io::Result<T>) -> Option<T> {
        blocking(format!("using the compile cache {}", self.folder.display()), self.limit, call)
            .ok()
    }
}

/// Entries are native code: whoever can write them can run anything as this user.
fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
}

/// It covers the source's digest, so that one entry cannot stand in for another.
fn checksum_of(digest: &[u8], code: &[u8]) -> Vec<u8> {
    Sha256::new().chain_update(digest).chain_update(code).finalize().to_vec()
}
