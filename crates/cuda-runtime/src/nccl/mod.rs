//! NCCL's collectives, on a stream beside the kernels'.

mod library;
mod sys;

use std::ptr;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::{Duration, Instant};

use cubecl::server::Handle;

pub use library::NcclLibrary;

use crate::driver::{Address, Event, RawStream, Result};
use crate::stream::Stream;
use library::check;
use sys::{Functions, Opaque, UniqueId};

/// How long an abort waits for a call that is under way. One that takes longer is stuck, which aborting is for.
const CALL_TIME: Duration = Duration::from_secs(1);
/// Which of the events marks the end of a sum. The two before it are the slots'.
const SUM: usize = 2;

/// This process's part in a group of cards. It lasts as long as the process.
///
/// Its calls take part even after the stream has failed, since the other processes wait for them.
#[derive(Debug)]
pub struct Communicator {
    kernels: Stream,
    size: usize,
    inner: Arc<Inner>,
}

#[derive(Debug)]
struct Inner {
    functions: Functions,
    handle: Opaque,
    stream: RawStream,
    reached: Event,
    done: [Event; 3],
    /// Once this is set, the handle is used only to abort.
    fault: OnceLock<String>,
    /// Read during each call.
    calls: RwLock<()>,
}

// SAFETY: only the card's thread queues collectives, and NCCL lets other threads ask for errors and abort.
unsafe impl Send for Inner {}
// SAFETY: the same.
unsafe impl Sync for Inner {}

impl Inner {
    fn call(&self, work: impl FnOnce() -> Result) {
        let _calling = self.calls.read();
        if self.fault.get().is_none()
            && let Err(fault) = work()
        {
            self.fault.get_or_init(|| fault);
        }
    }
}

impl Communicator {
    /// Returns when all `size` processes have joined under `id`.
    pub fn join(kernels: Stream, library: NcclLibrary, id: &[u8], [rank, size]: [usize; 2]) -> Result<Self> {
        let id = UniqueId { internal: id.try_into().map_err(|_| "NCCL's id has the wrong length")? };
        let inner = kernels.ask(move |_| {
            let (functions, mut handle) = (library.functions, ptr::null_mut());
            // SAFETY: the pointer is to a live handle, and this thread has the card's context.
            let status =
                unsafe { (functions.ncclCommInitRank)(&raw mut handle, size as i32, id, rank as i32) };
            check(status, "joining")?;
            let (stream, reached, done) =
                (RawStream::new()?, Event::new()?, [Event::new()?, Event::new()?, Event::new()?]);
            let (fault, calls) = Default::default();
            Ok::<_, String>(Inner { functions, handle, stream, reached, done, fault, calls })
        })?;
        Ok(Self { kernels, size, inner: inner.into() })
    }

    /// Queues `call` on `buffers`, after all earlier kernels, and marks its end with one of the events.
    fn queue(
        &self,
        buffers: [&Handle; 2],
        event: usize,
        call: impl FnOnce(&Inner, [Address; 2]) -> i32 + Send + 'static,
    ) {
        let (inner, [source, target]) = (self.inner.clone(), buffers.map(|buffer| buffer.clone().binding()));
        self.kernels.insist(move |server| {
            let addresses =
                server.memory.address(source).and_then(|at| Ok([at, server.memory.address(target)?]));
            server.queue.insist(move |kernels| {
                inner.call(|| {
                    kernels.record(inner.reached)?;
                    inner.stream.follow(inner.reached)?;
                    check(call(&inner, addresses?), "starting a transfer")?;
                    inner.stream.record(inner.done[event])
                });
            });
        });
    }

    /// Replaces the first `count` f32 of `values` with their sums over all processes, before any later kernel.
    pub fn sum(&self, values: &Handle, count: usize) {
        assert!(4 * count as u64 <= values.size_in_used(), "the values to sum");
        // SAFETY: the size was just checked, and later work on the buffer, its freeing too, follows the event.
        self.queue([values; 2], SUM, move |it, [source, target]| unsafe {
            let (kind, stream) = (sys::ncclFloat32, it.stream.0.cast());
            (it.functions.ncclAllReduce)(source, target, count, kind, sys::ncclSum, it.handle, stream)
        });
        self.follow(SUM);
    }

    /// Starts to fill `whole` with `bytes` of each process's `shard`, beside later kernels. Both buffers must be held,
    /// and `whole` left alone, until [`follow`](Self::follow) with the same `slot`, which is 0 or 1.
    pub fn gather(&self, shard: &Handle, whole: &Handle, bytes: usize, slot: usize) {
        let fits = bytes as u64 <= shard.size_in_used() && (bytes * self.size) as u64 <= whole.size_in_used();
        assert!(fits && slot < SUM, "the buffers of a gather");
        // SAFETY: the sizes were just checked.
        self.queue([shard, whole], slot, move |it, [source, target]| unsafe {
            (it.functions.ncclAllGather)(source, target, bytes, sys::ncclUint8, it.handle, it.stream.0.cast())
        });
    }

    /// Makes later kernels wait for the last gather into `slot`.
    pub fn follow(&self, slot: usize) {
        let inner = self.inner.clone();
        self.kernels.insist(move |server| {
            server.queue.insist(move |kernels| inner.call(|| kernels.follow(inner.done[slot])));
        });
    }

    /// Returns when every queued collective has been handed to NCCL, so that other processes do not wait for it.
    pub fn flush(&self) {
        self.kernels.ask(|server| server.queue.advance(true));
    }

    /// What has gone wrong, if anything. No later collective runs.
    pub fn fault(&self) -> Option<String> {
        let (inner, mut status) = (&*self.inner, sys::ncclSuccess);
        inner.call(|| {
            // SAFETY: the communicator has not been aborted, and the pointer is to a live integer.
            let asked = unsafe { (inner.functions.ncclCommGetAsyncError)(inner.handle, &raw mut status) };
            check(asked, "waiting")?;
            if status == sys::ncclInProgress { Ok(()) } else { check(status, "moving data") }
        });
        inner.fault.get().cloned()
    }

    /// Ends the collectives that are under way, whose results then hold anything. Only the first call does so.
    pub fn abort(&self) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        let (inner, start) = (&*self.inner, Instant::now());
        inner.fault.get_or_init(|| "NCCL was aborted".into());
        while inner.calls.try_write().is_err() && start.elapsed() < CALL_TIME {
            std::thread::sleep(CALL_TIME / 100);
        }
        // SAFETY: no new call starts after the fault, and NCCL lets an abort interrupt one that is stuck.
        ONCE.call_once(|| _ = unsafe { (inner.functions.ncclCommAbort)(inner.handle) });
    }
}
