//! What this machine has for training on GPUs.

use std::ffi::CStr;

use trainer_core::{Result, ensure};

use crate::api::cublas::{cublasGetProperty, libraryPropertyType};
use crate::api::cudnn::{cudnnGetCudartVersion, cudnnGetVersion};
use crate::api::driver::*;
use crate::api::nvrtc::nvrtcVersion;
use crate::api::{self, call};
use crate::compile_to_cubin;

const OLDEST_CUDA: i32 = 12;
const TURING: u32 = 75;
const EMPTY_KERNEL: &str = "extern \"C\" __global__ void nothing() {}";

pub struct Library {
    pub name: &'static str,
    /// Its version, or why it cannot be used.
    pub found: std::result::Result<String, String>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// The compute capability, as 90 for 9.0.
    pub architecture: u32,
    pub memory: usize,
}

pub struct Survey {
    pub driver: Library,
    pub nvrtc: Library,
    pub cublas: Library,
    /// Without it, convolutions are lowered to cuBLAS.
    pub cudnn: Library,
    /// Needed by more than one rank.
    pub nccl: Library,
    pub gpus: Vec<Gpu>,
}

impl Survey {
    /// At least one. It loads the driver alone, for a caller that may not need the rest.
    pub fn gpus() -> Result<Vec<Gpu>> {
        api::driver::probe()?;
        let mut count = 0;
        // SAFETY: the driver is there, and each call writes one integer at the most.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGetCount(&mut count))?;
        }
        ensure!(count > 0, "it finds no GPU");
        (0..count).map(Gpu::describe).collect()
    }

    /// A library counts as found only if it can serve this driver and the first GPU.
    pub fn take() -> Self {
        let gpus = Self::gpus();
        let driver = gpus.clone().and_then(|_| driver_version());
        let (newest, gpus) =
            (driver.as_ref().ok().map(|code| code / 1000), gpus.unwrap_or_default());
        let architecture = gpus.first().map(|gpu| gpu.architecture);
        let library = |name, found: Result<String>| Library {
            name,
            found: found.map_err(|error| error.message),
        };
        let for_driver = |[major, minor]: [i32; 2]| {
            check_release(major, newest).map(|()| format!("{major}.{minor}"))
        };
        let driver = driver.map(|code| format!("for CUDA {}.{}", code / 1000, code % 1000 / 10));
        let nvrtc = nvrtc_version().and_then(for_driver).and_then(|version| {
            // This finds a GPU that it does not know, and a library of its own that is missing.
            let trial = architecture.map(|it| compile_to_cubin(EMPTY_KERNEL, it));
            trial.transpose().map(|_| version)
        });
        let nccl = api::nccl::probe().and_then(|nccl| nccl.version());
        Self {
            driver: library("the NVIDIA driver", driver),
            nvrtc: library("NVRTC", nvrtc),
            cublas: library("cuBLAS", cublas_version().and_then(for_driver)),
            cudnn: library("cuDNN", cudnn_for(newest, architecture)),
            nccl: library("NCCL", nccl.map(|code| dotted(code as usize))),
            gpus,
        }
    }

    /// What keeps that many ranks from training on GPUs. It completes "since …".
    pub fn lacking(&self, ranks: usize) -> Option<String> {
        let needed = [&self.driver, &self.nvrtc, &self.cublas, &self.nccl];
        let needed = needed.into_iter().take(if ranks > 1 { 4 } else { 3 });
        let lacking: Vec<_> = needed
            .filter_map(|it| {
                Some(format!("{} cannot be used: {}", it.name, it.found.as_ref().err()?))
            })
            .collect();
        (!lacking.is_empty()).then(|| lacking.join("; "))
    }

    pub fn libraries(&self) -> [&Library; 5] {
        [&self.driver, &self.nvrtc, &self.cublas, &self.cudnn, &self.nccl]
    }
}

impl Gpu {
    pub(crate) fn describe(ordinal: i32) -> Result<Self> {
        use CUdevice_attribute::*;
        let (mut device, mut name, mut memory, mut major, mut minor) = (0, [0u8; 256], 0, 0, 0);
        // SAFETY: each call writes to a place of the size that it is told or expects.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            call!(cuDeviceGetAttribute(
                &mut major,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                device
            ))?;
            call!(cuDeviceGetAttribute(
                &mut minor,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                device
            ))?;
        }
        let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
        Ok(Self { name, architecture: (10 * major + minor) as u32, memory })
    }
}

fn dotted(code: usize) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

/// `newest` is the major release of CUDA that the driver is for, if there is one.
fn check_release(major: i32, newest: Option<i32>) -> Result<()> {
    ensure!(major >= OLDEST_CUDA, "it is for CUDA {major}, and {OLDEST_CUDA} or later is needed");
    let newest = newest.unwrap_or(major);
    ensure!(major <= newest, "it is for CUDA {major}, and the driver only for {newest}");
    Ok(())
}

fn driver_version() -> Result<i32> {
    let mut code = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDriverGetVersion(&mut code)) }?;
    check_release(code / 1000, None).map(|()| code)
}

pub(crate) fn nvrtc_version() -> Result<[i32; 2]> {
    api::nvrtc::probe()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(nvrtcVersion(&mut major, &mut minor)) }?;
    Ok([major, minor])
}

fn cublas_version() -> Result<[i32; 2]> {
    api::cublas::probe()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: each call writes one integer.
    unsafe {
        call!(cublasGetProperty(libraryPropertyType::MAJOR_VERSION, &mut major))?;
        call!(cublasGetProperty(libraryPropertyType::MINOR_VERSION, &mut minor))?;
    }
    Ok([major, minor])
}

fn cudnn_for(newest: Option<i32>, architecture: Option<u32>) -> Result<String> {
    api::cudnn::probe()?;
    // SAFETY: they take and write nothing.
    let (code, cuda) = unsafe { (cudnnGetVersion(), cudnnGetCudartVersion()) };
    ensure!(code >= 90_000, "it is too old: version 9 is needed");
    check_release(cuda as i32 / 1000, newest)?;
    let is_served = code < 91_100 || architecture.is_none_or(|it| it >= TURING);
    ensure!(is_served, "from version 9.11 it needs compute capability 7.5");
    Ok(dotted(code))
}
