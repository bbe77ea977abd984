//! The arguments of `replay`, `doctor` and `gpu-plan`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use trainer_base::limits::{RANKS, Time};
use trainer_config::DEFAULT_FILE;
use trainer_setup::{Device, up_to};

#[derive(Args)]
#[command(
    after_help = "Exit status: 0 the call succeeded; 2 it cannot be replayed; 3 it failed again."
)]
pub struct ReplayArgs {
    /// The run folder
    pub run: PathBuf,
    /// The fault's number, as its report and its event give it
    #[arg(long, value_name = "N")]
    pub fault: u64,
    /// Where the plugins are, if they have moved or been fixed (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Exit status: 0 all is well; 2 the device is not there; 3 a check failed.")]
pub struct DoctorArgs {
    /// With cuda, check every operation, NCCL and training, and time the GPU
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// Reuse the random inputs of an earlier check [default: new ones]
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
pub struct GpuPlanArgs {
    /// The run's config
    #[arg(long, value_name = "FILE", default_value = DEFAULT_FILE)]
    pub config: PathBuf,
    /// A folder of NAME.wasm plugins (repeatable)
    #[arg(long, value_name = "DIR")]
    pub plugins: Vec<PathBuf>,
    /// Override a config key, as in --set train.precision=bf16 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Plan for so many GPUs in all, which may shard
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(RANKS), conflicts_with = "time")]
    pub ranks: usize,
    /// Run the step on the first GPU, and list its costliest launches
    #[arg(long)]
    pub time: bool,
    /// Print, as JSON, the engine that cuDNN chooses for each convolution and attention on the GPU that
    /// this file describes in cuDNN's format. It needs cuDNN, and no GPU
    #[arg(long, value_name = "FILE", conflicts_with = "time")]
    pub cudnn: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}
