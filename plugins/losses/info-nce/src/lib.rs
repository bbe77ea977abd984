//! InfoNCE on cosine similarities. Every other sample of the whole batch is a negative.

use trainer_sdk::Term;
use trainer_sdk::graph::op::Reduce;
use trainer_sdk::prelude::*;

/// A similarity that gets no weight. Minus infinity would give NaN when it is multiplied by 0.
const MASKED: f32 = -1e9;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct InfoNce {
    /// What similarities are divided by.
    temperature: f32,
    /// The output or field that holds each sample's match. By default `output.positive`, if the
    /// model gives it; otherwise the other samples of the same class are the matches.
    positive: Option<String>,
    /// Also finds each match's sample, and averages the two losses, as CLIP does.
    symmetric: bool,
}

impl Default for InfoNce {
    fn default() -> Self {
        Self { temperature: 0.05, positive: None, symmetric: false }
    }
}

impl GraphLoss for InfoNce {
    type Config = Self;

    // A sample with no class is still a negative.
    const DEPENDS_ON: &[Dependence] = &[Dependence::Unlabelled];

    fn open(config: Self, _data: &Description) -> Result<Self> {
        ensure!(config.temperature >= 1e-6, key = "temperature", "it must be at least 1e-6");
        Ok(config)
    }

    fn objective(&self) -> Objective {
        Objective::new(Form::Graph).term("loss", 1.0, Term::WHOLE_BATCH)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let anchors = unit_rows(graph, "output")?;
        let name = self.positive.as_deref().unwrap_or("output.positive");
        let (losses, count) = match self.positive.is_some() || graph.has_input(name) {
            true => self.of_pairs(anchors, unit_rows(graph, name)?)?,
            false => self.of_classes(anchors)?,
        };
        graph.output("loss", (losses.sum_all()? / count)?)?;
        graph.output("sample_loss", losses)
    }
}

impl InfoNce {
    /// Each sample's loss, and how many count.
    fn of_pairs<'g>(
        &self,
        anchors: Value<'g>,
        matches: Value<'g>,
    ) -> Result<(Value<'g>, Value<'g>)> {
        let (own, theirs) = (anchors.shape(), matches.shape());
        ensure!(own == theirs, "`output` is {own:?}, and its matches are {theirs:?}");
        let (scores, places) =
            ((anchors.linear(matches, None)? / self.temperature)?, places(anchors)?);
        let loss = |scores: Value<'g>| {
            -scores.log_softmax(1)?.gather(1, places.unsqueeze(1)?)?.squeeze(1)?
        };
        let losses = match self.symmetric {
            true => ((loss(scores)? + loss(scores.transpose(0, 1)?))? / 2.0)?,
            false => loss(scores)?,
        };
        Ok((losses, anchors.graph().scalar(own[0] as f32)?))
    }

    /// The supervised contrastive loss. A sample that is alone in its class is only a negative.
    fn of_classes<'g>(&self, anchors: Value<'g>) -> Result<(Value<'g>, Value<'g>)> {
        let is_class = |it: &Value| it.dtype() == DType::Int64 && it.shape().len() == 1;
        let Some(classes) = anchors.graph().input("target").ok().filter(is_class) else {
            bail!("it needs each sample's match as `output.positive`, or its class as `target`");
        };
        let places = places(anchors)?;
        let is_other = places.unsqueeze(1)?.ne(places)?;
        let is_alike = (classes.unsqueeze(1)?.eq(classes)?.float()? * classes.ge(0)?.float())?;
        let matches = is_other.select(is_alike, 0.0)?;
        let scores =
            is_other.select((anchors.linear(anchors, None)? / self.temperature)?, MASKED)?;
        let counts = matches.sum(&[1])?;
        let losses = ((-(scores.log_softmax(1)? * matches)?.sum(&[1])?)? / counts.maximum(1.0))?;
        Ok((losses, counts.minimum(1.0)?.sum_all()?.maximum(1.0)?))
    }
}

fn places(rows: Value<'_>) -> Result<Value<'_>> {
    rows.graph().constant(Tensor::vector((0..rows.size(0)? as i64).collect()))
}

/// As `F.normalize`.
fn unit_rows<'g>(graph: &'g Graph, name: &str) -> Result<Value<'g>> {
    let rows = graph.input(name)?.float()?;
    ensure!(rows.shape().len() == 2, "`{name}` is {:?}, not [batch, features]", rows.shape());
    rows / (rows * rows)?.reduce(Reduce::Sum, &[1], true)?.maximum(1e-24)?.sqrt()
}

graph_loss!(InfoNce);
