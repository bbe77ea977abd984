//! The weights that `--checkpoint` asks for.

use std::path::Path;

use trainer_base::ConfigError;
use trainer_base::text::printable;
use trainer_checkpoint::{Entry, RunView, Series, WeightFiles};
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
    let entries = checkpoints.list().map_err(|error| refuse(&error))?;
    let series = match which {
        "best" => Some(Series::best(config.checkpoint.best.first().ok_or_else(|| {
            let advice = r#"train with checkpoint.best = ["loss"], or another metric"#;
            refuse(&format_args!("it kept no best checkpoint; {advice}"))
        })?)),
        other => other.strip_prefix("best-").map(Series::best),
    };
    let real = |path: &Path| which.contains('/').then(|| path.canonicalize().ok())?;
    let is_wanted = |entry: &&Entry| {
        // The latest state of a killed run may be in a checkpoint of any series.
        which == "last"
            || series.as_ref() == Some(&entry.series)
            || which.parse() == Ok(entry.step)
            || which == entry.name()
            || real(which.as_ref()).is_some_and(|it| real(&checkpoints.path(entry)) == Some(it))
    };
    for entry in entries.iter().filter(is_wanted) {
        let shown = printable(&checkpoints.path(entry).to_string_lossy());
        match checkpoints.weights(entry).map_err(|error| refuse(&error))? {
            Some(files) => {
                tracing::info!("using the weights in {shown}");
                return Ok(Chosen { files, step: entry.step });
            }
            None => tracing::warn!("the weights in {shown} are damaged, and are ignored"),
        }
    }
    let known = entries.iter().map(|entry| format!("there is {}", entry.name()));
    Err(refuse(&format_args!("it has no intact checkpoint `{which}`")).with_lines(known.take(20)))
}
