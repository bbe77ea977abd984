//! The kinds that compute outputs and judge them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Table;
use crate::graph::Graph;
use crate::{Batch, Description, Figure, Form, LossValue, Objective, Result};

/// A graph from fields to named outputs. Export it with [`model!`](crate::model).
pub trait Model: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// Called for each mode and shape of micro-batch. The variables must not depend on the shape,
    /// and the training graph must declare them all.
    fn build(&self, graph: &Graph) -> Result<()>;
}

/// A loss that runs on the device, which derives its gradient.
/// Export it with [`graph_loss!`](crate::graph_loss).
pub trait GraphLoss: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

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
pub trait SandboxLoss: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;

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

/// Figures over a whole evaluation. Export it with [`metric!`](crate::metric).
pub trait Metric: Sized + 'static {
    /// The plugin's table in the config file.
    type Config: Table;
    /// What is kept of one sample. `trainer predict` writes it as JSON.
    type Record: Serialize + DeserializeOwned;
    /// What the records add up to.
    type Tally: Default;

    /// `data` describes the samples after every transform.
    fn open(config: Self::Config, data: &Description) -> Result<Self>;

    /// One record a sample, from the model's outputs and the fields.
    fn records(&self, batch: &Batch) -> Result<Vec<Self::Record>>;

    /// Adds a record to the tally. Records come in dataset order.
    fn fold(&self, tally: &mut Self::Tally, record: Self::Record) -> Result<()>;

    /// The figures of a complete tally.
    fn finish(&self, tally: Self::Tally) -> Result<Vec<Figure>>;
}
