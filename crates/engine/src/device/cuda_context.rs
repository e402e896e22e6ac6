//! Calls to NVIDIA's driver that need a started card.

use cubecl::Runtime;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cudarc::driver::result::{self, device};
use cudarc::driver::sys;

/// Calls the driver from the device's own thread, which has its context, after the work that is queued.
fn in_context<T: Send + 'static>(index: usize, call: impl FnOnce() -> T + Send) -> Option<T> {
    CudaRuntime::client(&CudaDevice { index }).exclusive(call).ok()
}

/// By default the driver unmaps freed memory at every wait, and takes milliseconds to map it again.
/// A card with no pool refuses this, and does not need it.
pub(super) fn keep_freed_memory(index: usize) {
    in_context(index, || {
        let (mut most_kept, attribute) =
            (u64::MAX, sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        // SAFETY: the driver gives out both handles, and this attribute is a 64-bit count.
        unsafe {
            let pool = device::get_default_mem_pool(device::get(index as i32)?)?;
            result::mem_pool::set_attribute(pool, attribute, (&raw mut most_kept).cast())
        }
    });
}

/// Opens or closes the range that NVIDIA's profilers capture. With no profiler it does nothing.
pub(super) fn mark_capture(index: usize, is_open: bool) {
    // SAFETY: neither call has arguments, and both need only a context.
    in_context(index, || unsafe { if is_open { sys::cuProfilerStart() } else { sys::cuProfilerStop() } });
}
