//! Turns a graph into cuDNN's descriptors.

use trainer_core::Result;

use super::descriptor::{Descriptor, Value};
use super::graph::{Op, Storage, Structure};
use crate::api::cudnn::cudnnBackendAttributeName_t::{self as Name, *};
use crate::api::cudnn::cudnnBackendDescriptorType_t::{self as Kind, *};
use crate::api::cudnn::cudnnDataType_t::*;
use crate::api::cudnn::{cudnnConvolutionMode_t, cudnnPointwiseMode_t, cudnnRngDistribution_t};
use crate::conv_pass::Pass;

impl Structure {
    /// The operations' descriptors. All others that they refer to go into `parts`.
    pub fn describe(&self, parts: &mut Vec<Descriptor>) -> Result<Vec<Descriptor>> {
        let tensors = self.tensors.iter().enumerate().map(|(id, tensor)| {
            let alignment = if let Storage::Memory(bytes) = tensor.storage { bytes } else { 16 };
            let attributes = [
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, (id + 1).into()),
                (CUDNN_ATTR_TENSOR_DATA_TYPE, tensor.element.into()),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::sizes(&tensor.shape.sizes)),
                (CUDNN_ATTR_TENSOR_STRIDES, Value::sizes(&tensor.shape.strides)),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, alignment.into()),
                (CUDNN_ATTR_TENSOR_IS_VIRTUAL, (tensor.storage == Storage::Virtual).into()),
                (
                    CUDNN_ATTR_TENSOR_IS_BY_VALUE,
                    matches!(tensor.storage, Storage::Number(_)).into(),
                ),
            ];
            Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let operations = self.operations.iter().map(|(op, ids)| {
            op.describe(&Vec::from_iter(ids.iter().map(|&id| &tensors[id])), parts)
        });
        let operations = operations.collect();
        parts.extend(tensors);
        operations
    }
}

impl Op {
    fn describe(self, tensors: &[&Descriptor], parts: &mut Vec<Descriptor>) -> Result<Descriptor> {
        let mut part = |kind, attributes: &[_]| {
            Descriptor::new(kind, attributes).map(|it| Value::from(&*parts.push_mut(it)))
        };
        let float = || Value::from(CUDNN_DATA_FLOAT);
        let (kind, names, mut attributes) = match self {
            Self::Convolution(pass, conv) => {
                let padding = Value::sizes(&conv.windows.padding);
                let settings = part(
                    CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
                    &[
                        (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, float()),
                        (
                            CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                            cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION.into(),
                        ),
                        (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, 2usize.into()),
                        (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding.clone()),
                        (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding),
                        (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::sizes(&conv.dilation)),
                        (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::sizes(&conv.windows.stride)),
                    ],
                )?;
                let (kind, [x, w, y, described, alpha, beta]) = convolution_names(pass);
                (
                    kind,
                    vec![x, w, y],
                    vec![(described, settings), (alpha, 1f32.into()), (beta, 0f32.into())],
                )
            }
            Self::Matmul => (
                CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
                vec![
                    CUDNN_ATTR_OPERATION_MATMUL_ADESC,
                    CUDNN_ATTR_OPERATION_MATMUL_BDESC,
                    CUDNN_ATTR_OPERATION_MATMUL_CDESC,
                ],
                vec![(
                    CUDNN_ATTR_OPERATION_MATMUL_DESC,
                    part(
                        CUDNN_BACKEND_MATMUL_DESCRIPTOR,
                        &[(CUDNN_ATTR_MATMUL_COMP_TYPE, float())],
                    )?,
                )],
            ),
            Self::Pointwise(_) | Self::Index(_) => {
                use cudnnPointwiseMode_t::*;
                let mode =
                    if let Self::Pointwise(mode) = self { mode } else { CUDNN_POINTWISE_GEN_INDEX };
                let arithmetic = if mode == CUDNN_POINTWISE_CMP_GE {
                    CUDNN_DATA_BOOLEAN.into()
                } else {
                    float()
                };
                let mut settings = vec![
                    (CUDNN_ATTR_POINTWISE_MODE, mode.into()),
                    (CUDNN_ATTR_POINTWISE_MATH_PREC, arithmetic),
                ];
                if let Self::Index(axis) = self {
                    settings.push((CUDNN_ATTR_POINTWISE_AXIS, axis.into()));
                }
                let inputs = [
                    CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
                ];
                (
                    CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
                    [&inputs[..tensors.len() - 1], &[CUDNN_ATTR_OPERATION_POINTWISE_YDESC]]
                        .concat(),
                    vec![(
                        CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
                        part(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &settings)?,
                    )],
                )
            }
            Self::Reduction(function) => {
                let settings = [
                    (CUDNN_ATTR_REDUCTION_OPERATOR, function.into()),
                    (CUDNN_ATTR_REDUCTION_COMP_TYPE, float()),
                ];
                (
                    CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
                    vec![
                        CUDNN_ATTR_OPERATION_REDUCTION_XDESC,
                        CUDNN_ATTR_OPERATION_REDUCTION_YDESC,
                    ],
                    vec![(
                        CUDNN_ATTR_OPERATION_REDUCTION_DESC,
                        part(CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &settings)?,
                    )],
                )
            }
            Self::Reshape => (
                CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
                vec![CUDNN_ATTR_OPERATION_RESHAPE_XDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC],
                Vec::new(),
            ),
            Self::Bernoulli(probability) => {
                let settings = [
                    (
                        CUDNN_ATTR_RNG_DISTRIBUTION,
                        cudnnRngDistribution_t::CUDNN_RNG_DISTRIBUTION_BERNOULLI.into(),
                    ),
                    (
                        CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY,
                        f64::from(probability.get()).into(),
                    ),
                ];
                (
                    CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR,
                    vec![
                        CUDNN_ATTR_OPERATION_RNG_SEED,
                        CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC,
                        CUDNN_ATTR_OPERATION_RNG_YDESC,
                    ],
                    vec![(
                        CUDNN_ATTR_OPERATION_RNG_DESC,
                        part(CUDNN_BACKEND_RNG_DESCRIPTOR, &settings)?,
                    )],
                )
            }
        };
        attributes.extend(names.into_iter().zip(tensors.iter().map(|&it| it.into())));
        Descriptor::new(kind, &attributes)
    }
}

/// Of the images, the weight, the output, the settings, and the shares of the result and of what was there.
fn convolution_names(pass: Pass) -> (Kind, [Name; 6]) {
    match pass {
        Pass::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Pass::InputGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Pass::WeightGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}
