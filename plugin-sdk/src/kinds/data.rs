//! The kinds that make samples.

use crate::config::Table;
use crate::{Batch, Description, Key, Result, Role, Sample, Stage, bail};

/// Samples by index. Export it with [`dataset!`](crate::dataset).
pub trait Dataset: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// Does the slow work once a machine, and leaves the result in the [`index`](crate::host::index).
    fn build_index(_config: Self::Config, _role: &Role) -> Result<()> {
        Ok(())
    }

    /// Called once for each loader thread, after `build_index`.
    fn open(config: Self::Config, role: &Role) -> Result<Self>;

    /// The number of samples, and their fields.
    fn describe(&self) -> Result<Description>;

    /// One sample. Its name is filled in from [`name`](Self::name).
    fn get(&self, index: u64) -> Result<Sample>;

    /// As [`get`](Self::get), when only `fields` are wanted. Leave out others that are costly.
    fn peek(&self, index: u64, _fields: &[String]) -> Result<Sample> {
        self.get(index)
    }

    /// Tells a person where a sample comes from: a path, a line.
    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("sample {index}"))
    }

    /// Takes a sampler's revision, which replaces the one before.
    fn revise(&mut self, _revision: &[u8]) -> Result<()> {
        bail!("the sampler sent a revision, and this dataset takes none")
    }
}

/// Changes samples or micro-batches. Export it with [`transform!`](crate::transform).
pub trait Transform: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// Which of `map_sample`, `collate` and `map_batch` the host calls.
    const STAGE: Stage = Stage::Sample;

    /// `data` describes what comes in; change it to describe what goes out.
    fn open(config: Self::Config, data: &mut Description) -> Result<Self>;

    /// Changes one sample. All randomness must come from `key`.
    fn map_sample(&self, _sample: &mut Sample, _key: Key) -> Result<()> {
        bail!("a transform of `Stage::Sample` must implement `map_sample`")
    }

    /// Joins samples into a micro-batch, in place of the host's padding and stacking.
    fn collate(&self, _samples: Vec<Sample>, _key: Key) -> Result<Batch> {
        bail!("a transform of `Stage::Collate` must implement `collate`")
    }

    /// Changes a whole micro-batch.
    fn map_batch(&self, _batch: &mut Batch, _key: Key) -> Result<()> {
        bail!("a transform of `Stage::Batch` must implement `map_batch`")
    }
}
