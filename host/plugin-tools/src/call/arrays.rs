//! What a call gives: arrays under names such as `gradients/loss/output`.

use trainer_core::{Batch, Named, Result, Tensor, bail, ensure};

pub enum Array {
    Tensor(Tensor),
    /// With its shape. Learning rates and figures would lose digits as float32.
    Float64(Vec<usize>, Vec<f64>),
    Texts(Vec<String>),
}

#[derive(Default)]
pub struct Arrays(pub Named<Array>);

impl Arrays {
    pub fn add(&mut self, name: impl ToString, array: Array) {
        self.0.push((name.to_string(), array));
    }

    pub fn add_tensors(&mut self, group: &str, tensors: Named<Tensor>) {
        tensors
            .into_iter()
            .for_each(|(name, it)| self.add(format_args!("{group}/{name}"), Array::Tensor(it)));
    }

    pub fn add_batch(&mut self, group: &str, Batch { tensors, texts, .. }: Batch) {
        self.add_tensors(group, tensors);
        texts
            .into_iter()
            .for_each(|(name, it)| self.add(format_args!("{group}/{name}"), Array::Texts(it)));
    }
}

/// Each tensor that is no scalar must have a row a sample.
pub fn as_batch(tensors: Named<Tensor>) -> Result<Batch> {
    let mut sizes = tensors.iter().filter_map(|(name, it)| Some((name, *it.shape.first()?)));
    let Some((first, size @ 1..)) = sizes.next() else {
        bail!("it has no tensor with a row a sample")
    };
    for (name, rows) in sizes {
        ensure!(
            rows == size,
            "`{first}` has {size} rows, and `{name}` has {rows}; each needs one a sample"
        );
    }
    Ok(Batch { size, tensors, texts: Vec::new() })
}
