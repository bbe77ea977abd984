//! The arguments of `eval`, `predict`, `export` and `compare`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use trainer_setup::Compute;

#[derive(Args)]
pub struct WeightsArgs {
    /// The run folder
    pub run: PathBuf,
    /// Which weights: last, best, best-METRIC, a step's number or a checkpoint's name
    #[arg(long, value_name = "WHICH", default_value = "last")]
    pub checkpoint: String,
}

/// What `eval` and `predict` have in common.
#[derive(Args)]
pub struct InferenceArgs {
    #[command(flatten)]
    pub weights: WeightsArgs,
    /// A file or folder in the format that the run read [default: its evaluation set]
    #[arg(long, value_name = "PATH")]
    pub input: Option<PathBuf>,
    /// Where the plugins are, if they have moved (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    /// Override a key of the run's config, as in --set data.eval.delimiter=";" (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    #[command(flatten)]
    pub compute: Compute,
}

const INFERENCE_STATUS: &str = "Exit status: 0 done; 2 bad run, input or plugin; 3 a fault.";

#[derive(Args)]
#[command(after_help = INFERENCE_STATUS)]
pub struct EvalArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(after_help = INFERENCE_STATUS)]
pub struct PredictArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// The file to write [default: standard output]
    #[arg(long, value_name = "FILE", alias = "output")]
    pub out: Option<PathBuf>,
    /// [default: jsonl if the file's name ends in .jsonl, .ndjson or .json, and else csv]
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// Add the model's raw outputs
    #[arg(long)]
    pub raw: bool,
    /// Replace the file if it exists
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Csv,
    Jsonl,
}

#[derive(Args)]
pub struct ExportArgs {
    #[command(flatten)]
    pub weights: WeightsArgs,
    /// The file to write, or for hf and peft the folder
    #[arg(long, value_name = "PATH", alias = "output")]
    pub out: PathBuf,
    #[arg(long, value_enum, default_value = "safetensors")]
    pub format: ExportFormat,
    /// Only the tensors of this module, such as encoder, with the prefix removed from their names
    #[arg(long, value_name = "NAME")]
    pub prefix: Option<String>,
    /// Replace the file if it exists
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ExportFormat {
    /// One file, with the tensors as the run has them
    Safetensors,
    /// A folder that transformers' from_pretrained opens, with any LoRA merged
    Hf,
    /// A folder with the LoRA adapter, which PeftModel opens
    Peft,
}

#[derive(Args)]
pub struct CompareArgs {
    /// The run folders
    #[arg(required = true, value_name = "RUN")]
    pub runs: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Also write a page that overlays their curves
    #[arg(long, value_name = "FILE.html")]
    pub out: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long, requires = "out")]
    pub overwrite: bool,
}
