//! The types that values are stored in.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use trainer_core::DType;
use trainer_core::attributes::FloatType;

/// The contract's types, and the floats of 16 bits, which are computed with as float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ElementType {
    Float32,
    BFloat16,
    /// Only frozen tensors are stored so, and only chains and lookups read them.
    Float16,
    Int64,
    Uint8,
}

impl ElementType {
    /// What it is computed as.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float32 | Self::BFloat16 | Self::Float16 => DType::Float32,
            Self::Int64 => DType::Int64,
            Self::Uint8 => DType::Uint8,
        }
    }

    pub fn bytes(self) -> usize {
        if self.is_half() { 2 } else { self.dtype().bytes() }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::BFloat16 | Self::Float16)
    }

    /// The values of little-endian floats of this type.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let halves = bytes.as_chunks().0.iter().copied();
        match self {
            Self::BFloat16 => halves.map(|it| bf16::from_le_bytes(it).to_f32()).collect(),
            Self::Float16 => halves.map(|it| f16::from_le_bytes(it).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect(),
        }
    }

    /// The reverse, to the nearest.
    pub fn round(self, values: &[f32]) -> Vec<u8> {
        let each = values.iter().copied();
        match self {
            Self::BFloat16 => each.flat_map(|it| bf16::from_f32(it).to_le_bytes()).collect(),
            Self::Float16 => each.flat_map(|it| f16::from_f32(it).to_le_bytes()).collect(),
            _ => each.flat_map(f32::to_le_bytes).collect(),
        }
    }

    /// Likewise, unless this type would have to round one of them.
    pub fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        Some(self.round(values)).filter(|bytes| !self.is_half() || self.decode(bytes) == values)
    }
}

impl From<FloatType> for ElementType {
    fn from(float: FloatType) -> Self {
        match float {
            FloatType::Float32 => Self::Float32,
            FloatType::Bfloat16 => Self::BFloat16,
            FloatType::Float16 => Self::Float16,
        }
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Float32 => Self::Float32,
            DType::Int64 => Self::Int64,
            DType::Uint8 => Self::Uint8,
        }
    }
}

/// A float32 that is compared and hashed by its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Float(u32);

impl Float {
    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl From<f32> for Float {
    fn from(number: f32) -> Self {
        Self(number.to_bits())
    }
}

impl fmt::Debug for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
