//! NCCL's few calls. cudarc never looks for `libnccl.so.2`, the one name that is always installed.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;
use trainer_core::{Error, Result, bail};

use super::driver::CUstream;

const FILE: &str = "libnccl.so.2";
/// Older releases are too unreliable at aborting a communicator that does not block.
const OLDEST_VERSION: c_int = 21900;
/// The release whose config is the one below. Later ones accept it.
const CONFIG_VERSION: c_uint = 21800;

pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;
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

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub const SYMBOLS: &[&str] = &[$(stringify!($symbol)),*];

        pub struct Nccl {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        fn load() -> Result<Nccl> {
            // SAFETY: loading a vendor's library runs only its initialisers. It is never unloaded,
            // and each symbol is given the type that nccl.h declares.
            unsafe {
                let Ok(library) = Library::new(FILE) else { bail!("{FILE} is not found") };
                super::find_all(&library, SYMBOLS)?;
                let library = Box::leak(Box::new(library));
                Ok(Nccl { $($field: *library.get(stringify!($symbol))?,)* })
            }
        }
    };
}

functions! {
    get_version = ncclGetVersion(*mut c_int) -> c_int;
    error_string = ncclGetErrorString(c_int) -> *const c_char;
    get_unique_id = ncclGetUniqueId(*mut UniqueId) -> c_int;
    init_rank = ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_int;
    async_error = ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    abort = ncclCommAbort(Comm) -> c_int;
    group_start = ncclGroupStart() -> c_int;
    group_end = ncclGroupEnd() -> c_int;
    send = ncclSend(*const c_void, usize, c_int, c_int, Comm, CUstream) -> c_int;
    receive = ncclRecv(*mut c_void, usize, c_int, c_int, Comm, CUstream) -> c_int;
    all_gather = ncclAllGather(*const c_void, *mut c_void, usize, c_int, Comm, CUstream) -> c_int;
    all_reduce = ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> c_int;
}

pub fn probe() -> Result<&'static Nccl> {
    static NCCL: LazyLock<Result<Nccl>> = LazyLock::new(load);
    let nccl = NCCL.as_ref().map_err(|error| Error::new(&error.message))?;
    trainer_core::ensure!(
        nccl.version()? >= OLDEST_VERSION,
        "it is too old: 2.19 or later is needed"
    );
    Ok(nccl)
}

impl Nccl {
    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.get_version)(&mut version) }, "ncclGetVersion")?;
        Ok(version)
    }

    /// An operation that is still in progress is no error.
    pub(crate) fn check(&self, code: c_int, call: &str) -> Result<()> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it gives a static string for any code.
        let text = unsafe { CStr::from_ptr((self.error_string)(code)) };
        bail!("{call} failed: {}", text.to_string_lossy())
    }
}
