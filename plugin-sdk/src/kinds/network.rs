//! Models, losses and metrics.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Table;
use crate::graph::Graph;
use crate::{Batch, Dependence, Description, Figure, Form, LossValue, Objective, Result};

/// A graph from fields to named outputs. Export it with [`model!`](crate::model).
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::{build_model, classification_data};
///
/// /// Filters, each averaged over the image, so that an image may have any size.
/// struct Filters {
///     classes: usize,
/// }
///
/// impl Model for Filters {
///     type Config = ();
///
///     fn open(_config: (), data: &Description) -> Result<Self> {
///         Ok(Self { classes: data.classes("target")?.len() })
///     }
///
///     fn build(&self, graph: &Graph) -> Result<()> {
///         let x = nn::bare_conv2d(graph.input("input")?.float()?, "conv", 16, 3, 1)?;
///         let x = nn::batch_norm(x, "norm")?.relu()?.mean(&[2, 3])?;
///         graph.output("output", nn::linear(x, "head", self.classes)?)
///     }
/// }
///
/// model!(Filters);
///
/// let data = classification_data(&[3, 28, 28], 10);
/// let graph = build_model(&Filters::open((), &data)?, &data, Mode::Train, 32)?;
/// assert_eq!(graph.variable("conv.weight")?.shape, [16, 3, 3, 3]);
/// assert_eq!(find(&graph.output_types(), "output")?.shape, [32, 10]);
/// # Result::<()>::Ok(())
/// ```
pub trait Model: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// What its results are meant to depend on, which `trainer plugin check` would otherwise fail.
    const DEPENDS_ON: &[Dependence] = &[];

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// Called for each mode and shape of micro-batch. The variables must not depend on the shape,
    /// and the training graph must declare them all.
    fn build(&self, graph: &Graph) -> Result<()>;
}

/// A loss that runs on the device, which derives its gradient.
/// Export it with [`graph_loss!`](crate::graph_loss).
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::{build_loss, scored_batch};
///
/// /// Cross-entropy, and a second term that keeps the scores small.
/// struct Penalised;
///
/// impl GraphLoss for Penalised {
///     type Config = ();
///
///     fn open(_config: (), _data: &Description) -> Result<Self> {
///         Ok(Self)
///     }
///
///     fn objective(&self) -> Objective {
///         Objective::new(Form::Graph).term("nll", 1.0, "count").term("size", 0.01, "count")
///     }
///
///     fn build(&self, graph: &Graph) -> Result<()> {
///         let output = graph.input("output")?;
///         let wanted = graph.input("target")?.one_hot(output.size(-1)?)?;
///         graph.output("nll", (-(wanted * output.log_softmax(-1))?.sum_all()?)?)?;
///         graph.output("size", (output * output)?.sum_all()?)?;
///         graph.output("count", wanted.sum_all()?)
///     }
/// }
///
/// graph_loss!(Penalised);
///
/// let totals = build_loss(&Penalised, &scored_batch(&[([0.0; 3], 1); 8]))?.output_types();
/// assert_eq!(*find(&totals, "nll")?, TensorType::float([]));
/// # Result::<()>::Ok(())
/// ```
pub trait GraphLoss: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// What its results are meant to depend on, which `trainer plugin check` would otherwise fail.
    const DEPENDS_ON: &[Dependence] = &[];

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// What is minimised and reported: by default, total `loss` over total `count`.
    fn objective(&self) -> Objective {
        Objective::new(Form::Graph).term("loss", 1.0, "count")
    }

    /// From the model's outputs and the fields, gives a scalar output for each total of the
    /// objective. Other outputs have a row a sample, for samplers.
    fn build(&self, graph: &Graph) -> Result<()>;
}

/// A loss that computes its own value and gradient.
/// Export it with [`sandbox_loss!`](crate::sandbox_loss).
///
/// ```
/// use trainer_sdk::prelude::*;
///
/// /// Half the squared error, whose gradient is the error itself.
/// struct HalfSquare;
///
/// impl SandboxLoss for HalfSquare {
///     type Config = ();
///
///     fn open(_config: (), _data: &Description) -> Result<Self> {
///         Ok(Self)
///     }
///
///     fn compute(&self, batch: &Batch, _want_gradients: bool) -> Result<LossValue> {
///         let (mut error, target) = (batch.tensor("output")?.clone(), batch.tensor("target")?);
///         ensure!(error.shape == target.shape, "`output` and `target` differ in shape");
///         let mut loss = 0.0;
///         for (error, target) in error.make_float().iter_mut().zip(target.values::<f32>()?) {
///             *error -= target;
///             loss += 0.5 * error.powi(2);
///         }
///         let value = LossValue::default().total("loss", loss).total("count", batch.size as f32);
///         Ok(value.gradient("loss", "output", error))
///     }
/// }
///
/// sandbox_loss!(HalfSquare);
///
/// let batch = Batch { size: 2, ..Batch::default() }
///     .with("output", Tensor::vector(vec![1f32, 5.0]))
///     .with("target", Tensor::vector(vec![1f32, 2.0]));
/// let value = HalfSquare.compute(&batch, true)?;
/// assert_eq!(*find(&value.totals, "loss")?, 4.5);
/// assert_eq!(value.gradients[0].tensor.values::<f32>()?, [0.0, 3.0]);
/// # Result::<()>::Ok(())
/// ```
pub trait SandboxLoss: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// What its results are meant to depend on, which `trainer plugin check` would otherwise fail.
    const DEPENDS_ON: &[Dependence] = &[];

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// What is minimised and reported: by default, total `loss` over total `count`.
    fn objective(&self) -> Objective {
        Objective::new(Form::Sandbox).term("loss", 1.0, "count")
    }

    /// `batch` holds the model's outputs and the fields. Totals are sums, and gradients are those
    /// of the sums: the host divides once the whole batch is in.
    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue>;
}

/// Metrics over a whole evaluation. Export it with [`metric!`](crate::metric).
///
/// The host may call `records` in any instance, and then folds them all in one. So a metric need
/// not be a sum, and does not depend on how the set was divided.
///
/// ```
/// use trainer_sdk::prelude::*;
/// use trainer_sdk::testing::{figures, scored_batch};
///
/// /// The largest score in the whole set, which warns of an overflow to come.
/// struct Peak;
///
/// impl Metric for Peak {
///     type Config = ();
///     type Record = f32;
///     type Tally = f32;
///
///     fn open(_config: (), _data: &Description) -> Result<Self> {
///         Ok(Self)
///     }
///
///     fn records(&self, batch: &Batch) -> Result<Vec<f32>> {
///         let rows = batch.tensor("output")?.each_row::<f32>()?;
///         Ok(rows.map(|row| row.iter().map(|score| score.abs()).fold(0.0, f32::max)).collect())
///     }
///
///     fn fold(&self, peak: &mut f32, record: f32) -> Result<()> {
///         *peak = peak.max(record);
///         Ok(())
///     }
///
///     fn finish(&self, peak: f32) -> Result<Vec<Figure>> {
///         Ok(vec![Figure::new("peak", peak.into(), Better::WhenLower)])
///     }
/// }
///
/// metric!(Peak);
///
/// let batch = scored_batch(&[([1.0, -7.0], 0), ([2.0, 3.0], 1)]);
/// assert_eq!(*find(&figures(&Peak, &batch)?, "peak")?, 7.0);
/// # Result::<()>::Ok(())
/// ```
pub trait Metric: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;
    /// What is kept of one sample. `trainer predict` writes it as JSON.
    type Record: Serialize + DeserializeOwned;
    /// What the records add up to.
    type Tally: Default;

    /// What its results are meant to depend on, which `trainer plugin check` would otherwise fail.
    const DEPENDS_ON: &[Dependence] = &[];

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// One record a sample, from the model's outputs and the fields.
    fn records(&self, batch: &Batch) -> Result<Vec<Self::Record>>;

    /// Adds a record to the tally. Records come in dataset order, unless classes have been
    /// interleaved for a loss that couples samples.
    fn fold(&self, tally: &mut Self::Tally, record: Self::Record) -> Result<()>;

    /// The metrics of a complete tally.
    fn finish(&self, tally: Self::Tally) -> Result<Vec<Figure>>;
}
