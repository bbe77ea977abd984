//! What the host needs to know of a dataset or a loss that runs in native Python. Samples and values
//! come from the host's Python workers, so nothing is imported until one is needed.

use trainer_sdk::Term;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct SetConfig {
    /// The folder of Python objects that `trainer.fit` has written.
    #[schemars(example = &"data")]
    path: String,
    /// Which of its datasets: `train` or `eval`.
    #[schemars(example = &"train")]
    set: String,
}

impl SetConfig {
    fn file(&self) -> String {
        files::join(&self.path, &format!("{}.json", self.set))
    }
}

struct PythonDataset {
    set: String,
    description: Description,
}

impl Dataset for PythonDataset {
    type Config = SetConfig;

    fn open(config: SetConfig, _role: &Role) -> Result<Self> {
        let description = serde_json::from_slice(&files::read(&config.file())?);
        let description = description.map_err(|error| Error::from(error).at(config.file()))?;
        Ok(Self { set: config.set, description })
    }

    fn describe(&self) -> Result<Description> {
        Ok(self.description.clone())
    }

    fn get(&self, _index: u64) -> Result<Sample> {
        bail!("its samples come from Python workers, a micro-batch at a time")
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("{}[{index}]", self.set))
    }
}

#[derive(Deserialize, JsonSchema)]
struct LossConfig {
    /// The folder of Python objects that `trainer.fit` has written.
    #[schemars(example = &"data")]
    #[expect(dead_code, reason = "the host reads it")]
    path: String,
}

struct PythonLoss;

impl SandboxLoss for PythonLoss {
    type Config = LossConfig;

    fn open(_config: LossConfig, _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn objective(&self) -> Objective {
        Objective::new(Form::Sandbox).term("loss", 1.0, Term::WHOLE_BATCH)
    }

    fn compute(&self, _batch: &Batch, _want_gradients: bool) -> Result<LossValue> {
        bail!("its values come from a Python worker")
    }
}

dataset!(PythonDataset);
sandbox_loss!(PythonLoss);
