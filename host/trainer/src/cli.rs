use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use serde::{Deserialize, Serialize};
use trainer_base::limits::{RANKS, THREADS, Time};
use trainer_sandbox::Kind;
use trainer_scaffold::{Language, Template};

#[derive(Parser)]
#[command(version, about, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(
    after_help = "Exit status: 0 finished; 2 bad config, data, weights or plugin, found before \
                        training; 3 a fault that could not be recovered; 128 + the signal \
                        after a stop. The same command again resumes a run."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub train: Train,
}

#[derive(Subcommand)]
pub enum Command {
    /// Evaluate a run's weights, on its own evaluation set or on other labelled data
    Eval(Eval),
    /// Write what a run's model makes of some data, which needs no labels
    Predict(Predict),
    /// Write a run's weights, or those under one prefix, to a safetensors file
    Export(Export),
    /// Show what each rank and loader thread of a run is doing now
    Status(Status),
    /// Make the call that a fault struck once more, in one process
    Replay(Replay),
    /// List the driver, libraries and GPUs that are found, and check them
    Doctor(Doctor),
    /// Count the launches, bytes and memory of one step on a GPU, with or without one
    GpuPlan(GpuPlan),
    /// Write a starting config, for the carried digits or for your own data
    Init(Init),
    /// Make, build, check and look into plugins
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
    /// Tries one of NVIDIA's libraries.
    #[command(hide = true)]
    Probe { probe: String },
    /// Runs the doctor's checks, from one on.
    #[command(hide = true)]
    DoctorWorker { suite: String, first: usize },
}

#[derive(Args)]
pub struct Weights {
    /// The run folder
    pub run: PathBuf,
    /// Which weights: last, best, best-METRIC, a step's number or a checkpoint's name
    #[arg(long, value_name = "WHICH", default_value = "last")]
    pub checkpoint: String,
}

/// What `eval` and `predict` have in common.
#[derive(Args)]
pub struct Inference {
    #[command(flatten)]
    pub weights: Weights,
    /// A file or folder of the sort that the run read [default: its evaluation set]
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
pub struct Eval {
    #[command(flatten)]
    pub inference: Inference,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(after_help = INFERENCE_STATUS)]
pub struct Predict {
    #[command(flatten)]
    pub inference: Inference,
    /// The file to write [default: standard output]
    #[arg(long, value_name = "FILE", alias = "output")]
    pub out: Option<PathBuf>,
    /// [default: jsonl if the file's name ends in .jsonl, .ndjson or .json, and else csv]
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// Add the model's outputs, as they are
    #[arg(long)]
    pub raw: bool,
    /// Replace the file, if it is there
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Csv,
    Jsonl,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub weights: Weights,
    /// The file to write
    #[arg(long, value_name = "FILE", alias = "output")]
    pub out: PathBuf,
    /// Only the tensors of this module, such as encoder, with the prefix taken off their names
    #[arg(long, value_name = "NAME")]
    pub prefix: Option<String>,
    /// Replace the file, if it is there
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Args)]
pub struct Init {
    /// A CSV file, or a folder with a folder of images for each class [default: the carried digits]
    pub data: Option<PathBuf>,
    /// Data of the same sort, to evaluate on [default: a folder's own eval, val or test]
    #[arg(long, value_name = "PATH", requires = "data")]
    pub eval: Option<PathBuf>,
    /// The CSV column to predict [default: one named label, target or class, or else the last]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub label: Option<String>,
    /// A CSV column to leave out (repeatable)
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub ignore: Vec<String>,
    /// A CSV column that is a feature, though it looks like an identifier (repeatable)
    #[arg(long, value_name = "COLUMN", requires = "data")]
    pub keep: Vec<String>,
    /// The CSV's encoding, such as windows-1252 or gbk [default: UTF-8, or its byte-order mark's]
    #[arg(long, value_name = "LABEL", requires = "data")]
    pub encoding: Option<String>,
    /// What the CSV's label is [default: classes, unless it has fractions]
    #[arg(long, requires = "data", value_parser = ["classification", "regression"])]
    pub task: Option<String>,
}

#[derive(Subcommand)]
pub enum PluginCommand {
    /// Make a project that builds, passes its checks and trains as it is
    New {
        kind: Template,
        /// The plugin's name, and its folder's
        name: PathBuf,
        #[arg(long, value_enum, default_value_t = Language::Rust)]
        lang: Language,
    },
    /// Build a project into its plugins/NAME.wasm
    Build {
        /// The project, or a folder inside it
        #[arg(default_value = ".")]
        folder: PathBuf,
    },
    /// Run the conformance suite on a plugin
    Check(Check),
    /// Show a plugin's kinds, contract, hash, imports and config keys
    Inspect {
        /// A .wasm file, or a standard plugin's name
        file: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List the standard plugins, and those in some folders
    List {
        /// A folder of NAME.wasm plugins (repeatable)
        #[arg(long, value_name = "DIR")]
        plugins: Vec<PathBuf>,
        /// Print one JSON list, with each plugin's imports too
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
#[command(after_help = "Exit status: 0 every check passed; 2 it cannot be checked; 3 one failed.")]
pub struct Check {
    /// A .wasm file, or a standard plugin's name
    pub file: PathBuf,
    /// A config that uses the plugin, for its keys and data [default: a trainer.toml that does,
    /// here or above the file; or else synthetic data]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A folder with other plugins that the config names, beside the file's own (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    /// Override a config key, as in --set loss.margin=2 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Check only this kind, of a file that is several (repeatable)
    #[arg(long, value_parser = kind)]
    pub kind: Vec<Kind>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn kind(word: &str) -> Result<Kind, String> {
    let found = Kind::ALL.into_iter().find(|kind| kind.to_string() == word);
    found.ok_or_else(|| format!("the kinds are {}", Kind::ALL.map(|it| it.to_string()).join(", ")))
}

#[derive(Args)]
pub struct Status {
    /// The run folder
    pub run: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(
    after_help = "Exit status: 0 the call succeeded; 2 it cannot be made; 3 it failed again."
)]
pub struct Replay {
    /// The run folder
    pub run: PathBuf,
    /// The fault's number, as its report and its event give it
    #[arg(long, value_name = "N")]
    pub fault: u64,
    /// Where the plugins are, if they have moved or been mended (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Exit status: 0 all is well; 2 the device is not there; 3 a check failed.")]
pub struct Doctor {
    /// With cuda, check every operation, NCCL and training, and time the GPU
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// Draw the inputs of an earlier check again [default: fresh ones]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
    /// Run only these checks (repeatable)
    #[arg(long, value_enum, value_name = "PART")]
    pub only: Vec<DoctorPart>,
    /// How long one check may take
    #[arg(long, value_name = "TIME", default_value = "90s")]
    pub timeout: Time,
    /// Print a line of JSON for what is found, and one for each check
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum DoctorPart {
    Operations,
    Training,
    Peaks,
    Timings,
}

#[derive(Args)]
pub struct GpuPlan {
    /// The run's config
    #[arg(long, value_name = "FILE", default_value = crate::config::DEFAULT_FILE)]
    pub config: PathBuf,
    /// A folder of NAME.wasm plugins (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    /// Override a config key, as in --set train.precision=bf16 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Run the step on the first GPU, and list its costliest launches
    #[arg(long)]
    pub time: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Train {
    /// The run's config
    #[arg(long, value_name = "FILE", default_value = crate::config::DEFAULT_FILE)]
    pub config: PathBuf,
    /// A folder of NAME.wasm plugins; they replace standard ones of the same name (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    #[command(flatten)]
    pub compute: Compute,
    /// The run folder [default: runs/ and the config's name]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Override a config key, as in --set optimizer.lr=0.1 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Replace the run that is in the run folder
    #[arg(long)]
    pub overwrite: bool,
    /// Check everything and take one step, but leave the run folder as it is
    #[arg(long)]
    pub dry_run: bool,
    /// Write trace.json in the run folder, for ui.perfetto.dev
    #[arg(long, conflicts_with = "dry_run")]
    pub profile: bool,
    #[command(flatten)]
    pub machines: Machines,
}

#[derive(Args, Clone, Copy)]
pub struct Compute {
    /// How many share each batch here, such as one a GPU; the result is the same for any number
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(RANKS))]
    pub ranks: usize,
    /// Compute threads a rank [default: the cores, divided among the ranks]
    #[arg(long, value_name = "N", value_parser = up_to(THREADS))]
    pub threads: Option<usize>,
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// What a launcher has started on this machine.
    #[arg(skip)]
    pub tasks: crate::cluster::Tasks,
}

#[derive(Args)]
#[command(
    next_help_heading = "Several machines (a launcher such as srun or torchrun sets what it can)"
)]
pub struct Machines {
    /// How many start the job, each with its own --ranks
    #[arg(long, value_name = "N", env = "TRAINER_NODES", value_parser = up_to(RANKS))]
    pub nodes: Option<usize>,
    /// Which of them this is. Number 0 coordinates, and has the run folder
    #[arg(long, value_name = "I", env = "TRAINER_NODE_RANK")]
    pub node_rank: Option<usize>,
    /// Where number 0 listens
    #[arg(long, value_name = "HOST:PORT", env = "TRAINER_COORDINATOR")]
    pub coordinator: Option<String>,
    /// The fewest that may train [default: all to start with, and then 1]
    #[arg(long, value_name = "N", env = "TRAINER_MIN_NODES", value_parser = up_to(RANKS))]
    pub min_nodes: Option<usize>,
    /// A file with the job's secret [default: the variable TRAINER_SECRET itself]
    #[arg(long, value_name = "FILE", env = "TRAINER_SECRET_FILE")]
    pub secret_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

impl Train {
    pub fn out(&self) -> PathBuf {
        let named = || PathBuf::from("runs").join(self.config.file_stem().unwrap_or_default());
        self.out.clone().unwrap_or_else(named)
    }
}
