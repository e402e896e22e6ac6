//! The process's own memory.

/// The resident bytes, where the system says.
pub(crate) fn resident_bytes() -> Option<u64> {
    listed_bytes("/proc/self/status", "VmRSS:")
}

/// The most that have been resident.
pub(crate) fn peak_bytes() -> Option<u64> {
    listed_bytes("/proc/self/status", "VmHWM:")
}

/// What is free and what this process already has, within its container's limit.
pub(crate) fn available_bytes() -> Option<u64> {
    let usable = listed_bytes("/proc/meminfo", "MemAvailable:")? + resident_bytes()?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    Some(
        limits
            .iter()
            .filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok())
            .fold(usable, u64::min),
    )
}

fn listed_bytes(path: &str, label: &str) -> Option<u64> {
    let status = std::fs::read_to_string(path).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB"))?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// Stops glibc from returning each step's activations to the kernel, only to fault them in again
/// for the next. It holds for the whole process.
pub(crate) fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in [(libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_MMAP_MAX, 0)] {
        // SAFETY: `mallopt` takes two integers, and locks the allocator while it changes a threshold.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns what [`keep_freed_memory`] has kept. A save's large copies do not fit the gaps that
/// activations leave, and would otherwise come on top of them.
pub(crate) fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes an integer, locks the allocator, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
