//! cuDNN's convolutions. An algorithm is chosen by its heuristics, never by timing, so every rank
//! and every run chooses alike.

use std::mem::zeroed;
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use trainer_core::Result;
use trainer_graph::{Precision, Windows};

use super::convolution::{IMAGES, OUTPUT, Pass, WEIGHT};
use crate::api::cudnn::*;
use crate::api::{Status, call, int};
use crate::driver::Stream;
use crate::operation::{At, Bases};

/// A fixed bound, not the free memory, which differs from rank to rank.
const LARGEST_WORKSPACE: usize = 1 << 30;
/// More than cuDNN has for any pass.
const CANDIDATES: usize = 32;

pub(crate) struct Cudnn(cudnnHandle_t);

impl Cudnn {
    pub fn new(stream: &Stream) -> Result<Self> {
        crate::api::cudnn::probe()?;
        let mut handle = null_mut();
        // SAFETY: the handle is made first, and is destroyed before the stream.
        unsafe {
            call!(cudnnCreate(&mut handle))?;
            let cudnn = Self(handle);
            call!(cudnnSetStream(handle, stream.0.cast())).map(|()| cudnn)
        }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { cudnnDestroy(self.0) };
    }
}

struct Descriptors {
    images: cudnnTensorDescriptor_t,
    weight: cudnnFilterDescriptor_t,
    output: cudnnTensorDescriptor_t,
    conv: cudnnConvolutionDescriptor_t,
}

impl Descriptors {
    fn new(conv: &trainer_graph::Convolution, precision: Precision) -> Result<Self> {
        use cudnnDataType_t::*;
        let Windows { batch, channels, image, output, size, stride, padding } = conv.windows;
        let ints =
            |[height, width]: [usize; 2]| Ok::<_, trainer_core::Error>([int(height)?, int(width)?]);
        let [image, output, size] = [ints(image)?, ints(output)?, ints(size)?];
        let [stride, padding, dilation] = [ints(stride)?, ints(padding)?, ints(conv.dilation)?];
        let ([batch, channels], [filters, groups]) =
            (ints([batch, channels])?, ints([conv.filters, conv.groups])?);
        let element =
            if precision == Precision::Bf16 { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_FLOAT };
        let (last, mode) = (
            cudnnTensorFormat_t::CUDNN_TENSOR_NHWC,
            cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
        );

        let mut it =
            Self { images: null_mut(), weight: null_mut(), output: null_mut(), conv: null_mut() };
        // SAFETY: each descriptor is made before it is set.
        unsafe {
            call!(cudnnCreateTensorDescriptor(&mut it.images))?;
            call!(cudnnCreateTensorDescriptor(&mut it.output))?;
            call!(cudnnCreateFilterDescriptor(&mut it.weight))?;
            call!(cudnnCreateConvolutionDescriptor(&mut it.conv))?;
            call!(cudnnSetTensor4dDescriptor(
                it.images, last, element, batch, channels, image[0], image[1]
            ))?;
            call!(cudnnSetTensor4dDescriptor(
                it.output, last, element, batch, filters, output[0], output[1]
            ))?;
            call!(cudnnSetFilter4dDescriptor(
                it.weight,
                element,
                last,
                filters,
                channels / groups,
                size[0],
                size[1]
            ))?;
            call!(cudnnSetConvolution2dDescriptor(
                it.conv,
                padding[0],
                padding[1],
                stride[0],
                stride[1],
                dilation[0],
                dilation[1],
                mode,
                CUDNN_DATA_FLOAT,
            ))?;
            call!(cudnnSetConvolutionGroupCount(it.conv, groups))?;
        }
        Ok(it)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each is ours, or null, which cuDNN accepts.
        unsafe {
            cudnnDestroyTensorDescriptor(self.images);
            cudnnDestroyTensorDescriptor(self.output);
            cudnnDestroyFilterDescriptor(self.weight);
            cudnnDestroyConvolutionDescriptor(self.conv);
        }
    }
}

#[derive(Clone, Copy)]
enum Algorithm {
    Forward(cudnnConvolutionFwdAlgo_t),
    InputGradient(cudnnConvolutionBwdDataAlgo_t),
    WeightGradient(cudnnConvolutionBwdFilterAlgo_t),
}

/// Only "bad parameter" and "not supported" mean that another way must be taken. Were a passing
/// failure taken for one of those, a rank would choose unlike its peers, and get other bits.
fn is_offered(status: cudnnStatus_t, call: &str) -> Result<bool> {
    match status as u32 {
        2000..4000 => Ok(false),
        _ => status.check(call).map(|()| true),
    }
}

pub(super) struct Choice {
    cudnn: Rc<Cudnn>,
    descriptors: Descriptors,
    algorithm: Algorithm,
    pub workspace: usize,
}

impl Choice {
    /// The first deterministic algorithm that cuDNN proposes, if there is one.
    pub fn find(
        cudnn: &Rc<Cudnn>,
        pass: Pass,
        conv: &trainer_graph::Convolution,
        precision: Precision,
    ) -> Result<Option<Self>> {
        use cudnnMathType_t::*;
        let (descriptors, handle) = (Descriptors::new(conv, precision)?, cudnn.0);
        let Descriptors { images, weight, output, conv } = descriptors;
        // By default cuDNN takes TF32 for float32; only FMA math forbids that.
        let math = if precision == Precision::F32 { CUDNN_FMA_MATH } else { CUDNN_TENSOR_OP_MATH };

        macro_rules! first_fit {
            ($propose:ident, $size:ident, $record:ty, $variant:ident, $a:ident, $b:ident, $made:ident) => {{
                let (mut records, mut count): ([$record; CANDIDATES], _) = (zeroed(), 0);
                call!(cudnnSetConvolutionMathType(conv, math))?;
                let room = records.as_mut_ptr();
                let status =
                    $propose(handle, $a, $b, conv, $made, CANDIDATES as i32, &mut count, room);
                let count = if is_offered(status, stringify!($propose))? { count } else { 0 };
                let mut found = None;
                for record in records.iter().take(count as usize) {
                    let is_sound = is_offered(record.status, stringify!($propose))?
                        && record.determinism == cudnnDeterminism_t::CUDNN_DETERMINISTIC;
                    let uses_tensor_cores =
                        !matches!(record.mathType, CUDNN_FMA_MATH | CUDNN_DEFAULT_MATH);
                    if !is_sound || precision == Precision::F32 && uses_tensor_cores {
                        continue;
                    }
                    let mut bytes = 0;
                    let math = if precision == Precision::F32 { math } else { record.mathType };
                    call!(cudnnSetConvolutionMathType(conv, math))?;
                    let status = $size(handle, $a, $b, conv, $made, record.algo, &mut bytes);
                    if is_offered(status, stringify!($size))? && bytes <= LARGEST_WORKSPACE {
                        found = Some((Algorithm::$variant(record.algo), bytes));
                        break;
                    }
                }
                found
            }};
        }
        // SAFETY: the descriptors are live, zeros are a valid record, and there is room for as many
        // as are asked for.
        let found = unsafe {
            match pass {
                Pass::Forward => first_fit!(
                    cudnnGetConvolutionForwardAlgorithm_v7,
                    cudnnGetConvolutionForwardWorkspaceSize,
                    cudnnConvolutionFwdAlgoPerf_t,
                    Forward,
                    images,
                    weight,
                    output
                ),
                Pass::InputGradient => first_fit!(
                    cudnnGetConvolutionBackwardDataAlgorithm_v7,
                    cudnnGetConvolutionBackwardDataWorkspaceSize,
                    cudnnConvolutionBwdDataAlgoPerf_t,
                    InputGradient,
                    weight,
                    output,
                    images
                ),
                Pass::WeightGradient => first_fit!(
                    cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                    cudnnGetConvolutionBackwardFilterWorkspaceSize,
                    cudnnConvolutionBwdFilterAlgoPerf_t,
                    WeightGradient,
                    images,
                    output,
                    weight
                ),
            }
        };
        Ok(found.map(|(algorithm, workspace)| Self {
            cudnn: cudnn.clone(),
            descriptors,
            algorithm,
            workspace,
        }))
    }

    pub fn on(self, tensors: [At; 3], workspace: At) -> Convolution {
        Convolution { choice: self, tensors, workspace }
    }
}

pub(crate) struct Convolution {
    choice: Choice,
    tensors: [At; 3],
    workspace: At,
}

impl Convolution {
    pub fn enqueue(&self, bases: &Bases) -> Result<()> {
        let Choice { cudnn, descriptors: it, algorithm, workspace: bytes } = &self.choice;
        let [images, weight, output] =
            [IMAGES, WEIGHT, OUTPUT].map(|role| self.tensors[role].pointer(bases));
        let (space, one, zero) =
            (self.workspace.pointer(bases), from_ref(&1f32).cast(), from_ref(&0f32).cast());
        // SAFETY: the host's two scalars are read at once, and all else is on the device.
        unsafe {
            match *algorithm {
                Algorithm::Forward(way) => call!(cudnnConvolutionForward(
                    cudnn.0, one, it.images, images, it.weight, weight, it.conv, way, space,
                    *bytes, zero, it.output, output,
                )),
                Algorithm::InputGradient(way) => call!(cudnnConvolutionBackwardData(
                    cudnn.0, one, it.weight, weight, it.output, output, it.conv, way, space,
                    *bytes, zero, it.images, images,
                )),
                Algorithm::WeightGradient(way) => call!(cudnnConvolutionBackwardFilter(
                    cudnn.0, one, it.images, images, it.output, output, it.conv, way, space,
                    *bytes, zero, it.weight, weight,
                )),
            }
        }
    }
}
