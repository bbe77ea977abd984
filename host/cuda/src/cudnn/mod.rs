//! cuDNN's convolutions. An algorithm is chosen by its heuristics, never by timing, so every rank
//! and every run chooses alike.

mod descriptors;

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::zeroed;
use std::ptr::{from_ref, null_mut};

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::Result;
use trainer_graph::{Convolution, Precision};

use self::descriptors::Descriptors;
use crate::Gpu;
use crate::api::cudnn::*;
use crate::api::{Outcome, call};
use crate::conv_pass::{IMAGES, OUTPUT, Pass, WEIGHT};
use crate::cost::Cost;
use crate::driver::Stream;
use crate::slice::{Bases, Slice};

/// More than cuDNN has for any pass.
const CANDIDATES: usize = 32;

#[derive(Clone, Copy)]
enum AlgorithmId {
    Forward(cudnnConvolutionFwdAlgo_t),
    InputGradient(cudnnConvolutionBwdDataAlgo_t),
    WeightGradient(cudnnConvolutionBwdFilterAlgo_t),
}

#[derive(Clone, Copy)]
pub(crate) struct Algorithm {
    id: AlgorithmId,
    math: cudnnMathType_t,
    pub workspace: usize,
}

impl Algorithm {
    /// For a count that is made without cuDNN.
    pub fn any(pass: Pass, workspace: usize) -> Self {
        // SAFETY: each of the three enums has a variant 0.
        let id = unsafe {
            match pass {
                Pass::Forward => AlgorithmId::Forward(zeroed()),
                Pass::InputGradient => AlgorithmId::InputGradient(zeroed()),
                Pass::WeightGradient => AlgorithmId::WeightGradient(zeroed()),
            }
        };
        Self { id, math: cudnnMathType_t::CUDNN_DEFAULT_MATH, workspace }
    }

    fn name(&self) -> String {
        match self.id {
            AlgorithmId::Forward(id) => format!("{id:?}, {:?}", self.math),
            AlgorithmId::InputGradient(id) => format!("{id:?}, {:?}", self.math),
            AlgorithmId::WeightGradient(id) => format!("{id:?}, {:?}", self.math),
        }
    }
}

/// What cuDNN has answered for a convolution, which decides its bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConvMethod {
    /// The pass, with its shapes.
    pub convolution: String,
    /// With none, it is lowered to cuBLAS.
    pub algorithm: Option<String>,
}

pub(crate) struct Cudnn {
    handle: cudnnHandle_t,
    precision: Precision,
    largest_workspace: usize,
    limits: Limits,
    chosen: RefCell<HashMap<(Pass, Convolution), Option<Algorithm>>>,
    /// Those of `chosen` that nobody has asked about yet.
    pub news: RefCell<Vec<ConvMethod>>,
}

impl Cudnn {
    pub fn new(stream: &Stream, gpu: &Gpu, precision: Precision, limits: Limits) -> Result<Self> {
        let (mut handle, largest_workspace) = (null_mut(), gpu.largest_workspace());
        let (chosen, news) = Default::default();
        // SAFETY: the handle is made first, and is destroyed before the stream.
        unsafe {
            call!(cudnnCreate(&mut handle))?;
            let cudnn = Self { handle, precision, largest_workspace, limits, chosen, news };
            call!(cudnnSetStream(handle, stream.0.cast())).map(|()| cudnn)
        }
    }

    pub fn choose(&self, pass: Pass, conv: &Convolution) -> Result<Option<Algorithm>> {
        if let Some(&known) = self.chosen.borrow().get(&(pass, *conv)) {
            return Ok(known);
        }
        let found = loading("loading cuDNN's heuristics", &self.limits, || self.find(pass, conv))?;
        self.chosen.borrow_mut().insert((pass, *conv), found);
        self.news.borrow_mut().push(ConvMethod {
            convolution: format!("{} of {conv}", pass.kernel(*conv).name()),
            algorithm: found.as_ref().map(Algorithm::name),
        });
        Ok(found)
    }

    /// The first deterministic algorithm that cuDNN proposes, if there is one.
    fn find(&self, pass: Pass, conv: &Convolution) -> Result<Option<Algorithm>> {
        use cudnnMathType_t::*;
        // By default cuDNN takes TF32 for float32; only FMA math forbids that.
        let is_f32 = self.precision == Precision::F32;
        let math = if is_f32 { CUDNN_FMA_MATH } else { CUDNN_TENSOR_OP_MATH };
        let (descriptors, handle) = (Descriptors::new(conv, self.precision, math)?, self.handle);
        let Descriptors { images, weight, output, conv } = descriptors;

        macro_rules! first_fit {
            ($propose:ident, $size:ident, $record:ty, $variant:ident, $a:ident, $b:ident, $made:ident) => {{
                let (mut records, mut count): ([$record; CANDIDATES], _) = (zeroed(), 0);
                let room = records.as_mut_ptr();
                let status =
                    $propose(handle, $a, $b, conv, $made, CANDIDATES as i32, &mut count, room);
                let count = if is_supported(status, stringify!($propose))? { count } else { 0 };
                for record in records.iter().take(count as usize) {
                    // As a number, since it may be one that the enum lacks.
                    let status = (&raw const record.status).cast::<Status>().read();
                    let is_sound = is_supported(status, stringify!($propose))?
                        && record.determinism == cudnnDeterminism_t::CUDNN_DETERMINISTIC;
                    let uses_tensor_cores =
                        !matches!(record.mathType, CUDNN_FMA_MATH | CUDNN_DEFAULT_MATH);
                    if !is_sound || is_f32 && uses_tensor_cores {
                        continue;
                    }
                    let (math, mut workspace) = (if is_f32 { math } else { record.mathType }, 0);
                    call!(cudnnSetConvolutionMathType(conv, math))?;
                    let status = $size(handle, $a, $b, conv, $made, record.algo, &mut workspace);
                    if is_supported(status, stringify!($size))?
                        && workspace <= self.largest_workspace
                    {
                        let id = AlgorithmId::$variant(record.algo);
                        return Ok(Some(Algorithm { id, math, workspace }));
                    }
                }
            }};
        }
        // SAFETY: the descriptors are live, zeros are a valid record, and there is room for as many
        // as are asked for.
        unsafe {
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
        }
        Ok(None)
    }

    pub fn enqueue(&self, call: &ConvolutionCall, bases: &Bases) -> Result<()> {
        let (Algorithm { id, math, workspace: bytes }, handle) = (call.algorithm, self.handle);
        let it = Descriptors::new(&call.conv, call.precision, math)?;
        let [images, weight, output] =
            [IMAGES, WEIGHT, OUTPUT].map(|role| call.tensors[role].pointer(bases));
        let (space, one, zero) =
            (call.workspace.pointer(bases), from_ref(&1f32).cast(), from_ref(&0f32).cast());
        // SAFETY: the descriptors and the two scalars are read at once, and all else is on the device.
        unsafe {
            match id {
                AlgorithmId::Forward(id) => call!(cudnnConvolutionForward(
                    handle, one, it.images, images, it.weight, weight, it.conv, id, space, bytes,
                    zero, it.output, output,
                )),
                AlgorithmId::InputGradient(id) => call!(cudnnConvolutionBackwardData(
                    handle, one, it.weight, weight, it.output, output, it.conv, id, space, bytes,
                    zero, it.images, images,
                )),
                AlgorithmId::WeightGradient(id) => call!(cudnnConvolutionBackwardFilter(
                    handle, one, it.images, images, it.output, output, it.conv, id, space, bytes,
                    zero, it.weight, weight,
                )),
            }
        }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { cudnnDestroy(self.handle) };
    }
}

/// Were a bad parameter or a transient failure taken for a "no", it would be hidden, and a rank
/// would choose unlike its peers.
fn is_supported(status: Status, call: &str) -> Result<bool> {
    if status.is_unsupported() { Ok(false) } else { status.check(call).map(|()| true) }
}

pub(crate) struct ConvolutionCall {
    pub pass: Pass,
    pub conv: Convolution,
    pub precision: Precision,
    pub algorithm: Algorithm,
    /// By role.
    pub tensors: [Slice; 3],
    pub workspace: Slice,
}

impl ConvolutionCall {
    pub fn cost(&self) -> Cost {
        let [made, left, right] = self.pass.roles().map(|role| self.tensors[role].bytes);
        let kind = format!("cuDNN {}, {}", self.pass.kernel(self.conv).name(), self.precision);
        let algorithm = Some(self.algorithm.name());
        Cost {
            algorithm,
            flops: crate::conv_pass::flops(&self.conv),
            ..Cost::new(&kind, left + right, made)
        }
    }
}
