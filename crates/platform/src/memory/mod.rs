//! The process's own memory.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod figures;

pub use figures::{available_bytes, peak_bytes, resident_bytes};

/// Stops glibc from returning each step's activations to the kernel, only to fault them in again
/// for the next. It holds for the whole process.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in [(libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_MMAP_MAX, 0)] {
        // SAFETY: `mallopt` takes two integers, and locks the allocator while it changes a threshold.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns the freed memory that the allocator keeps for the next step. A save's large copies do not fit the gaps that
/// activations leave, and would otherwise come on top of them.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes an integer, locks the allocator, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
