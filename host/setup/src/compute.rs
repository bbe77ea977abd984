//! Where a command computes: its device, ranks and threads.

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use rustix::thread::sched_getaffinity;
use trainer_base::limits::{RANKS, THREADS};
use trainer_executor::Hardware;

#[derive(Args, Clone, Copy)]
pub struct Compute {
    /// Ranks on this machine, such as one per GPU; the result is the same for any number
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(RANKS))]
    pub ranks: usize,
    /// CPU compute threads per rank [default: the cores, divided among the ranks]
    #[arg(long, value_name = "N", value_parser = up_to(THREADS))]
    pub threads: Option<usize>,
    /// The device to compute on
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// What a launcher has started on this machine.
    #[arg(skip)]
    pub tasks: Tasks,
}

impl Compute {
    fn cores_a_rank(&self) -> usize {
        // A launcher may have given this task its own cores already, or all of them to each task.
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: it only reads a number.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
        // Fewer than it may run on means a CPU quota, which is the container's and not the task's.
        let has_quota = sched_getaffinity(None).is_ok_and(|cores| allowed < cores.count() as usize);
        let shared = if has_quota { allowed } else { online };
        (allowed.min(shared / self.tasks.count) / self.ranks).max(1)
    }

    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(|| self.cores_a_rank())
    }

    /// On the CPU, loaders share their cores with the compute threads, and too many only interrupt
    /// those. Beside a GPU they need leave only one, for the thread that launches its kernels.
    pub fn default_loader_threads(&self, hardware: &Hardware) -> usize {
        match hardware.gpus() {
            None => (self.cores_a_rank() / 2).clamp(1, 8),
            Some(_) => (self.cores_a_rank() - 1).clamp(1, 64),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

pub fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

/// The tasks that share this machine's cores and GPUs.
#[derive(Clone, Copy)]
pub struct Tasks {
    pub count: usize,
    pub own: usize,
    /// Each has been given GPUs that the others do not see.
    pub has_own_gpus: bool,
}

impl Tasks {
    /// Those that see the same GPUs, and this one's place among them.
    pub fn sharing_gpus(self) -> (usize, usize) {
        if self.has_own_gpus { (1, 0) } else { (self.count, self.own) }
    }
}

impl Default for Tasks {
    fn default() -> Self {
        Self { count: 1, own: 0, has_own_gpus: false }
    }
}
