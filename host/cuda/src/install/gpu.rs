//! The driver, and the GPUs that it finds.

use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use trainer_core::{Error, Result, ensure};
use trainer_graph::Precision;

use crate::api::driver::*;
use crate::api::{
    call, {self},
};

const FILE: &str = "libcuda.so.1";
pub(super) const OLDEST_CUDA: u32 = 12;
const AMPERE: u32 = 80;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// The newest release of CUDA that it serves, as major and minor.
    pub cuda: [u32; 2],
    /// With its links followed, so that the name ends in the driver's own version.
    pub path: PathBuf,
    /// At least one.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    /// The compute capability, as 90 for 9.0.
    pub architecture: u32,
    pub memory: usize,
    pub uuid: [u8; 16],
}

impl Driver {
    /// The driver goes with the kernel, so it is looked for as any shared library is.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(Driver::load);
        DRIVER.as_ref().map_err(Error::clone)
    }

    pub fn description(&self) -> String {
        format!("for CUDA {}.{} at {}", self.cuda[0], self.cuda[1], self.path.display())
    }

    fn load() -> Result<Self> {
        let library = api::open(FILE.as_ref()).map_err(|error| {
            let is_absent = error.message.starts_with(&format!("{FILE}: cannot open"));
            if is_absent { Error::new(format!("{FILE} is not found")) } else { error }
        })?;
        bind(library)?;
        let (mut code, mut count) = (0, 0);
        // SAFETY: each call writes one integer at the most.
        unsafe {
            call!(cuDriverGetVersion(&mut code))?;
            call!(cuInit(0))?;
            call!(cuDeviceGetCount(&mut count))?;
        }
        let cuda @ [major, _] = [code as u32 / 1000, code as u32 % 1000 / 10];
        ensure!(
            major >= OLDEST_CUDA,
            "it is for CUDA {major}, and {OLDEST_CUDA} or later is needed"
        );
        ensure!(count > 0, "it finds no GPU");
        let gpus = (0..count).map(Gpu::describe).collect::<Result<_>>()?;
        Ok(Self { cuda, path: file_of(*cuInit as *const c_void), gpus })
    }
}

fn file_of(function: *const c_void) -> PathBuf {
    // SAFETY: zeros are a valid record. On success it points at the loader's own name of the file.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    };
    let path = PathBuf::from(name.map_or(FILE.into(), |name| name.to_string_lossy().into_owned()));
    path.canonicalize().unwrap_or(path)
}

impl Gpu {
    fn describe(ordinal: i32) -> Result<Self> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let (mut device, mut memory, mut major, mut minor) = (0, 0, 0, 0);
        let (mut name, mut uuid) = ([0u8; 256], [0u8; 16]);
        // SAFETY: each call writes to a place of the size that it is told or expects.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            call!(cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            call!(cuDeviceGetAttribute(&mut minor, MINOR, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
        Ok(Self { name, architecture: (10 * major + minor) as u32, memory, uuid })
    }

    pub fn precisions(&self) -> &'static [Precision] {
        match self.architecture {
            ..AMPERE => &[Precision::F32],
            _ => &[Precision::F32, Precision::Tf32, Precision::Bf16],
        }
    }

    /// What a run may plan to use. The rest is for the driver, the libraries' code and NCCL.
    pub fn usable_memory(&self) -> usize {
        let memory = self.nominal_memory();
        memory - memory / 16 - (memory / 4).min(1 << 30)
    }

    /// The most that one call of cuDNN's may have. It is not the free memory, which differs from
    /// rank to rank.
    pub(crate) fn largest_workspace(&self) -> usize {
        (self.nominal_memory() / 16).min(1 << 30)
    }

    /// Rounded down to six bits, since GPUs of one model differ by what their drivers reserve.
    fn nominal_memory(&self) -> usize {
        let shift = self.memory.max(1).ilog2().saturating_sub(5);
        self.memory >> shift << shift
    }
}
