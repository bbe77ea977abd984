//! A PyTorch model and its loss, from the folder that `trainer.capture` writes.
//!
//! That holds the contract's own operations, with formulas in place of the sizes that vary. Each
//! `build` picks the graph whose guards hold for a micro-batch, and fills its sizes in.

mod copies;
mod file;
mod sizes;
mod trace;
mod variables;

use trainer_sdk::prelude::*;

use crate::file::Capture;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("reads_moving_averages" = true))]
struct ModelConfig {
    /// The folder that `trainer.capture` or `trainer.fit` has written.
    #[schemars(example = &"net")]
    path: String,
    /// Submodules that are untrained copies of trained ones, and are meant to stay fixed.
    #[serde(default)]
    fixed_copies: Vec<String>,
    #[serde(default)]
    #[schemars(skip)]
    moving_averages: Vec<serde_json::Value>,
}

#[derive(Deserialize, JsonSchema)]
struct LossConfig {
    /// The folder that `trainer.capture` or `trainer.fit` has written.
    #[schemars(example = &"net")]
    path: String,
}

struct TorchModel(Capture);

impl Model for TorchModel {
    type Config = ModelConfig;

    // It does whatever the user's model does.
    const DEPENDS_ON: &[Dependence] =
        &[Dependence::Randomness, Dependence::Batch, Dependence::Padding, Dependence::Target];

    fn open(config: ModelConfig, _data: &Description) -> Result<Self> {
        let capture = Capture::read(&config.path)?;
        copies::check(&capture, &config.moving_averages, &config.fixed_copies)?;
        Ok(Self(capture))
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let Self(capture) = self;
        variables::declare(capture, graph)?;
        let traces = if graph.is_training() { &capture.train } else { &capture.evaluate };
        trace::build_first(capture, traces.iter(), graph)
    }
}

struct TorchLoss(Capture);

impl GraphLoss for TorchLoss {
    type Config = LossConfig;

    fn open(config: LossConfig, _data: &Description) -> Result<Self> {
        let capture = Capture::read(&config.path)?;
        ensure!(!capture.terms.is_empty(), key = "path", "it was captured without a loss");
        Ok(Self(capture))
    }

    fn objective(&self) -> Objective {
        let add =
            |objective: Objective, (name, per): &(String, String)| objective.term(name, 1.0, per);
        self.0.terms.iter().fold(Objective::new(Form::Graph), add)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        // Each of the model's graphs gives the loss its inputs under names of their own.
        let losses = self.0.losses.iter().filter(|it| it.has_all_inputs(graph));
        trace::build_first(&self.0, losses, graph)
    }
}

model!(TorchModel);
graph_loss!(TorchLoss);
