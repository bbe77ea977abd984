//! The weights that `--checkpoint` asks for.

use trainer_base::ConfigError;
use trainer_base::text::printable;
use trainer_checkpoint::{RunView, WeightFiles};
use trainer_config::Config;

use crate::args::WeightsArgs;

pub struct Chosen {
    pub files: WeightFiles,
    pub step: u64,
}

pub fn choose(args: &WeightsArgs, config: &Config) -> Result<Chosen, ConfigError> {
    let (folder, which) = (RunView::new(&args.run, &config.limits), args.checkpoint.as_str());
    let refuse = |why: &dyn std::fmt::Display| ConfigError::new(args.run.display(), why);
    let summary = folder.summary().map_err(|error| refuse(&error))?.unwrap_or_default();
    if let ("last", Some(hash)) = (which, &summary.weights_sha256) {
        match folder.weights(hash).map_err(|error| refuse(&error))? {
            Some(files) => {
                tracing::info!("using the final weights, of step {}", summary.steps);
                return Ok(Chosen { files, step: summary.steps });
            }
            None => tracing::warn!("model.safetensors is changed or missing, and is ignored"),
        }
    }

    let checkpoints = folder.checkpoints();
    for entry in &checkpoints.named(which, &config.checkpoint.best)? {
        let shown = printable(&checkpoints.path(entry).to_string_lossy());
        match checkpoints.weights(entry).map_err(|error| refuse(&error))? {
            Some(files) => {
                tracing::info!("using the weights in {shown}");
                return Ok(Chosen { files, step: entry.step });
            }
            None => tracing::warn!("the weights in {shown} are damaged, and are ignored"),
        }
    }
    Err(checkpoints.lacking(which))
}
