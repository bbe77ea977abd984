//! A classifier of vectors, images or padded sequences, which also tags each token of a sequence.

use trainer_sdk::prelude::*;

use self::Mistake::*;

const WIDTH: usize = 8;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// Dropout acts in every mode, as `F.dropout` does without `training=`.
    DropoutInEvaluation,
    /// Dropout is off in evaluation only, so it acts in prediction.
    DropoutInPrediction,
    /// A little noise on the features, meant for training, is added in every mode.
    NoiseInEvaluation,
    /// The features are centred over the batch axis, not the feature axis.
    CentresOverBatch,
    /// `view` stands in for `transpose`, which mixes the samples.
    ViewForTranspose,
    /// `squeeze()` takes the batch axis off a batch of one.
    SqueezesBatchOfOne,
    /// The sum over tokens takes in the padding.
    PoolsPadding,
    /// Padding is zeroed before a maximum, which it wins where all else is negative.
    MaxOfZeroedPadding,
    /// The masked sum over tokens is divided by the padded length.
    DividesByPaddedLength,
    /// The margin on the target's logit applies whenever there is a target.
    MarginInEvaluation,
    /// It reads `target` in every mode, though only training uses it.
    NeedsTarget,
    /// There is no activation between the two linear layers.
    NoActivation,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    mistake: Option<Mistake>,
}

pub struct Classifier {
    mistake: Option<Mistake>,
    classes: usize,
    /// The size of the vocabulary, or 0 if `input` is not tokens.
    words: usize,
    is_tagger: bool,
}

impl Model for Classifier {
    type Config = Config;

    fn open(Config { mistake }: Config, data: &Description) -> Result<Self> {
        let (input, target) = (data.field("input")?, data.field("target")?);
        let (words, classes) = (input.classes.len(), target.classes.len());
        ensure!(words == 0 || input.shape.len() == 1, "tokens must have one axis");
        let is_tagger = words > 0 && target.shape == input.shape;
        let fits = classes > 0 && (is_tagger || target.shape.is_empty());
        ensure!(fits, "`target` must hold one class a sample or a token");
        Ok(Self { mistake, classes, words, is_tagger })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let x = match self.words {
            0 => graph.input("input")?.float()?.flatten()?,
            _ => self.embed(graph)?,
        };
        let x = self.regularise(self.hidden(x)?)?;
        let mut logits = nn::linear(x, "head", self.classes)?;

        // An additive margin, as in CosFace.
        let has_margin =
            graph.is_training() || self.makes(MarginInEvaluation) && graph.has_input("target");
        if has_margin || self.makes(NeedsTarget) {
            let margin = if has_margin { 0.2 } else { 0.0 };
            logits = (logits - (graph.input("target")?.one_hot(self.classes)? * margin))?;
        }
        if self.is_tagger {
            logits = logits.transpose(1, 2)?;
        }
        if self.makes(SqueezesBatchOfOne) && logits.size(0)? == 1 {
            logits = logits.squeeze(0)?;
        }
        graph.output("output", logits)
    }
}

impl Classifier {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    /// The mean of a sequence's embeddings. A tagger adds it to each token's own.
    fn embed<'g>(&self, graph: &'g Graph) -> Result<Value<'g>> {
        let tokens = graph.input("input")?;
        let (batch, padded) = (tokens.size(0)?, tokens.size(1)?);
        let whole = graph.full(&[batch, 1], padded as f32)?;
        let lengths = graph.input("input.lengths").map_or(Ok(whole), Value::float)?;
        let positions =
            graph.constant(Tensor::vector((0..padded).map(|it| it as f32).collect()))?;
        let mask = positions.lt(if self.makes(PoolsPadding) { whole } else { lengths })?;

        let x = nn::embedding(tokens.maximum(0)?, "embedding", self.words, WIDTH)?;
        let masked = (x * mask.float()?.unsqueeze(2))?;
        let sum = if self.makes(MaxOfZeroedPadding) { masked.max(&[1]) } else { masked.sum(&[1]) }?;
        let count = if self.makes(DividesByPaddedLength) { whole } else { lengths };
        let mean = (sum / count.maximum(1))?;
        if self.is_tagger { x + mean.unsqueeze(1) } else { Ok(mean) }
    }

    fn hidden<'g>(&self, x: Value<'g>) -> Result<Value<'g>> {
        let mut x = nn::linear(x, "hidden", WIDTH)?;
        if self.makes(ViewForTranspose) {
            x = x.transpose(0, -1)?.reshape(&x.shape())?;
        }
        let axis = if self.makes(CentresOverBatch) { 0 } else { -1 };
        let x = (x - x.mean(&[axis])?.unsqueeze(axis))?;
        if self.makes(NoActivation) { Ok(x) } else { x.relu() }
    }

    fn regularise<'g>(&self, mut x: Value<'g>) -> Result<Value<'g>> {
        let graph = x.graph();
        if graph.is_training() || self.makes(NoiseInEvaluation) {
            x = (x + (graph.normal(&x.shape())? * 1e-3))?;
        }
        match (self.mistake, graph.mode()) {
            (Some(DropoutInEvaluation), _) | (Some(DropoutInPrediction), Mode::Predict) => {
                x.dropout(0.1)
            }
            _ => nn::dropout(x, 0.1),
        }
    }
}
