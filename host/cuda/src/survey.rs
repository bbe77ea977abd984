//! What this machine has for training on GPUs.

use std::ffi::CStr;

use trainer_core::Result;

use crate::api::cublas::{cublasGetProperty, libraryPropertyType};
use crate::api::driver::*;
use crate::api::nvrtc::nvrtcVersion;
use crate::api::{self, call};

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
    /// The driver alone, for a caller that need not load the rest if there is no GPU.
    pub fn gpus() -> Result<Vec<Gpu>> {
        api::driver::probe()?;
        let mut count = 0;
        // SAFETY: the driver is there, and each call writes one integer at the most.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDeviceGetCount(&mut count))?;
        }
        (0..count).map(Gpu::describe).collect()
    }

    pub fn take() -> Self {
        let gpus = Self::gpus();
        let library = |name, found: Result<String>| Library {
            name,
            found: found.map_err(|error| error.message),
        };
        let nccl = api::nccl::probe().and_then(|nccl| nccl.version());
        Self {
            driver: library("the NVIDIA driver", gpus.clone().and_then(|_| driver_version())),
            nvrtc: library("NVRTC", nvrtc_version()),
            cublas: library("cuBLAS", cublas_version()),
            cudnn: library("cuDNN", cudnn_version()),
            nccl: library("NCCL", nccl.map(|code| dotted(code as usize))),
            gpus: gpus.unwrap_or_default(),
        }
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

fn driver_version() -> Result<String> {
    let mut code = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDriverGetVersion(&mut code)) }?;
    Ok(format!("for CUDA {}.{}", code / 1000, code % 1000 / 10))
}

pub(crate) fn nvrtc_version() -> Result<String> {
    api::nvrtc::probe()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { call!(nvrtcVersion(&mut major, &mut minor)) }?;
    Ok(format!("{major}.{minor}"))
}

fn cublas_version() -> Result<String> {
    api::cublas::probe()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: each call writes one integer.
    unsafe {
        call!(cublasGetProperty(libraryPropertyType::MAJOR_VERSION, &mut major))?;
        call!(cublasGetProperty(libraryPropertyType::MINOR_VERSION, &mut minor))?;
    }
    Ok(format!("{major}.{minor}"))
}

pub(crate) fn cudnn_version() -> Result<String> {
    api::cudnn::probe()?;
    // SAFETY: it takes and writes nothing.
    let code = unsafe { api::cudnn::cudnnGetVersion() };
    trainer_core::ensure!(code >= 90_000, "it is too old: version 9 is needed");
    Ok(dotted(code))
}
