//! The driver's streams and events. All calls come from the card's own thread, which has its context.

use std::ptr;

use cudarc::driver::result::device;
use cudarc::driver::sys;

use crate::card::Card;

/// What went wrong, in words.
pub(crate) type Result<T = ()> = std::result::Result<T, String>;

/// An address in the card's memory.
pub(crate) type Address = u64;

pub(crate) fn check(status: sys::CUresult, doing: &str) -> Result {
    status.result().map_err(|_| format!("{status:?} while {doing}"))
}

/// Gives this thread the card's primary context, which other libraries in the process share.
pub(crate) fn enter(card: &Card) -> Result {
    let handle = device::get(card.index as i32).map_err(|error| format!("{:?}", error.0))?;
    let (mut context, mut pool, mut most_kept) = (ptr::null_mut(), ptr::null_mut(), u64::MAX);
    // SAFETY: the driver gives out every handle, and the threshold is a 64-bit count.
    unsafe {
        check(sys::cuDevicePrimaryCtxRetain(&raw mut context, handle), "starting the card")?;
        check(sys::cuCtxSetCurrent(context), "starting the card")?;
        if card.has_pools {
            // By default the driver unmaps freed memory at every wait, and takes milliseconds to map it again.
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            check(sys::cuDeviceGetDefaultMemPool(&raw mut pool, handle), "finding the card's pool")?;
            check(
                sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut most_kept).cast()),
                "keeping memory",
            )?;
        }
    }
    Ok(())
}

/// Gives the memory that the driver keeps for this process back to the card. Its frees must be done.
pub(crate) fn trim(card: &Card) -> Result {
    let (handle, mut pool) = (device::get(card.index as i32).unwrap_or_default(), ptr::null_mut());
    if !card.has_pools {
        return Ok(());
    }
    // SAFETY: the driver gives out both handles.
    unsafe {
        check(sys::cuDeviceGetDefaultMemPool(&raw mut pool, handle), "finding the card's pool")?;
        check(sys::cuMemPoolTrimTo(pool, 0), "giving memory back")
    }
}

/// A stream that lasts as long as the process.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RawStream(pub sys::CUstream);

/// An event that lasts as long as the process.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Event(sys::CUevent);

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl Send for RawStream {}
// SAFETY: the same.
unsafe impl Send for Event {}

impl RawStream {
    pub fn new() -> Result<Self> {
        let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live handle.
        check(unsafe { sys::cuStreamCreate(&raw mut stream, flags) }, "making a stream")
            .map(|()| Self(stream))
    }

    /// Returns when all of its work is done.
    pub fn finish(self) -> Result {
        // SAFETY: the stream is never destroyed.
        check(unsafe { sys::cuStreamSynchronize(self.0) }, "running kernels")
    }

    /// Makes `event` stand for the work that is queued now.
    pub fn record(self, event: Event) -> Result {
        // SAFETY: neither is ever destroyed.
        check(unsafe { sys::cuEventRecord(event.0, self.0) }, "recording an event")
    }

    /// Makes later work wait for `event`. The host does not wait.
    pub fn follow(self, event: Event) -> Result {
        // SAFETY: neither is ever destroyed.
        check(unsafe { sys::cuStreamWaitEvent(self.0, event.0, 0) }, "ordering two streams")
    }
}

impl Event {
    pub fn new() -> Result<Self> {
        let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the pointer is to a live handle.
        check(unsafe { sys::cuEventCreate(&raw mut event, flags) }, "making an event").map(|()| Self(event))
    }

    /// Returns when the work that it stands for is done.
    pub fn finish(self) -> Result {
        // SAFETY: the event is never destroyed.
        match unsafe { sys::cuEventQuery(self.0) } {
            sys::CUresult::CUDA_SUCCESS => Ok(()),
            // SAFETY: the same.
            _ => check(unsafe { sys::cuEventSynchronize(self.0) }, "running kernels"),
        }
    }
}
