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
}

impl Default for Config {
    fn default() -> Self {
        Self { hidden: vec![128], dropout: 0.0, batch_norm: false, outputs: None }
    }
}

struct Mlp {
    config: Config,
    output_shape: Vec<usize>,
}

impl Model for Mlp {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { ref hidden, dropout, outputs, .. } = config;
        ensure!(!hidden.contains(&0), key = "hidden", "a layer needs at least one unit");
        ensure!((0.0..1.0).contains(&dropout), key = "dropout", "{dropout} is not in [0, 1)");
        let fixed = data.field("input")?.fixed_shape().is_some();
        ensure!(fixed, "`input` varies in size, and dense layers need one size; crop it first");
        Ok(Self { config, output_shape: nn::output_shape(outputs, data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let Config { ref hidden, dropout, batch_norm, .. } = self.config;
        let mut x = graph.input("input")?.float()?.flatten()?;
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
