//! A shuffled order in which each batch has samples of about one length, so that little is padded.
//!
//! The epoch's shuffle is cut into pools of some batches. Each pool is sorted by length and cut into
//! batches, which then come in a shuffled order. The epoch's short last batch stays last.

use std::cell::RefCell;

use trainer_data::survey::Survey;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The field whose first varying dimension is a sample's length. An image goes by its width
    /// over its height.
    field: String,
    /// The number of batches that are sorted together.
    pool: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self { field: "input".into(), pool: 50 }
    }
}

struct Bucket {
    pool: u64,
    /// The first axis that varies; `None` for images, which go by width over height.
    axis: Option<usize>,
    lengths: Survey,
    /// The key and the sorted samples of the pool that was last asked for.
    sorted: RefCell<(Key, Vec<u64>)>,
}

impl Sampler for Bucket {
    type Config = Config;

    fn open(Config { field, pool }: Config, data: &Description) -> Result<Self> {
        ensure!(pool > 0, key = "pool", "it must be at least 1");
        let shape =
            &data.field(&field).map_err(|error| Error::config("field", error.message))?.shape;
        let axis = shape.iter().position(Option::is_none);
        ensure!(
            axis.is_some(),
            key = "field",
            "`{field}` has one size in every sample; use the shuffle sampler"
        );
        let axis = axis.filter(|_| !matches!(shape[..], [Some(_), None, None]));
        Ok(Self {
            pool,
            axis,
            lengths: Survey::new(format!("{field}.lengths"), data),
            sorted: RefCell::default(),
        })
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        Ok(self.lengths.request(epoch)?.unwrap_or(Request::Begin(EpochPlan::permutation(epoch))))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let (length, batch) = (epoch.dataset_length, epoch.batch.max(1) as u64);
        ensure!(position < length, "an epoch of {length} samples has no position {position}");
        let size = self.pool.saturating_mul(batch);
        let (first, within) = (position - position % size, position % size);
        let (key, (held, sorted)) =
            (epoch.key.named("pool").at(first), &mut *self.sorted.borrow_mut());
        if *held != key || sorted.is_empty() {
            *sorted = (first..length.min(first.saturating_add(size)))
                .map(|at| epoch.key.permute(length, at))
                .collect();
            let whole = sorted.len() - sorted.len() % batch as usize;
            let measure = |&index: &u64| self.lengths.values()[index as usize];
            sorted[..whole].sort_by(|a, b| measure(a).total_cmp(&measure(b)));
            *held = key;
        }
        let (batches, nth) = (sorted.len() as u64 / batch, within / batch);
        let nth = if nth < batches { key.permute(batches, nth) } else { nth };
        Ok(sorted[(nth * batch + within % batch) as usize])
    }

    fn observe(&mut self, seen: Observation) -> Result<()> {
        let axis = self.axis;
        self.lengths
            .observe(seen, |sizes| axis.map_or_else(|| sizes[2] / sizes[1], |axis| sizes[axis]))
    }

    fn save(&self) -> Result<Vec<u8>> {
        Ok(self.lengths.save())
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        self.lengths.restore(state);
        Ok(())
    }
}

sampler!(Bucket);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, json};

    use super::*;

    #[test]
    fn each_sample_is_drawn_once_in_a_batch_of_similar_lengths() -> Result<()> {
        let (length, size_of) = (1003, |index: u64| Key(2).bits(index) % 100);
        let data =
            Description { length, fields: vec![Field::varying("input", DType::Int64, &[None])] };
        let mut bucket = Bucket::open(config(&json!({"pool": 20}))?, &data)?;
        let epoch =
            |number| Epoch { number, dataset_length: length, batch: 10, key: Key(1).at(number) };
        let Request::Read(Scoring { indices, tensors }) = bucket.prepare(&epoch(0))? else {
            panic!()
        };
        let sizes = Tensor::new(
            [indices.len(), 1],
            indices.iter().map(|&it| size_of(it) as i64).collect(),
        )?;
        bucket.observe(Observation { indices, tensors: vec![(tensors[0].clone(), sizes)] })?;

        let order = |number| {
            (0..length).map(|at| bucket.index(&epoch(number), at)).collect::<Result<Vec<_>>>()
        };
        let mut first = order(0)?;
        assert_ne!(first, order(1)?);
        let longest: Vec<_> = first
            .chunks(10)
            .map(|batch| batch.iter().map(|&it| size_of(it)).max().unwrap())
            .collect();
        let padding = 10 * longest[..100].iter().sum::<u64>()
            - first[..1000].iter().map(|&it| size_of(it)).sum::<u64>();
        assert!(padding < 3 * 1000 && !longest[..20].is_sorted(), "{padding}");
        first.sort_unstable();
        assert!(first.into_iter().eq(0..length));
        Ok(())
    }
}
