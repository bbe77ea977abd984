//! Checks for process limits that are too low for a run. The thresholds are about the least that
//! could work.

use std::io;

use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use trainer_base::ConfigError;
use trainer_base::limits::Size;
use trainer_executor::Hardware;
use trainer_sandbox::ROOM_TO_GROW;

use crate::compute::Compute;
use crate::preflight::Run;

/// What the supervisor maps, and what it writes to, before any data or model.
const LEAST_ADDRESS_SPACE: u64 = 256 << 20;
const LEAST_DATA: u64 = 48 << 20;
const SUPERVISOR_THREADS: u64 = 10;
/// Besides those that compute and load.
const RANK_THREADS: u64 = 5;
/// For a run of one rank.
const LEAST_FILES: u64 = 36;

/// Before anything is allocated or started. Each rank and each machine takes descriptors, so their
/// limit is raised as far as it goes.
pub fn check_least() -> Result<(), ConfigError> {
    let files = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    if let Some(most) = files.filter(|&most| most < LEAST_FILES) {
        let why =
            format_args!("it allows {most} open files, and a run needs {LEAST_FILES} or more");
        return Err(ConfigError::new("ulimit -n", why));
    }
    check_memory(0, 3)?;
    check_threads(SUPERVISOR_THREADS + RANK_THREADS + 2)
}

pub fn check(run: &Run, compute: &Compute) -> Result<(), ConfigError> {
    let (arena, kernels) = match run.run_spec.hardware {
        Hardware::Cpu => (run.memory.frozen + run.memory.activations, compute.threads()),
        Hardware::Cuda(_) => (0, 1),
    };
    let plugins = run.sources.iter().map(|set| 1 + set.transforms.len()).sum::<usize>();
    check_memory(
        (run.state_layout.bytes + arena) as u64,
        (plugins * run.run_spec.loader_threads) as u64,
    )?;
    let each = RANK_THREADS + (kernels + run.run_spec.loader_threads) as u64;
    check_threads(SUPERVISOR_THREADS + compute.ranks as u64 * each)
}

/// The user's other processes count toward `ulimit -u` too.
pub fn no_thread(error: &io::Error) -> ConfigError {
    let limit = getrlimit(Resource::Nproc).current;
    ConfigError::new("cannot start a thread", error)
        .with_lines(limit.map(|most| format!("ulimit -u allows this user {most} threads in all.")))
}

/// `instances` are those of plugins that one process has open at once.
fn check_memory(model_bytes: u64, instances: u64) -> Result<(), ConfigError> {
    let mapped = LEAST_ADDRESS_SPACE + instances * ROOM_TO_GROW;
    let limits = [("-v", Resource::As, mapped), ("-d", Resource::Data, LEAST_DATA)];
    for (flag, resource, least) in limits {
        let needed = least + model_bytes;
        if let Some(most) = getrlimit(resource).current.filter(|&most| most < needed) {
            let [most, needed] = [most, needed].map(|bytes| Size(bytes >> 20 << 20));
            let why = format_args!("it allows a process {most}, and this run needs over {needed}");
            return Err(ConfigError::new(format_args!("ulimit {flag}"), why));
        }
    }
    Ok(())
}

fn check_threads(needed: u64) -> Result<(), ConfigError> {
    // The kernel does not enforce it for root.
    match getrlimit(Resource::Nproc).current.filter(|_| !geteuid().is_root()) {
        Some(most) if most < needed => {
            let why = format_args!("it allows {most} threads, and this run needs {needed} or more");
            Err(ConfigError::new("ulimit -u", why))
        }
        _ => Ok(()),
    }
}
