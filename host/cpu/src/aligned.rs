//! Memory that starts on a cache line, and only ever grows.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use trainer_core::{Error, Result};

/// The floats in a cache line.
pub(crate) const LINE: usize = 16;

/// Its pages take no memory until they are touched.
#[derive(Default)]
pub(crate) struct Aligned(Option<MmapMut>);

impl Aligned {
    pub fn zeros(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f32>());
        let map = (len > 0).then(|| MmapMut::map_anon(bytes)).transpose().map_err(|_| {
            let size = bytes.div_ceil(1 << 20);
            Error::new(format!(
                "out of memory: cannot allocate {size} MiB; a smaller train.micro_batch needs less"
            ))
        })?;
        // Kernels cross many pages at once. Without large ones they are only slower.
        map.iter().for_each(|map| _ = map.advise(Advice::HugePage));
        Ok(Self(map))
    }

    /// The first `len` floats. If there were fewer, what they held is lost.
    pub fn at_least(&mut self, len: usize) -> Result<&mut [f32]> {
        if self.len() < len {
            trainer_base::memory::add_planned((len - self.len()).saturating_mul(size_of::<f32>()));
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
        self.0.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}
