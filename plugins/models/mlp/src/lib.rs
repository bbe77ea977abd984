//! Dense layers on the flattened input, each followed by batch norm, ReLU and dropout.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The widths of the hidden layers; `[]` is a linear model.
    hidden: Vec<usize>,
    /// The probability of dropping a hidden unit, below 1.
    dropout: f32,
    /// Normalises each hidden layer over the micro-batch.
    batch_norm: bool,
    /// The number of outputs. By default, a score for each class of `target`, or else `target`'s
    /// shape.
    outputs: Option<usize>,
    /// The width of the embedding of each of a table's `embedded` columns.
    embedding: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { hidden: vec![128], dropout: 0.0, batch_norm: false, outputs: None, embedding: 8 }
    }
}

struct Mlp {
    config: Config,
    output_shape: Vec<usize>,
    /// The values of a table's embedded columns, all told.
    categories: Option<usize>,
}

impl Model for Mlp {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { ref hidden, dropout, outputs, .. } = config;
        ensure!(!hidden.contains(&0), key = "hidden", "a layer needs at least one unit");
        ensure!((0.0..1.0).contains(&dropout), key = "dropout", "{dropout} is not in [0, 1)");
        let fixed = data.field("input")?.fixed_shape().is_some();
        ensure!(fixed, "`input` varies in size, and dense layers need one size; crop it first");
        ensure!(config.embedding > 0, key = "embedding", "it must be at least 1");
        let is_embedded = host::attributes::of_field("categories").must_be_read;
        let categories =
            data.field("categories").ok().filter(|_| is_embedded).map(|it| it.classes.len());
        Ok(Self { config, categories, output_shape: nn::output_shape(outputs, data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let Config { ref hidden, dropout, batch_norm, .. } = self.config;
        let mut x = graph.input("input")?.float()?.flatten()?;
        if let Some(rows) = self.categories {
            // Small at first, since the row for unseen values is never trained.
            let init = Init::Normal((0.0, 0.01));
            let table =
                graph.parameter("embedding.weight", &[rows, self.config.embedding], init)?;
            let embedded = table.take(0, graph.input("categories")?)?.flatten()?;
            x = if x.count() == 0 { embedded } else { graph.concat(&[x, embedded], 1)? };
        }
        for (n, &width) in hidden.iter().enumerate() {
            x = nn::linear(x, &format!("layers.{n}"), width)?;
            if batch_norm {
                x = nn::batch_norm(x, &format!("norms.{n}"))?;
            }
            x = nn::dropout(x.relu()?, dropout)?;
        }
        let last = format!("layers.{}", hidden.len());
        graph.output("output", nn::head(x, &last, &self.output_shape)?)
    }
}

model!(Mlp);
