//! cublasLt.h, and cublas_api.h for its version. cuBLASLt's functions are found through cuBLAS, so
//! they are those of the one that it really uses.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use cudarc::cublas::sys::{cublasOperation_t, libraryPropertyType};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDesc_t as Matmul, cublasLtMatmulPreference_t as Preference,
    cublasLtMatrixLayout_t as Layout, cudaStream_t,
};
pub use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtEpilogue_t, cublasLtHandle_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayoutAttribute_t, cublasLtReductionScheme_t, cublasStatus_t, cudaDataType,
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl Status {
    pub fn is_unsupported(self) -> bool {
        self.0 == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as c_uint
    }
}

impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: it gives a static string for any code.
        (self.0 != 0).then(|| unsafe { super::text(cublasGetStatusName(self)) })
    }
}

super::functions! {
    like sys {
        cublasLtCreate(*mut cublasLtHandle_t) -> Status;
        cublasLtDestroy(cublasLtHandle_t) -> Status;
        cublasLtMatmulDescCreate(*mut Matmul, cublasComputeType_t, cudaDataType) -> Status;
        cublasLtMatmulDescSetAttribute(Matmul, cublasLtMatmulDescAttributes_t, *const c_void, usize) -> Status;
        cublasLtMatmulDescDestroy(Matmul) -> Status;
        cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> Status;
        cublasLtMatrixLayoutSetAttribute(Layout, cublasLtMatrixLayoutAttribute_t, *const c_void, usize) -> Status;
        cublasLtMatrixLayoutDestroy(Layout) -> Status;
        cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
        cublasLtMatmulPreferenceSetAttribute(
            Preference, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
        ) -> Status;
        cublasLtMatmulPreferenceDestroy(Preference) -> Status;
        cublasLtMatmulAlgoGetHeuristic(
            cublasLtHandle_t, Matmul, Layout, Layout, Layout, Layout, Preference, c_int,
            *mut cublasLtMatmulHeuristicResult_t, *mut c_int
        ) -> Status;
        cublasLtMatmul(
            cublasLtHandle_t, Matmul, *const c_void, *const c_void, Layout, *const c_void, Layout,
            *const c_void, *const c_void, Layout, *mut c_void, Layout, *const cublasLtMatmulAlgo_t,
            *mut c_void, usize, cudaStream_t
        ) -> Status;
    }
    own {
        cublasGetProperty(libraryPropertyType, *mut c_int) -> Status;
        cublasGetStatusName(Status) -> *const c_char;
        cublasLtGetProperty(libraryPropertyType, *mut c_int) -> Status;
    }
}
