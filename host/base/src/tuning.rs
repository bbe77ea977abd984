//! Settings of the allocator and the scheduler that suit training. They change no result.

/// Makes the allocator keep freed memory. A loader frees megabytes with each batch, and getting
/// them back from the kernel would cost a quarter of its time.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 256 << 20)]
    {
        // SAFETY: it only changes the allocator's settings, under its own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// The allocator reserves 64 MiB for each thread's arena, which `ulimit -v` counts.
pub fn spare_address_space() {
    #[cfg(target_env = "gnu")]
    if let Some(most) = rustix::process::getrlimit(rustix::process::Resource::As).current {
        // SAFETY: it only changes the allocator's settings, under its own lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, (most >> 30).clamp(1, 64) as i32) };
    }
}

/// With `SCHED_BATCH`, a waking thread does not preempt one in the middle of a kernel, which all
/// the others wait for. Threads and ranks inherit this; a policy that the user set is kept.
pub fn run_as_batch_work() {
    // SAFETY: the calls concern this thread alone, and the parameter outlives them. Zeros are a
    // valid one.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}
