//! A classifier with one hidden layer.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The number of units in the hidden layer.
    width: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { width: 32 }
    }
}

struct Classifier {
    width: usize,
    classes: usize,
}

impl Model for Classifier {
    type Config = Config;

    fn open(Config { width }: Config, data: &Description) -> Result<Self> {
        ensure!(width > 0, key = "width", "a layer needs at least one unit");
        Ok(Self { width, classes: data.classes("target")?.len() })
    }

    // This only describes the computation. The host differentiates it and runs it natively.
    fn build(&self, graph: &Graph) -> Result<()> {
        let x = graph.input("input")?.float()?.flatten()?;
        let x = nn::linear(x, "hidden", self.width)?.relu()?;
        graph.output("output", nn::linear(x, "head", self.classes)?)
    }
}

model!(Classifier);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{build_model, classification_data, config, json};

    use super::*;

    #[test]
    fn each_sample_gets_a_score_for_each_class() -> Result<()> {
        let data = classification_data(&[4, 4], 3);
        let model = Classifier::open(config(&json!({ "width": 8 }))?, &data)?;
        let graph = build_model(&model, &data, Mode::Train, 5)?;
        assert_eq!(graph.variable("hidden.weight")?.shape, [8, 16]);
        assert_eq!(find(&graph.output_types(), "output")?.shape, [5, 3]);
        Ok(())
    }
}
