//! nvrtc.h.

use std::ffi::{c_char, c_int, c_uint};

use cudarc::nvrtc::sys::{
    nvrtcProgram, {self},
};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Status(c_uint);

impl super::Outcome for Status {
    fn failure(self) -> Option<String> {
        // SAFETY: it gives a static string for any code.
        (self.0 != 0).then(|| unsafe { super::text(nvrtcGetErrorString(self)) })
    }
}

super::functions! {
    like sys {
        nvrtcVersion(*mut c_int, *mut c_int) -> Status;
        nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
            *const *const c_char
        ) -> Status;
        nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> Status;
        nvrtcDestroyProgram(*mut nvrtcProgram) -> Status;
        nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> Status;
        nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> Status;
        nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> Status;
        nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> Status;
    }
    own {
        nvrtcGetErrorString(Status) -> *const c_char;
    }
}
