//! cudnn.h.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::cudnn::sys::{
    cudaStream_t, cudnnConvolutionDescriptor_t as Conv, cudnnFilterDescriptor_t as Filter,
    cudnnHandle_t as Handle, cudnnTensorDescriptor_t as Tensor, {self},
};
pub use cudarc::cudnn::sys::{
    cudnnConvolutionBwdDataAlgo_t, cudnnConvolutionBwdDataAlgoPerf_t,
    cudnnConvolutionBwdFilterAlgo_t, cudnnConvolutionBwdFilterAlgoPerf_t,
    cudnnConvolutionDescriptor_t, cudnnConvolutionFwdAlgo_t, cudnnConvolutionFwdAlgoPerf_t,
    cudnnConvolutionMode_t, cudnnDataType_t, cudnnDeterminism_t, cudnnFilterDescriptor_t,
    cudnnHandle_t, cudnnMathType_t, cudnnStatus_t, cudnnTensorDescriptor_t, cudnnTensorFormat_t,
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(pub c_uint);

impl Status {
    /// Whether it says that this GPU has no way to do what was asked. The rest of the family
    /// `NOT_SUPPORTED` is about the install, which may differ from one rank to the next.
    pub fn is_unsupported(self) -> bool {
        use cudnnStatus_t::*;
        let about_the_problem = [
            CUDNN_STATUS_NOT_SUPPORTED,
            CUDNN_STATUS_NOT_SUPPORTED_GRAPH_PATTERN,
            CUDNN_STATUS_NOT_SUPPORTED_SHAPE,
            CUDNN_STATUS_NOT_SUPPORTED_DATA_TYPE,
            CUDNN_STATUS_NOT_SUPPORTED_LAYOUT,
            CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH,
            CUDNN_STATUS_NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT,
            CUDNN_STATUS_NOT_SUPPORTED_PADDING,
            CUDNN_STATUS_NOT_SUPPORTED_BAD_LAUNCH_PARAM,
        ];
        about_the_problem.iter().any(|&code| code as c_uint == self.0)
    }
}

impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: the first gives a static string, and the second ends its own within the room.
        (self.0 != 0).then(|| unsafe {
            let mut detail = [0; 2048];
            cudnnGetLastErrorString(detail.as_mut_ptr(), detail.len() - 1);
            let [name, detail] =
                [cudnnGetErrorString(self), detail.as_ptr()].map(|it| super::text(it));
            if detail.is_empty() { name } else { format!("{name} ({})", detail.trim()) }
        })
    }
}

super::functions! {
    like sys {
        cudnnGetVersion() -> usize;
        cudnnGetCudartVersion() -> usize;
        cudnnGraphVersionCheck() -> Status;
        cudnnOpsVersionCheck() -> Status;
        cudnnCnnVersionCheck() -> Status;
        cudnnGetLastErrorString(*mut c_char, usize);
        cudnnCreate(*mut Handle) -> Status;
        cudnnDestroy(Handle) -> Status;
        cudnnSetStream(Handle, cudaStream_t) -> Status;
        cudnnCreateTensorDescriptor(*mut Tensor) -> Status;
        cudnnSetTensor4dDescriptor(
            Tensor, cudnnTensorFormat_t, cudnnDataType_t, c_int, c_int, c_int, c_int
        ) -> Status;
        cudnnDestroyTensorDescriptor(Tensor) -> Status;
        cudnnCreateFilterDescriptor(*mut Filter) -> Status;
        cudnnSetFilter4dDescriptor(
            Filter, cudnnDataType_t, cudnnTensorFormat_t, c_int, c_int, c_int, c_int
        ) -> Status;
        cudnnDestroyFilterDescriptor(Filter) -> Status;
        cudnnCreateConvolutionDescriptor(*mut Conv) -> Status;
        cudnnSetConvolution2dDescriptor(
            Conv, c_int, c_int, c_int, c_int, c_int, c_int, cudnnConvolutionMode_t, cudnnDataType_t
        ) -> Status;
        cudnnSetConvolutionGroupCount(Conv, c_int) -> Status;
        cudnnSetConvolutionMathType(Conv, cudnnMathType_t) -> Status;
        cudnnDestroyConvolutionDescriptor(Conv) -> Status;
        cudnnGetConvolutionForwardAlgorithm_v7(
            Handle, Tensor, Filter, Conv, Tensor, c_int, *mut c_int,
            *mut cudnnConvolutionFwdAlgoPerf_t
        ) -> Status;
        cudnnGetConvolutionForwardWorkspaceSize(
            Handle, Tensor, Filter, Conv, Tensor, cudnnConvolutionFwdAlgo_t, *mut usize
        ) -> Status;
        cudnnConvolutionForward(
            Handle, *const c_void, Tensor, *const c_void, Filter, *const c_void, Conv,
            cudnnConvolutionFwdAlgo_t, *mut c_void, usize, *const c_void, Tensor, *mut c_void
        ) -> Status;
        cudnnGetConvolutionBackwardDataAlgorithm_v7(
            Handle, Filter, Tensor, Conv, Tensor, c_int, *mut c_int,
            *mut cudnnConvolutionBwdDataAlgoPerf_t
        ) -> Status;
        cudnnGetConvolutionBackwardDataWorkspaceSize(
            Handle, Filter, Tensor, Conv, Tensor, cudnnConvolutionBwdDataAlgo_t, *mut usize
        ) -> Status;
        cudnnConvolutionBackwardData(
            Handle, *const c_void, Filter, *const c_void, Tensor, *const c_void, Conv,
            cudnnConvolutionBwdDataAlgo_t, *mut c_void, usize, *const c_void, Tensor, *mut c_void
        ) -> Status;
        cudnnGetConvolutionBackwardFilterAlgorithm_v7(
            Handle, Tensor, Tensor, Conv, Filter, c_int, *mut c_int,
            *mut cudnnConvolutionBwdFilterAlgoPerf_t
        ) -> Status;
        cudnnGetConvolutionBackwardFilterWorkspaceSize(
            Handle, Tensor, Tensor, Conv, Filter, cudnnConvolutionBwdFilterAlgo_t, *mut usize
        ) -> Status;
        cudnnConvolutionBackwardFilter(
            Handle, *const c_void, Tensor, *const c_void, Tensor, *const c_void, Conv,
            cudnnConvolutionBwdFilterAlgo_t, *mut c_void, usize, *const c_void, Filter, *mut c_void
        ) -> Status;
    }
    own {
        cudnnGetErrorString(Status) -> *const c_char;
    }
}
