//! A tensor in a file of either format.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

pub(super) type Tensors = BTreeMap<String, Stored>;

pub(super) struct Stored {
    /// As safetensors names it. Kept as text, so that a type newer than this program can be
    /// named, or left unread.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Or else what the file has under this name, in place of a plain tensor.
    pub view: Result<View, String>,
}

/// Where a tensor's values are, counted in values. All of them lie within the storage.
pub(super) struct View {
    pub storage: Span,
    pub offset: usize,
    pub strides: Vec<usize>,
}

/// Bytes that lie within a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Span {
    /// Which of the files, where there are several.
    pub file: usize,
    pub start: u64,
    pub length: u64,
    pub crc: Option<u32>,
}

pub(super) fn known_dtype(name: &str) -> Option<Dtype> {
    Dtype::deserialize(StrDeserializer::<Error>::new(name)).ok()
}

/// The strides of values that follow one another, the last dimension fastest.
pub(super) fn dense_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}
