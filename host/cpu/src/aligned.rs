//! Memory that starts on a cache line, and only ever grows.

use std::ops::{Deref, DerefMut};

use trainer_core::{Error, Result};

/// The floats in a cache line.
pub(crate) const LINE: usize = 16;

#[derive(Default)]
pub(crate) struct Aligned {
    floats: Vec<f32>,
    start: usize,
    len: usize,
}

impl Aligned {
    pub fn zeros(len: usize) -> Result<Self> {
        let (mut floats, padded) = (Vec::<f32>::new(), len.saturating_add(LINE));
        floats.try_reserve_exact(padded).map_err(|_| {
            let size = len.saturating_mul(size_of::<f32>()).div_ceil(1 << 20);
            Error::new(format!(
                "out of memory: cannot allocate {size} MiB; a smaller train.micro_batch needs less"
            ))
        })?;
        floats.resize(padded, 0.0);
        let start = (floats.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
        Ok(Self { floats, start, len })
    }

    /// The first `len` floats. If there were fewer, what they held is lost.
    pub fn at_least(&mut self, len: usize) -> Result<&mut [f32]> {
        if self.len < len {
            // The old memory goes first, so that the two never add up.
            *self = Self::default();
            *self = Self::zeros(len)?;
        }
        Ok(&mut self[..len])
    }
}

impl Deref for Aligned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.floats[self.start..][..self.len]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.floats[self.start..][..self.len]
    }
}
