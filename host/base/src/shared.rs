//! Nameless files that are shared between the processes of one machine. Most are memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memmap2::{Mmap, MmapRaw};
use rustix::fs::{
    FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags, fallocate, fcntl_add_seals,
    fcntl_get_seals, fstatvfs, memfd_create,
};
use serde::{Deserialize, Serialize};

/// How another process of this user finds a [`SharedFile`], for as long as its owner holds it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Handle {
    process: u32,
    number: RawFd,
    /// The device and inode, since a descriptor's number is used again.
    identity: (u64, u64),
}

/// Memory that a supervisor shares with the ranks it starts. It has no name in any file system,
/// so nothing is left behind however the processes end.
#[derive(Debug)]
pub struct SharedFile(File, Handle);

impl SharedFile {
    const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

    pub fn new(label: &str) -> io::Result<Self> {
        let flags = MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC;
        Self::holding(memfd_create(format!("trainer-{label}"), flags)?.into())
    }

    /// An empty file in a folder, with room reserved for `size` bytes. It cannot be mapped.
    pub fn on_disk(folder: &Path, size: u64) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?);
        // Checkpoints and other programs may need the same disk.
        let disk = fstatvfs(&file)?;
        if size > disk.f_bavail * disk.f_frsize / 8 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        fallocate(&file, FallocateFlags::KEEP_SIZE, 0, size)?;
        Self::holding(file)
    }

    fn holding(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        let (process, identity) = (std::process::id(), (found.dev(), found.ino()));
        let handle = Handle { process, number: file.as_raw_fd(), identity };
        Ok(Self(file, handle))
    }

    /// `size` zeros, with the size sealed. Pages take memory only once they are touched.
    pub fn zeroed(label: &str, size: u64) -> io::Result<Self> {
        let shared = Self::new(label)?;
        shared.0.set_len(size)?;
        fcntl_add_seals(&shared.0, Self::FIXED_SIZE)?;
        Ok(shared)
    }

    pub fn handle(&self) -> Handle {
        self.1
    }

    pub fn open(handle: Handle) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", handle.process, handle.number);
        let opened = Self::holding(File::options().read(true).write(true).open(path)?)?;
        if opened.1.identity != handle.identity {
            return Err(io::Error::other("the shared memory has been released"));
        }
        Ok(opened)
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
