//! One GPU, with the stream that all its computing is on.

use trainer_base::watch::loading;
use trainer_core::{Error, Result};

use crate::blas::Blas;
use crate::cudnn::Cudnn;
use crate::driver::{
    Stream, {self},
};
use crate::modules::Modules;
use crate::{Driver, Gpu, Settings};

pub(crate) struct Context {
    pub modules: Modules,
    pub blas: Blas,
    pub cudnn: Option<Cudnn>,
    pub stream: Stream,
    pub gpu: &'static Gpu,
}

impl Context {
    pub fn new(
        &Settings { ordinal, uses_cudnn, precision, limits, .. }: &Settings,
    ) -> Result<Self> {
        let gpu = Driver::get()?.gpus.get(ordinal);
        let gpu = gpu.ok_or_else(|| Error::new(format!("the driver finds no GPU {ordinal}")))?;
        loading("opening the GPU", &limits, || {
            driver::enter(ordinal, limits.io)?;
            let stream = Stream::new()?;
            let cudnn = uses_cudnn.then(|| Cudnn::new(&stream, gpu, precision, limits));
            let (cudnn, modules) = (cudnn.transpose()?, Modules::new(gpu.architecture, limits)?);
            Ok(Self { modules, blas: Blas::new()?, cudnn, stream, gpu })
        })
    }
}
