//! The types that values are stored in.

use std::fmt;

use trainer_core::DType;

/// The contract's types, and bfloat16, which is computed with as float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementType {
    Float32,
    BFloat16,
    Int64,
    Uint8,
}

impl ElementType {
    /// What it is computed as.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float32 | Self::BFloat16 => DType::Float32,
            Self::Int64 => DType::Int64,
            Self::Uint8 => DType::Uint8,
        }
    }

    pub fn bytes(self) -> usize {
        if self == Self::BFloat16 { 2 } else { self.dtype().bytes() }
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
