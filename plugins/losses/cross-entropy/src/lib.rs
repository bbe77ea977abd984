//! `torch.nn.CrossEntropyLoss` with `reduction="mean"`, and accuracy.
//!
//! `output` is `[batch, classes, ..]`. A *place* is one set of scores: `[batch, ..]`.

use trainer_sdk::Ratio;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Label smoothing, from 0 to 1.
    smoothing: f32,
    /// A weight for each class. By default, all are 1.
    weights: Option<Vec<f32>>,
    /// A class that counts in neither the loss nor any metric. `-100` never counts, whatever this
    /// is.
    ignore_index: i64,
}

impl Default for Config {
    fn default() -> Self {
        Self { smoothing: 0.0, weights: None, ignore_index: Field::NO_CLASS }
    }
}

struct CrossEntropy {
    config: Config,
    /// The fewest scores that leave no target without one.
    classes_needed: usize,
    /// `target` is a row of the tokens that `input` is made of.
    is_language: bool,
}

/// What each place adds to each total.
struct Places<'g> {
    loss: Value<'g>,
    /// With no smoothing and no class weights.
    plain_loss: Value<'g>,
    weight: Value<'g>,
    correct: Value<'g>,
    count: Value<'g>,
}

impl GraphLoss for CrossEntropy {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { smoothing, ref weights, ignore_index } = config;
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            key = "smoothing",
            "{smoothing} is not in [0, 1]"
        );
        if let Some(weights) = weights {
            let valid = weights.iter().all(|weight| (0.0..f32::INFINITY).contains(weight));
            let usable = valid && weights.iter().any(|&weight| weight > 0.0);
            ensure!(usable, key = "weights", "weights must be 0 or more, and not all 0");
        }
        let target = data.field("target")?;
        let classes = target.classes.len();
        let has_its_tokens =
            |input: &Field| input.shape == target.shape && input.classes == target.classes;
        let is_language =
            classes > 0 && target.shape.len() == 1 && data.field("input").is_ok_and(has_its_tokens);
        let last_is_ignored =
            classes.checked_sub(1).is_some_and(|last| last as i64 == ignore_index);
        Ok(Self { config, is_language, classes_needed: classes - usize::from(last_is_ignored) })
    }

    fn objective(&self) -> Objective {
        let objective = Objective::new(Form::Graph).term("loss", 1.0, "weight");
        let objective = objective.metric("accuracy", "count", Better::WhenHigher);
        match self.is_language {
            true => objective.metric(Ratio::LOG_PERPLEXITY, "count", Better::WhenLower),
            false => objective,
        }
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = (graph.input("output")?, graph.input("target")?);
        self.check_output(&output.shape())?;
        let places = match target.dtype() {
            DType::Float32 => self.soft_targets(output, target)?,
            _ => self.class_targets(output, target.cast(DType::Int64)?)?,
        };
        graph.output("loss", places.loss.sum_all()?)?;
        graph.output("weight", places.weight.sum_all()?)?;
        graph.output("accuracy", places.correct.sum_all()?)?;
        graph.output("count", places.count.sum_all()?)?;
        if self.is_language {
            graph.output(Ratio::LOG_PERPLEXITY, places.plain_loss.sum_all()?)?;
        }
        graph.output("sample_loss", places.loss.sum_per_sample()?)
    }
}

impl CrossEntropy {
    fn check_output(&self, shape: &[usize]) -> Result<()> {
        let &[_, classes @ (2..), ..] = shape else {
            bail!(
                "`output` has shape {shape:?}, and cross-entropy needs scores for two classes or \
                 more; for regression, use mse"
            );
        };
        let needed = self.classes_needed;
        ensure!(classes >= needed, "`output` scores {classes} classes, and `target` has {needed}");
        let weights = self.config.weights.as_ref().map_or(classes, Vec::len);
        ensure!(weights == classes, key = "weights", "{weights} weights for {classes} classes");
        Ok(())
    }

    fn class_targets<'g>(&self, output: Value<'g>, target: Value<'g>) -> Result<Places<'g>> {
        let Config { smoothing, ref weights, ignore_index } = self.config;
        let predicted = output.argmax(1)?;
        same_shape(target, &predicted.shape(), "a class at each position")?;
        let mut counted = target.ne(Field::NO_CLASS)?;
        if ignore_index != Field::NO_CLASS {
            counted = counted.select(target.ne(ignore_index)?, 0)?;
        }
        let (class, count) = (counted.select(target, 0)?, counted.float()?);

        let weighted = self.weighted_log_probabilities(output)?;
        let mut score = weighted.gather(1, class.unsqueeze(1)?)?.squeeze(1)?;
        if smoothing > 0.0 {
            score = ((score * (1.0 - smoothing))? + (weighted.mean(&[1])? * smoothing))?;
        }
        let weight = match weights {
            Some(weights) => {
                (output.graph().constant(Tensor::vector(weights.clone()))?.take(0, class)? * count)?
            }
            None => count,
        };
        let correct = (predicted.eq(class)?.float()? * count)?;
        let likelihood = output.log_softmax(1)?.gather(1, class.unsqueeze(1)?)?.squeeze(1)?;
        let [loss, plain_loss] = [score, likelihood].map(|it| counted.select((-it)?, 0.0));
        Ok(Places { loss: loss?, plain_loss: plain_loss?, weight, correct, count })
    }

    fn soft_targets<'g>(&self, output: Value<'g>, target: Value<'g>) -> Result<Places<'g>> {
        same_shape(target, &output.shape(), "a probability for each class")?;
        let smoothing = self.config.smoothing;
        let mut wanted = target;
        if smoothing > 0.0 {
            wanted = ((target * (1.0 - smoothing))? + smoothing / output.size(1)? as f32)?;
        }
        let loss = (-(self.weighted_log_probabilities(output)? * wanted)?.sum(&[1])?)?;
        let correct = output.argmax(1)?.eq(target.argmax(1)?)?.float()?;
        // PyTorch divides by the number of places here, whatever the class weights are.
        let count = output.graph().scalar(loss.count() as f32)?;
        let plain_loss = (-(output.log_softmax(1)? * target)?.sum(&[1])?)?;
        Ok(Places { loss, plain_loss, weight: count, correct, count })
    }

    fn weighted_log_probabilities<'g>(&self, output: Value<'g>) -> Result<Value<'g>> {
        let log_probabilities = output.log_softmax(1)?;
        let Some(weights) = &self.config.weights else { return Ok(log_probabilities) };
        let mut along_classes = vec![1; output.shape().len()];
        along_classes[1] = weights.len();
        log_probabilities * output.graph().constant(Tensor::new(along_classes, weights.clone())?)
    }
}

fn same_shape(target: Value<'_>, shape: &[usize], meaning: &str) -> Result<()> {
    let found = target.tensor_type();
    ensure!(found.shape == shape, "`target` is {found}, and {meaning} would be {shape:?}");
    Ok(())
}

graph_loss!(CrossEntropy);
