//! One number for each sample of the training set, read before a sampler's first epoch.

use trainer_sdk::prelude::*;

/// It is the sampler's whole state. A sample that was skipped has NaN.
pub struct Survey {
    tensor: String,
    values: Vec<f32>,
    /// The set is rescanned, so the values are read before each epoch.
    may_move: bool,
    /// They have been asked for, and the epoch has yet to begin.
    is_fresh: bool,
}

impl Survey {
    /// `tensor` is a field, or `FIELD.lengths`.
    pub fn new(tensor: String, data: &Description) -> Self {
        let may_move = data.field(Field::SAMPLE_HASH).is_ok();
        Self { tensor, values: Vec::new(), may_move, is_fresh: false }
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// What to ask for, unless it is done. When the set's length changes, any sample may have moved.
    pub fn request(&mut self, epoch: &Epoch) -> Result<Option<Request>> {
        let is_fresh = std::mem::take(&mut self.is_fresh);
        if self.values.len() as u64 == epoch.dataset_length && (is_fresh || !self.may_move) {
            return Ok(None);
        }
        self.is_fresh = self.may_move;
        self.values = vec![f32::NAN; epoch.dataset_length.try_into()?];
        let (indices, tensors) = ((0..epoch.dataset_length).collect(), vec![self.tensor.clone()]);
        Ok(Some(Request::Read(Scoring { indices, tensors })))
    }

    /// `measure` makes a sample's number from its row of the tensor.
    pub fn observe(&mut self, seen: Observation, measure: impl Fn(&[f32]) -> f32) -> Result<()> {
        let mut tensor = find(&seen.tensors, &self.tensor)?.clone();
        let each = (tensor.count() / seen.indices.len().max(1)).max(1);
        for (index, row) in seen.indices.into_iter().zip(tensor.make_float().chunks(each)) {
            self.values[index as usize] = measure(row);
        }
        Ok(())
    }

    pub fn save(&self) -> Vec<u8> {
        self.values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .chain(self.is_fresh.then_some(1))
            .collect()
    }

    pub fn restore(&mut self, state: &[u8]) {
        let (values, flag) = state.as_chunks();
        self.values = values.iter().copied().map(f32::from_le_bytes).collect();
        self.is_fresh = !flag.is_empty();
    }
}

/// The names of the classes, if `target` is one class a sample.
pub fn classes(data: &Description) -> Result<&[String]> {
    let target = data.field("target")?;
    let is_class = !target.classes.is_empty() && target.shape.is_empty();
    ensure!(is_class, "`target` must be one class a sample");
    Ok(&target.classes)
}
