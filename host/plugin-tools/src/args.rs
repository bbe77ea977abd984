//! The arguments of `trainer plugin`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use trainer_core::Mode;
use trainer_packaging::{Language, Template};
use trainer_sandbox::Kind;

#[derive(Subcommand)]
pub enum PluginCommand {
    /// Create a project that builds, passes its checks and trains without changes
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
    Check(CheckArgs),
    /// Call a plugin once, and write what it gives
    Call(CallArgs),
    /// Show a plugin's version, kinds, contract, hash, imports and config keys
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

/// A plugin, and the config to try it in.
#[derive(Args)]
pub struct TrialArgs {
    /// A .wasm file, or a standard plugin's name
    pub file: PathBuf,
    /// A config that uses the plugin, for its keys and data [default: a trainer.toml that does,
    /// here or above the file; or else synthetic data]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A folder with other plugins that the config names, besides the file's own (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    /// Override a config key, as in --set loss.margin=2 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Args)]
#[command(after_help = "Exit status: 0 every check passed; 2 it cannot be checked; 3 one failed.")]
pub struct CheckArgs {
    #[command(flatten)]
    pub trial: TrialArgs,
    /// Check only this kind, in a file with several (repeatable)
    #[arg(long, value_parser = kind)]
    pub kind: Vec<Kind>,
    /// Try every sample, class, epoch and step, however long that takes [default: for a few seconds]
    #[arg(long)]
    pub all: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(after_help = "Exit status: 0 it is written; 2 bad input; 3 the call failed.")]
pub struct CallArgs {
    #[command(flatten)]
    pub trial: TrialArgs,
    /// The kind to call, in a file with several
    #[arg(long, value_parser = kind)]
    pub kind: Option<Kind>,
    /// Which of the config's tables for it, as in data.eval.transforms.0 [default: the first]
    #[arg(long, value_name = "KEY")]
    pub table: Option<String>,
    /// The samples of the micro-batch, as in 0,7,42 [default: the first four]
    #[arg(long, value_name = "INDICES", value_delimiter = ',')]
    pub samples: Vec<u64>,
    /// A .npz or .json file of named tensors, to take as the micro-batch
    #[arg(long, value_name = "FILE", conflicts_with = "samples")]
    pub tensors: Option<PathBuf>,
    /// The epoch, from 0, of a sampler's batches and of transforms' random draws
    #[arg(long, default_value_t = 0)]
    pub epoch: u64,
    /// How a model runs: train, evaluate or predict [default: evaluate, and for a loss train]
    #[arg(long, value_parser = mode)]
    pub mode: Option<Mode>,
    /// A .json or .npz file, or for samples a .png [default: JSON on standard output]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    pub overwrite: bool,
    /// Repeat the call for two seconds, and show the time by function inside the plugin
    #[arg(long)]
    pub profile: bool,
}

fn mode(word: &str) -> Result<Mode, &'static str> {
    match word {
        "train" => Ok(Mode::Train),
        "evaluate" => Ok(Mode::Evaluate),
        "predict" => Ok(Mode::Predict),
        _ => Err("the modes are train, evaluate and predict"),
    }
}

fn kind(word: &str) -> Result<Kind, String> {
    let found = Kind::ALL.into_iter().find(|kind| kind.to_string() == word);
    found.ok_or_else(|| format!("the kinds are {}", Kind::ALL.map(|it| it.to_string()).join(", ")))
}
