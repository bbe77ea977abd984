use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use memmap2::{Mmap, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

/// Memory that a supervisor shares with the ranks it starts. It has no name in any file system,
/// so nothing is left behind however the processes end.
#[derive(Debug)]
pub struct SharedFile(File);

impl SharedFile {
    const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

    /// An empty file, which child processes inherit.
    pub fn new(label: &str) -> io::Result<Self> {
        Ok(Self(memfd_create(format!("trainer-{label}"), MemfdFlags::ALLOW_SEALING)?.into()))
    }

    /// `size` zeros, for good. Pages take memory only once they are touched.
    pub fn zeroed(label: &str, size: u64) -> io::Result<Self> {
        let shared = Self::new(label)?;
        shared.0.set_len(size)?;
        fcntl_add_seals(&shared.0, Self::FIXED_SIZE)?;
        Ok(shared)
    }

    /// The number by which a child process can [`inherit`](Self::inherit) it.
    pub fn handle(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn inherit(handle: RawFd) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/self/fd/{handle}")).map(Self)
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    /// Forbids any further change, and maps the contents.
    pub fn freeze(&self) -> io::Result<Mmap> {
        fcntl_add_seals(&self.0, Self::FIXED_SIZE | SealFlags::WRITE)?;
        // SAFETY: the seals make the kernel refuse every write and resize, by any process.
        unsafe { memmap2::MmapOptions::new().map_copy_read_only(&self.0) }
    }

    /// Maps a [`zeroed`](Self::zeroed) file for writing. Its users must agree on who writes where.
    pub fn map_shared(&self) -> io::Result<MmapRaw> {
        if !fcntl_get_seals(&self.0)?.contains(Self::FIXED_SIZE) {
            return Err(io::Error::other("shared memory of no fixed size"));
        }
        MmapRaw::map_raw(&self.0)
    }
}
