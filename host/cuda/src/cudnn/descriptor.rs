//! cuDNN's descriptors: each has a type and attributes, and is finalized before it is used.

use std::ffi::c_void;
use std::ptr::null_mut;

use trainer_core::Result;

use crate::api::cudnn::cudnnBackendAttributeType_t::{self as Type, *};
use crate::api::cudnn::{
    cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind, *,
};
use crate::api::{Outcome, call};

/// The elements of an attribute.
#[derive(Clone)]
pub(super) struct Value {
    kind: Type,
    count: usize,
    words: Vec<u64>,
}

impl Value {
    /// `T` is the C type that cuDNN means by `kind`.
    pub fn of<T: Copy>(kind: Type, elements: &[T]) -> Self {
        let mut words = vec![0u64; size_of_val(elements).div_ceil(size_of::<u64>())];
        // SAFETY: the words have room for the elements, and no stricter alignment is needed.
        unsafe {
            words
                .as_mut_ptr()
                .cast::<T>()
                .copy_from_nonoverlapping(elements.as_ptr(), elements.len())
        };
        Self { kind, count: elements.len(), words }
    }

    pub fn sizes(sizes: &[usize]) -> Self {
        Self::of(CUDNN_TYPE_INT64, sizes)
    }

    pub fn descriptors(all: &[Descriptor]) -> Self {
        Self::of(CUDNN_TYPE_BACKEND_DESCRIPTOR, &Vec::from_iter(all.iter().map(|it| it.0)))
    }
}

macro_rules! values {
    ($($type:ty => $kind:ident,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::of($kind, &[value])
            }
        }
    )*};
}

values! {
    bool => CUDNN_TYPE_BOOLEAN,
    usize => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    f64 => CUDNN_TYPE_DOUBLE,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    cudnnRngDistribution_t => CUDNN_TYPE_RNG_DISTRIBUTION,
    cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

impl From<&Descriptor> for Value {
    fn from(descriptor: &Descriptor) -> Self {
        Self::descriptors(std::slice::from_ref(descriptor))
    }
}

pub(super) struct Descriptor(pub cudnnBackendDescriptor_t);

impl Descriptor {
    /// For cuDNN to fill in.
    pub fn empty(kind: Kind) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cudnnBackendCreateDescriptor(kind, &mut raw)) }.map(|()| Self(raw))
    }

    /// The descriptors among its attributes must outlive it.
    pub fn new(kind: Kind, attributes: &[(Name, Value)]) -> Result<Self> {
        let (this, status) = Self::finalize(kind, attributes)?;
        status
            .check("cudnnBackendFinalize")
            .map(|()| this)
            .map_err(|error| error.at(format_args!("{kind:?}")))
    }

    /// `None` if this GPU has no way to do that. Were a bad parameter or a passing failure taken for
    /// a "no", it would be hidden, and a rank would choose unlike its peers.
    pub fn if_supported(kind: Kind, attributes: &[(Name, Value)]) -> Result<Option<Self>> {
        match Self::finalize(kind, attributes)? {
            (_, status) if status.is_unsupported() => Ok(None),
            (this, status) => status.check("cudnnBackendFinalize").map(|()| Some(this)),
        }
    }

    fn finalize(kind: Kind, attributes: &[(Name, Value)]) -> Result<(Self, Status)> {
        let this = Self::empty(kind)?;
        for (name, Value { kind, count, words }) in attributes {
            // SAFETY: there are that many elements of that type, which it copies.
            unsafe {
                call!(cudnnBackendSetAttribute(
                    this.0,
                    *name,
                    *kind,
                    *count as i64,
                    words.as_ptr().cast()
                ))
            }
            .map_err(|error| error.at(format_args!("{name:?}")))?;
        }
        // SAFETY: it is live.
        let status = unsafe { cudnnBackendFinalize(this.0) };
        Ok((this, status))
    }

    /// Fills in the first of `into`, and says how many the attribute has. `T` is the C type that
    /// cuDNN means by `kind`, or else a plain number of its size.
    pub fn get<T: Copy>(&self, name: Name, kind: Type, into: &mut [T]) -> Result<usize> {
        let (mut count, room) =
            (0, if into.is_empty() { null_mut() } else { into.as_mut_ptr().cast::<c_void>() });
        // SAFETY: there is room for as many as are asked for.
        unsafe {
            call!(cudnnBackendGetAttribute(self.0, name, kind, into.len() as i64, &mut count, room))
        }
        .map(|()| count as usize)
    }

    pub fn size(&self, name: Name) -> Result<usize> {
        let mut size = [0];
        self.get(name, CUDNN_TYPE_INT64, &mut size).map(|_| size[0])
    }

    /// The first `most` descriptors that an attribute holds.
    pub fn descriptors(&self, name: Name, kind: Kind, most: usize) -> Result<Vec<Self>> {
        let mut all = (0..most).map(|_| Self::empty(kind)).collect::<Result<Vec<_>>>()?;
        let mut raw = Vec::from_iter(all.iter().map(|it| it.0));
        all.truncate(self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw)?);
        Ok(all)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { cudnnBackendDestroyDescriptor(self.0) };
    }
}
