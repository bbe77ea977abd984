//! Datasets and transforms.

use crate::config::Table;
use crate::{Batch, Description, Key, Result, Role, Sample, Stage, bail};

/// Samples by index. Export it with [`dataset!`](crate::dataset).
///
/// The host calls any of many instances, so a sample must depend only on the config, the role and
/// its index. To read files, see [`host::index`](crate::host::index).
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::{json, open_dataset, training};
///
/// /// Points of a parabola, made on demand.
/// struct Parabola(Key);
///
/// impl Dataset for Parabola {
///     type Config = ();
///
///     fn open(_config: (), role: &Role) -> Result<Self> {
///         Ok(Self(role.key))
///     }
///
///     fn describe(&self) -> Result<Description> {
///         let fields = ["input", "target"].map(|name| Field::tensor(name, DType::Float32, &[1]));
///         Ok(Description { length: 1000, fields: fields.into() })
///     }
///
///     fn get(&self, index: u64) -> Result<Sample> {
///         let x = self.0.normal(index);
///         let sample = Sample::default().with("input", Tensor::vector(vec![x]));
///         Ok(sample.with("target", Tensor::vector(vec![x * x])))
///     }
/// }
///
/// dataset!(Parabola);
///
/// let open = || open_dataset::<Parabola>(&json!({}), &training());
/// assert_eq!(open()?.get(7)?, open()?.get(7)?);
/// # Result::<()>::Ok(())
/// ```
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
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::classification_data;
///
/// /// Makes the input its own target, for an autoencoder.
/// struct Echo;
///
/// impl Transform for Echo {
///     type Config = ();
///
///     fn open(_config: (), data: &mut Description) -> Result<Self> {
///         let target = Field { name: "target".into(), ..data.field("input")?.clone() };
///         // Samples to predict have none to replace.
///         data.fields.retain(|field| field.name != "target");
///         data.fields.push(target);
///         Ok(Self)
///     }
///
///     fn map_sample(&self, sample: &mut Sample, _key: Key) -> Result<()> {
///         sample.set("target", sample.tensor("input")?.clone());
///         Ok(())
///     }
/// }
///
/// transform!(Echo);
///
/// let mut data = classification_data(&[2], 10);
/// let mut sample = Sample::default().with("input", Tensor::vector(vec![0.5f32, 2.0]));
/// Echo::open((), &mut data)?.map_sample(&mut sample, Key(0))?;
/// assert_eq!(data.field("target")?.shape, [Some(2)]);
/// assert_eq!(sample.tensor("target")?.values::<f32>()?, [0.5, 2.0]);
/// # Result::<()>::Ok(())
/// ```
pub trait Transform: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// Which of `map_sample`, `collate` and `map_batch` the host calls.
    const STAGE: Stage = Stage::Sample;

    /// Whether it has [`build`](Self::build).
    const HAS_GRAPH: bool = false;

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

    /// The same change to a micro-batch, as a graph that the host may run on the device instead.
    /// Each output replaces the field of its name. It has no variables, and draws nothing.
    fn build(&self, _graph: &crate::graph::Graph) -> Result<()> {
        bail!("a transform with `HAS_GRAPH` must implement `build`")
    }
}
