//! The vendors' functions that this crate calls, and no others.
//!
//! cudarc panics on a library or a symbol that is missing. So a function is visible here only if it
//! is listed, and [`probe`] looks up all that are listed before any is called.

pub mod nccl;

use libloading::Library;
use trainer_core::{Result, ensure};

fn find_all(library: &Library, symbols: &[&str]) -> Result<()> {
    // SAFETY: the addresses are not used.
    let is_missing = |name: &&&str| unsafe { library.get::<*const ()>(**name) }.is_err();
    let missing: Vec<_> = symbols.iter().filter(is_missing).copied().collect();
    ensure!(missing.is_empty(), "it is too old: it lacks {}", missing.join(", "));
    Ok(())
}

macro_rules! library {
    ($module:ident, $file:literal, [$($symbol:ident)*], [$($type:ident)*]) => {
        pub mod $module {
            use cudarc::$module::sys;
            pub use cudarc::$module::sys::{$($symbol,)* $($type,)*};

            pub const SYMBOLS: &[&str] = &[$(stringify!($symbol)),*];

            /// Nothing else in this module may be called unless this succeeds.
            pub fn probe() -> trainer_core::Result<()> {
                // SAFETY: loading a vendor's library runs only its initialisers.
                let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
                let Some(library) = library else { trainer_core::bail!("{} is not found", $file) };
                super::find_all(library, SYMBOLS)
            }
        }
    };
}

#[rustfmt::skip]
library!(driver, "libcuda.so.1", [
    cuInit cuDriverGetVersion cuGetErrorName
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDevicePrimaryCtxRetain cuCtxSetCurrent
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD8Async
    cuStreamCreate cuStreamDestroy_v2 cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel
    cuStreamBeginCapture_v2 cuStreamEndCapture
    cuGraphInstantiateWithFlags cuGraphDestroy cuGraphLaunch cuGraphExecDestroy
], [
    CUresult CUdevice CUdevice_attribute CUstream CUevent CUmodule CUfunction CUgraphExec
    CUstreamCaptureMode CUstream_flags CUevent_flags
]);

#[rustfmt::skip]
library!(nvrtc, "libnvrtc.so.13 (or .12)", [
    nvrtcVersion nvrtcCreateProgram nvrtcCompileProgram nvrtcDestroyProgram
    nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN
], [nvrtcResult nvrtcProgram]);

#[rustfmt::skip]
library!(cublas, "libcublas.so.13 (or .12)", [
    cublasGetProperty cublasCreate_v2 cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2
    cublasGemmStridedBatchedEx
], [
    cublasHandle_t cublasStatus_t cublasOperation_t cublasComputeType_t cublasGemmAlgo_t
    cudaDataType libraryPropertyType
]);

#[rustfmt::skip]
library!(cudnn, "libcudnn.so.9", [
    cudnnGetVersion cudnnGetCudartVersion cudnnCreate cudnnDestroy cudnnSetStream
    cudnnCreateTensorDescriptor cudnnSetTensor4dDescriptor cudnnDestroyTensorDescriptor
    cudnnCreateFilterDescriptor cudnnSetFilter4dDescriptor cudnnDestroyFilterDescriptor
    cudnnCreateConvolutionDescriptor cudnnSetConvolution2dDescriptor cudnnSetConvolutionGroupCount
    cudnnSetConvolutionMathType cudnnDestroyConvolutionDescriptor
    cudnnGetConvolutionForwardAlgorithm_v7 cudnnGetConvolutionForwardWorkspaceSize
    cudnnGetConvolutionBackwardDataAlgorithm_v7 cudnnGetConvolutionBackwardDataWorkspaceSize
    cudnnGetConvolutionBackwardFilterAlgorithm_v7 cudnnGetConvolutionBackwardFilterWorkspaceSize
    cudnnConvolutionForward cudnnConvolutionBackwardData cudnnConvolutionBackwardFilter
], [
    cudnnHandle_t cudnnStatus_t cudnnDataType_t cudnnTensorFormat_t cudnnMathType_t
    cudnnDeterminism_t cudnnConvolutionMode_t
    cudnnTensorDescriptor_t cudnnFilterDescriptor_t cudnnConvolutionDescriptor_t
    cudnnConvolutionFwdAlgo_t cudnnConvolutionBwdDataAlgo_t cudnnConvolutionBwdFilterAlgo_t
    cudnnConvolutionFwdAlgoPerf_t cudnnConvolutionBwdDataAlgoPerf_t cudnnConvolutionBwdFilterAlgoPerf_t
]);

/// What a vendor's function returns.
pub(crate) trait Status {
    fn check(self, call: &str) -> Result<()>;
}

macro_rules! status {
    ($($type:ty),*) => {$(
        impl Status for $type {
            fn check(self, call: &str) -> Result<()> {
                ensure!(self as u32 == 0, "{call} failed: {self:?}");
                Ok(())
            }
        }
    )*};
}
status!(nvrtc::nvrtcResult, cublas::cublasStatus_t, cudnn::cudnnStatus_t);

impl Status for driver::CUresult {
    fn check(self, call: &str) -> Result<()> {
        if self == Self::CUDA_SUCCESS {
            return Ok(());
        }
        // The driver knows its own codes, which may be newer than these bindings.
        let mut name = c"an unknown error".as_ptr();
        // SAFETY: it points `name` at a static string, or else at null.
        let name = unsafe {
            driver::cuGetErrorName(self, &mut name);
            std::ffi::CStr::from_ptr(if name.is_null() {
                c"an unknown error".as_ptr()
            } else {
                name
            })
        };
        trainer_core::bail!("{call} failed: {}", name.to_string_lossy())
    }
}

/// Calls a vendor's function, and names it if it fails. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::Status::check($function($($argument),*), stringify!($function))
    };
}
pub(crate) use call;

/// A size as the libraries take it.
pub(crate) fn int(size: usize) -> Result<i32> {
    i32::try_from(size)
        .map_err(|_| trainer_core::Error::new(format!("a size of {size} is too large for the GPU")))
}
