//! A convolution as cuDNN takes it.

use std::ptr::null_mut;

use trainer_core::Result;
use trainer_graph::{Convolution, Precision, Windows};

use crate::api::cudnn::*;
use crate::api::{call, int};

pub(super) struct Descriptors {
    pub images: cudnnTensorDescriptor_t,
    pub weight: cudnnFilterDescriptor_t,
    pub output: cudnnTensorDescriptor_t,
    pub conv: cudnnConvolutionDescriptor_t,
}

impl Descriptors {
    pub fn new(conv: &Convolution, precision: Precision, math: cudnnMathType_t) -> Result<Self> {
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
            call!(cudnnSetConvolutionMathType(it.conv, math))?;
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
