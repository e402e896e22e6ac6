//! Recorded launches, which the driver replays as one graph.

use std::ptr;
use std::sync::Arc;

use cubecl_runtime::memory_management::ManagedMemoryBinding;
use cudarc::driver::sys;

use crate::driver::{RawStream, Result, check};

/// A launch that can be made again.
pub(crate) type Step = Arc<dyn Fn(RawStream) -> Result + Send + Sync>;

/// What has been launched since recording began.
#[derive(Default)]
pub(crate) struct Tape {
    pub steps: Vec<Step>,
    /// Whether anything was copied from or to the host, which a replay could not do again.
    pub is_spoilt: bool,
}

pub(crate) struct Graph {
    executable: sys::CUgraphExec,
    /// Every buffer that it touches, so that none is given to another tensor.
    _buffers: Vec<ManagedMemoryBinding>,
}

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl Send for Graph {}

impl Graph {
    /// `steps` must all have run once, so that none has anything left to load.
    pub fn capture(steps: &[Step], buffers: Vec<ManagedMemoryBinding>, stream: RawStream) -> Result<Self> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: nothing runs during a capture, which always ends here, and the graph is used only if it was made.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(stream.0, mode), "capturing")?;
            let captured = steps.iter().try_for_each(|step| step(stream));
            check(sys::cuStreamEndCapture(stream.0, &raw mut graph), "capturing")?;
            let made = captured.and_then(|()| {
                check(sys::cuGraphInstantiateWithFlags(&raw mut executable, graph, 0), "capturing")
            });
            sys::cuGraphDestroy(graph);
            made.map(|()| Self { executable, _buffers: buffers })
        }
    }

    /// # Safety
    /// What its buffers now hold must keep its kernels within them.
    pub unsafe fn launch(&self, stream: RawStream) -> Result {
        // SAFETY: the graph and its buffers are alive, and the caller vouches for their contents.
        check(unsafe { sys::cuGraphLaunch(self.executable, stream.0) }, "replaying")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is launched no more. The driver lets a launch that is under way finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}
