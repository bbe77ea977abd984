//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use clap_complete::Shell;
use trainer_diagnostics::{DoctorArgs, GpuPlanArgs, ReplayArgs};
use trainer_fit::FitCommand;
use trainer_inference::{CompareArgs, EvalArgs, ExportArgs, PredictArgs};
use trainer_plugin_tools::PluginCommand;
use trainer_supervisor::TrainArgs;

#[derive(Parser)]
#[command(version, about, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(
    after_help = "Exit status: 0 finished; 2 bad config, data, weights or plugin, found before \
                  training; 3 a fault that could not be recovered; 128 + the signal after a stop. \
                  Run the same command again to resume."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub train: TrainArgs,
    /// Let the config or run folder run native Python, which no sandbox limits
    #[arg(long, global = true, help_heading = None)]
    pub allow_python: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Evaluate a run's weights, on its own evaluation set or on other labelled data
    Eval(EvalArgs),
    /// Write a run's predictions for some data, which needs no labels
    Predict(PredictArgs),
    /// Write a run's weights as a safetensors file, or as a folder for transformers or PEFT
    Export(ExportArgs),
    /// Show the keys that differ among runs, and their best and last metrics
    Compare(CompareArgs),
    /// Show what each rank and loader thread of a run is doing now
    Status(StatusArgs),
    /// Repeat the call that caused a fault, in one process
    Replay(ReplayArgs),
    /// List the driver, libraries and GPUs that are found, and check them
    Doctor(DoctorArgs),
    /// Count the launches, bytes and memory of one step on a GPU, with or without one
    GpuPlan(GpuPlanArgs),
    /// Write a starting config, for the bundled digits or for your own data
    Init(InitArgs),
    /// Create, build, check and inspect plugins
    #[command(subcommand)]
    Plugin(PluginCommand),
    /// List the keys of the config, each with its type, default and meaning
    Keys {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the completions for a shell
    Completions { shell: Shell },
    /// Started by a supervisor, which speaks to it on standard input.
    #[command(hide = true)]
    Rank {
        /// For people who read the process list.
        number: usize,
    },
    /// Serves the Python package.
    #[command(hide = true, subcommand)]
    Fit(FitCommand),
    /// Tries one of NVIDIA's libraries.
    #[command(hide = true)]
    Probe { probe: String },
    /// Runs the doctor's checks, from one on.
    #[command(hide = true)]
    DoctorWorker { suite: String, first: usize },
}

#[derive(Args)]
pub struct InitArgs {
    /// A CSV, JSON Lines or Parquet file, or a folder with a folder of images for each class
    /// [default: the bundled digits]
    pub data: Option<PathBuf>,
    /// Data in the same format, to evaluate on [default: a folder's eval, val or test, or a
    /// holdout]
    #[arg(long, value_name = "PATH", requires = "data")]
    pub eval: Option<PathBuf>,
    /// The column to predict [default: one named label, target or class, or else the last]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub label: Option<String>,
    /// A column of text to learn from, in place of the other columns (twice for a pair)
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub text: Vec<String>,
    /// A column to ignore (repeatable)
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub ignore: Vec<String>,
    /// A column that is a feature, though it looks like an identifier (repeatable)
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub keep: Vec<String>,
    /// The file's encoding, such as windows-1252 or gbk [default: UTF-8, or its byte-order mark's]
    #[arg(long, value_name = "LABEL", requires = "data")]
    pub encoding: Option<String>,
    /// The task for the label [default: classification, unless it looks like a quantity]
    #[arg(long, requires = "data", value_parser = ["classification", "regression"])]
    pub task: Option<String>,
    /// For images: fine-tune a ResNet-18 that was trained on ImageNet
    #[arg(long, requires = "data")]
    pub pretrained: bool,
}

#[derive(Args)]
pub struct StatusArgs {
    /// The run folder
    pub run: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}
