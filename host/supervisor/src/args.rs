//! The arguments of a training run.

use std::path::{Path, PathBuf};

use clap::Args;
use trainer_base::limits::RANKS;
use trainer_config::DEFAULT_FILE;
use trainer_setup::{Compute, up_to};

#[derive(Args)]
pub struct TrainArgs {
    /// The run's config [default: trainer.toml, or that of --from]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Go on from this run's checkpoint, optimizer and position, with the changes of --set
    #[arg(long, value_name = "RUN", requires = "out")]
    pub from: Option<PathBuf>,
    /// Which checkpoint of --from: last, best, best-METRIC, a step's number or a name [default:
    /// last]
    #[arg(long, value_name = "WHICH", requires = "from")]
    pub checkpoint: Option<String>,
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
    /// Check everything and take one step, without changing the run folder
    #[arg(long)]
    pub dry_run: bool,
    /// Write trace.json in the run folder, for ui.perfetto.dev
    #[arg(long, conflicts_with = "dry_run")]
    pub profile: bool,
    #[command(flatten)]
    pub machines: MachinesArgs,
}

impl TrainArgs {
    pub fn config(&self) -> &Path {
        self.config.as_deref().unwrap_or(DEFAULT_FILE.as_ref())
    }
    pub fn out(&self) -> PathBuf {
        let named = || PathBuf::from("runs").join(self.config().file_stem().unwrap_or_default());
        self.out.clone().unwrap_or_else(named)
    }
}

#[derive(Args, Default)]
#[command(
    next_help_heading = "Several machines (a launcher such as srun or torchrun sets what it can)"
)]
pub struct MachinesArgs {
    /// Machines at the start of the job, each with its own --ranks
    #[arg(long, value_name = "N", env = "TRAINER_NODES", value_parser = up_to(RANKS))]
    pub nodes: Option<usize>,
    /// This machine's number. Machine 0 is the coordinator, and has the run folder
    #[arg(long, value_name = "I", env = "TRAINER_NODE_RANK")]
    pub node_rank: Option<usize>,
    /// The address that machine 0 listens on
    #[arg(long, value_name = "HOST:PORT", env = "TRAINER_COORDINATOR")]
    pub coordinator: Option<String>,
    /// The fewest machines that may train [default: all at the start, then 1]
    #[arg(long, value_name = "N", env = "TRAINER_MIN_NODES", value_parser = up_to(RANKS))]
    pub min_nodes: Option<usize>,
    /// A file with the job's secret [default: the variable TRAINER_SECRET itself]
    #[arg(long, value_name = "FILE", env = "TRAINER_SECRET_FILE")]
    pub secret_file: Option<PathBuf>,
}
