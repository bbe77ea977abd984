//! cublas_api.h, and cublasLt.h for its version.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cudaDataType,
    libraryPropertyType,
};
use cudarc::cublas::sys::{
    cudaStream_t, {self},
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: it gives a static string for any code.
        (self.0 != 0).then(|| unsafe { super::text(cublasGetStatusName(self)) })
    }
}

super::functions! {
    like sys {
        cublasGetProperty(libraryPropertyType, *mut c_int) -> Status;
        cublasCreate_v2(*mut cublasHandle_t) -> Status;
        cublasDestroy_v2(cublasHandle_t) -> Status;
        cublasSetStream_v2(cublasHandle_t, cudaStream_t) -> Status;
        cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize) -> Status;
        cublasGemmStridedBatchedEx(
            cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
            *const c_void, cudaDataType, c_int, i64,
            *const c_void, cudaDataType, c_int, i64, *const c_void,
            *mut c_void, cudaDataType, c_int, i64,
            c_int, cublasComputeType_t, cublasGemmAlgo_t
        ) -> Status;
    }
    own {
        cublasGetStatusName(Status) -> *const c_char;
        // Found through cuBLAS, so it is that of the cuBLASLt which cuBLAS really uses.
        cublasLtGetProperty(libraryPropertyType, *mut c_int) -> Status;
    }
}
