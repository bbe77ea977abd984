//! One GPU, with the stream that all its computing is on.

use std::rc::Rc;

use trainer_core::Result;

use crate::compile::cudnn::Cudnn;
use crate::compile::product::Blas;
use crate::driver::{self, Stream};
use crate::{Gpu, Settings};

pub(crate) struct Context {
    pub blas: Blas,
    pub cudnn: Option<Rc<Cudnn>>,
    pub stream: Stream,
    pub gpu: Gpu,
}

impl Context {
    pub fn new(settings: &Settings) -> Result<Self> {
        driver::enter(settings.ordinal, settings.limits.io)?;
        let (gpu, stream) = (Gpu::describe(settings.ordinal as i32)?, Stream::new()?);
        // Whether cuDNN is used changes the bits, so all ranks are told alike.
        let cudnn = settings.uses_cudnn.then(|| Cudnn::new(&stream).map(Rc::new)).transpose()?;
        Ok(Self { blas: Blas::new(&stream)?, cudnn, stream, gpu })
    }
}
