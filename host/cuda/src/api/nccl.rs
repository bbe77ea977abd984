//! nccl.h. cudarc's bindings fix one release's config, and give it no initialiser.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::driver::CUstream;

/// The release whose config is the one below. Later ones accept it.
const CONFIG_VERSION: c_uint = 21800;

pub const SUCCESS: Status = Status(0);
pub const IN_PROGRESS: Status = Status(7);
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;

pub type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
}

impl Config {
    pub fn non_blocking() -> Self {
        let unset = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: CONFIG_VERSION,
            blocking: 0,
            cga_cluster_size: unset,
            min_ctas: unset,
            max_ctas: unset,
            net_name: std::ptr::null(),
            split_share: unset,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub c_int);

/// An operation that is still in progress is no failure.
impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: it gives a static string for any code.
        (self != SUCCESS && self != IN_PROGRESS)
            .then(|| unsafe { super::text(ncclGetErrorString(self)) })
    }
}

super::functions! {
    own {
        ncclGetVersion(*mut c_int) -> Status;
        ncclGetErrorString(Status) -> *const c_char;
        ncclGetUniqueId(*mut UniqueId) -> Status;
        ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
        ncclCommGetAsyncError(Comm, *mut Status) -> Status;
        ncclCommAbort(Comm) -> Status;
        ncclGroupStart() -> Status;
        ncclGroupEnd() -> Status;
        ncclSend(*const c_void, usize, c_int, c_int, Comm, CUstream) -> Status;
        ncclRecv(*mut c_void, usize, c_int, c_int, Comm, CUstream) -> Status;
        ncclAllGather(*const c_void, *mut c_void, usize, c_int, Comm, CUstream) -> Status;
        ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> Status;
    }
}
