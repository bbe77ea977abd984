use std::borrow::Cow;

use safetensors::{Dtype, SafeTensorError, View};

/// One entry of a `state_dict`.
pub struct Weight<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub values: &'a [f32],
    /// PyTorch keeps counts, such as `num_batches_tracked`, as int64.
    pub is_count: bool,
}

impl View for Weight<'_> {
    fn dtype(&self) -> Dtype {
        if self.is_count { Dtype::I64 } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        if self.is_count {
            self.values.iter().flat_map(|&count| (count as i64).to_le_bytes()).collect()
        } else {
            self.values.iter().flat_map(|value| value.to_le_bytes()).collect()
        }
    }

    fn data_len(&self) -> usize {
        self.values.len() * self.dtype().bitsize() / 8
    }
}

/// A safetensors file whose bytes depend on the weights alone.
pub fn encode_weights<'a>(
    weights: impl IntoIterator<Item = Weight<'a>>,
) -> Result<Vec<u8>, SafeTensorError> {
    // One key only: the order of several would vary from run to run.
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    safetensors::serialize(weights.into_iter().map(|weight| (weight.name, weight)), Some(metadata))
}
