//! cudnn.h.

use std::ffi::{c_char, c_uint, c_void};

use cudarc::cudnn::sys::{
    self, cudaStream_t, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptor_t as Descriptor, cudnnHandle_t as Handle,
};
pub use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, cudnnBackendDescriptor_t,
    cudnnBackendDescriptorType_t, cudnnBackendHeurMode_t, cudnnBackendNumericalNote_t,
    cudnnConvolutionMode_t, cudnnDataType_t, cudnnHandle_t, cudnnPointwiseMode_t,
    cudnnReduceTensorOp_t, cudnnRngDistribution_t, cudnnStatus_t,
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
        cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, *mut Descriptor) -> Status;
        cudnnBackendSetAttribute(Descriptor, Name, Type, i64, *const c_void) -> Status;
        cudnnBackendFinalize(Descriptor) -> Status;
        cudnnBackendGetAttribute(Descriptor, Name, Type, i64, *mut i64, *mut c_void) -> Status;
        cudnnBackendExecute(Handle, Descriptor, Descriptor) -> Status;
        cudnnBackendDestroyDescriptor(Descriptor) -> Status;
    }
    own {
        cudnnGetErrorString(Status) -> *const c_char;
    }
}
