//! How many threads a rank gets, where the user does not say.

use rustix::thread::sched_getaffinity;

use crate::cli::Compute;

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

    /// Loaders share their cores with the compute threads, and too many only interrupt those.
    pub fn default_loader_threads(&self) -> usize {
        (self.cores_a_rank() / 2).clamp(1, 8)
    }
}
