//! The types of `wasi:filesystem`. The order of cases and fields is the standard's.

use std::io;

use wasmtime::component::{ComponentType, Lift, Lower, flags};

use super::clocks::Datetime;

macro_rules! enums {
    ($($name:ident { $($case:ident = $text:tt,)* })*) => {$(
        #[derive(Clone, Copy, PartialEq, ComponentType, Lift, Lower)]
        #[component(enum)]
        #[repr(u8)]
        #[allow(dead_code, reason = "the standard has cases that the sandbox never gives")]
        pub(super) enum $name {
            $(#[component(name = $text)] $case,)*
        }
    )*};
}

enums! {
    ErrorCode {
        Access = "access", WouldBlock = "would-block", Already = "already",
        BadDescriptor = "bad-descriptor", Busy = "busy", Deadlock = "deadlock", Quota = "quota",
        Exist = "exist", FileTooLarge = "file-too-large",
        IllegalByteSequence = "illegal-byte-sequence", InProgress = "in-progress",
        Interrupted = "interrupted", Invalid = "invalid", Io = "io", IsDirectory = "is-directory",
        Loop = "loop", TooManyLinks = "too-many-links", MessageSize = "message-size",
        NameTooLong = "name-too-long", NoDevice = "no-device", NoEntry = "no-entry",
        NoLock = "no-lock", InsufficientMemory = "insufficient-memory",
        InsufficientSpace = "insufficient-space", NotDirectory = "not-directory",
        NotEmpty = "not-empty", NotRecoverable = "not-recoverable", Unsupported = "unsupported",
        NoTty = "no-tty", NoSuchDevice = "no-such-device", Overflow = "overflow",
        NotPermitted = "not-permitted", Pipe = "pipe", ReadOnly = "read-only",
        InvalidSeek = "invalid-seek", TextFileBusy = "text-file-busy", CrossDevice = "cross-device",
    }
    FileType {
        Unknown = "unknown", BlockDevice = "block-device", CharacterDevice = "character-device",
        Directory = "directory", Fifo = "fifo", SymbolicLink = "symbolic-link",
        RegularFile = "regular-file", Socket = "socket",
    }
    Advice {
        Normal = "normal", Sequential = "sequential", Random = "random", WillNeed = "will-need",
        DontNeed = "dont-need", NoReuse = "no-reuse",
    }
}

impl From<io::Error> for ErrorCode {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::NoEntry,
            io::ErrorKind::PermissionDenied => Self::Access,
            io::ErrorKind::NotADirectory => Self::NotDirectory,
            io::ErrorKind::InvalidInput => Self::Invalid,
            io::ErrorKind::InvalidFilename => Self::NameTooLong,
            _ => Self::Io,
        }
    }
}

flags! {
    DescriptorFlags {
        #[component(name = "read")]
        const READ;
        #[component(name = "write")]
        const WRITE;
        #[component(name = "file-integrity-sync")]
        const FILE_SYNC;
        #[component(name = "data-integrity-sync")]
        const DATA_SYNC;
        #[component(name = "requested-write-sync")]
        const WRITE_SYNC;
        #[component(name = "mutate-directory")]
        const MUTATE_DIRECTORY;
    }
}

flags! {
    PathFlags {
        #[component(name = "symlink-follow")]
        const FOLLOW;
    }
}

flags! {
    OpenFlags {
        #[component(name = "create")]
        const CREATE;
        #[component(name = "directory")]
        const DIRECTORY;
        #[component(name = "exclusive")]
        const EXCLUSIVE;
        #[component(name = "truncate")]
        const TRUNCATE;
    }
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub(super) struct Stat {
    #[component(name = "type")]
    pub file_type: FileType,
    #[component(name = "link-count")]
    links: u64,
    size: u64,
    #[component(name = "data-access-timestamp")]
    accessed: Option<Datetime>,
    #[component(name = "data-modification-timestamp")]
    modified: Option<Datetime>,
    #[component(name = "status-change-timestamp")]
    changed: Option<Datetime>,
}

impl Stat {
    /// With no times, which differ between copies of the same data.
    pub fn new(file_type: FileType, size: u64) -> Self {
        Self { file_type, links: 1, size, accessed: None, modified: None, changed: None }
    }
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub(super) struct Entry {
    #[component(name = "type")]
    pub file_type: FileType,
    pub name: String,
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub(super) struct MetadataHash {
    pub lower: u64,
    pub upper: u64,
}
