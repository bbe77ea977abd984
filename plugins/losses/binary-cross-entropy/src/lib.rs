//! `torch.nn.BCEWithLogitsLoss` with `reduction="mean"`, and accuracy.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_sdk::regression::{check_target, output_and_target};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The weight of a positive: a number, or a list with one for each label.
    pos_weight: OneOrMany<f32>,
}

impl Default for Config {
    fn default() -> Self {
        Self { pos_weight: OneOrMany(vec![1.0]) }
    }
}

struct BinaryCrossEntropy {
    pos_weight: Vec<f32>,
    has_classes: bool,
}

impl GraphLoss for BinaryCrossEntropy {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let pos_weight = config.pos_weight.0;
        let is_valid = pos_weight.iter().all(|weight| (0.0..f32::INFINITY).contains(weight));
        ensure!(is_valid, key = "pos_weight", "a weight must be finite, and 0 or more");
        let classes = data.field("target")?.classes.len();
        ensure!(
            classes <= 2,
            "`target` has {classes} classes; for more than two, use cross-entropy"
        );
        if classes == 0 {
            check_target(data, "binary-cross-entropy")?;
        }
        Ok(Self { pos_weight, has_classes: classes > 0 })
    }

    fn objective(&self) -> Objective {
        let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
        objective.metric("accuracy", "count", Better::WhenHigher)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (score, target) = match self.has_classes {
            true => one_score_a_class(graph)?,
            false => output_and_target(graph)?,
        };
        let (weights, labels) = (self.pos_weight.len(), score.size(-1)?);
        let fits = weights == 1 || weights == labels;
        ensure!(fits, key = "pos_weight", "{weights} weights for {labels} labels");
        let weight = graph.constant(Tensor::vector(self.pos_weight.clone()))?;

        let if_yes = ((target * weight)? * (-score)?.softplus())?;
        let losses = (if_yes + ((1.0 - target)? * score.softplus()))?;
        let counted = target.ne(Field::NO_CLASS)?;
        let losses = counted.select(losses, 0.0)?.sum_per_sample()?;
        let counts = counted.float()?.sum_per_sample()?;
        let correct = score.gt(0.0)?.eq(target.gt(0.5))?.float()?;
        graph.output("loss", losses.sum_all()?)?;
        graph.output("count", counts.sum_all()?)?;
        graph.output("accuracy", counted.select(correct, 0.0)?.sum_all()?)?;
        graph.output("sample_loss", (losses / counts.maximum(1.0))?)
    }
}

/// The score is that of the second class.
fn one_score_a_class(graph: &Graph) -> Result<(Value<'_>, Value<'_>)> {
    let (output, target) = (graph.input("output")?, graph.input("target")?.float()?.unsqueeze(1)?);
    ensure!(
        output.shape() == target.shape(),
        "`output` has shape {:?}, and one logit per sample would be {:?}; set model.outputs = 1",
        output.shape(),
        target.shape()
    );
    Ok((output, target))
}

graph_loss!(BinaryCrossEntropy);
