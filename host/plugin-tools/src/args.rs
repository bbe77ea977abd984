//! The arguments of `trainer plugin`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use trainer_sandbox::Kind;

use crate::scaffold::{Language, Template};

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
pub struct CheckArgs {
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
    /// Check only this kind, in a file with several (repeatable)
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
