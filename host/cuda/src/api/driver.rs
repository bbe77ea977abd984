//! cuda.h.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys;
pub use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags, CUfunction,
    CUgraph, CUgraphExec, CUmodule, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
    CUuuid,
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl Status {
    pub fn is(self, code: CUresult) -> bool {
        self.0 == code as c_uint
    }
}

impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: it points `name` at a static string, or else at null.
        (self.0 != 0).then(|| unsafe {
            let mut name = std::ptr::null();
            cuGetErrorName(self, &mut name);
            super::text(name)
        })
    }
}

super::functions! {
    like sys {
        cuInit(c_uint) -> Status;
        cuDriverGetVersion(*mut c_int) -> Status;
        cuDeviceGetCount(*mut c_int) -> Status;
        cuDeviceGet(*mut CUdevice, c_int) -> Status;
        cuDeviceGetName(*mut c_char, c_int, CUdevice) -> Status;
        cuDeviceGetUuid_v2(*mut CUuuid, CUdevice) -> Status;
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> Status;
        cuDeviceTotalMem_v2(*mut usize, CUdevice) -> Status;
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Status;
        cuCtxSetCurrent(CUcontext) -> Status;
        cuMemAlloc_v2(*mut CUdeviceptr, usize) -> Status;
        cuMemFree_v2(CUdeviceptr) -> Status;
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> Status;
        cuMemFreeHost(*mut c_void) -> Status;
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> Status;
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> Status;
        cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> Status;
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream) -> Status;
        cuStreamCreate(*mut CUstream, c_uint) -> Status;
        cuStreamDestroy_v2(CUstream) -> Status;
        cuStreamWaitEvent(CUstream, CUevent, c_uint) -> Status;
        cuEventCreate(*mut CUevent, c_uint) -> Status;
        cuEventDestroy_v2(CUevent) -> Status;
        cuEventRecord(CUevent, CUstream) -> Status;
        cuEventQuery(CUevent) -> Status;
        cuModuleLoadData(*mut CUmodule, *const c_void) -> Status;
        cuModuleUnload(CUmodule) -> Status;
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Status;
        cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
            *mut *mut c_void, *mut *mut c_void
        ) -> Status;
        cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode) -> Status;
        cuStreamEndCapture(CUstream, *mut CUgraph) -> Status;
        cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64) -> Status;
        cuGraphDestroy(CUgraph) -> Status;
        cuGraphLaunch(CUgraphExec, CUstream) -> Status;
        cuGraphExecDestroy(CUgraphExec) -> Status;
    }
    own {
        cuGetErrorName(Status, *mut *const c_char) -> Status;
    }
}
