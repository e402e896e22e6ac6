//! Page-locked host memory, which the card reads and writes while the host goes on.

use std::collections::HashMap;
use std::ptr;

use cudarc::driver::sys;

use crate::driver::{Address, Event, RawStream, Result, check};
use crate::memory::size_class;

#[derive(Debug)]
struct Pinned {
    start: *mut u8,
    bytes: usize,
    /// Stands for the latest copy from or to it.
    copied: Event,
}

// SAFETY: it owns its memory.
unsafe impl Send for Pinned {}

impl Pinned {
    fn new(bytes: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        unsafe { sys::cuMemAllocHost_v2(&raw mut start, bytes) }.result().map_err(|_| {
            format!("the host could not lock {} MiB more of its memory for copies to the card", bytes >> 20)
        })?;
        Ok(Self { start: start.cast(), bytes, copied: Event::new()? })
    }
}

/// Uploads pass through a few buffers in turn. From ordinary memory, one could wait for all earlier kernels.
#[derive(Debug)]
pub(crate) struct Staging {
    buffers: Vec<Pinned>,
    /// What is taken of the first.
    used: usize,
}

impl Staging {
    const BUFFERS: usize = 4;
    const BYTES: usize = 2 << 20;

    pub fn new() -> Result<Self> {
        Ok(Self {
            buffers: (0..Self::BUFFERS).map(|_| Pinned::new(Self::BYTES)).collect::<Result<_>>()?,
            used: 0,
        })
    }

    /// # Safety
    /// `target` must have room for `bytes` when the stream gets there.
    pub unsafe fn upload(&mut self, bytes: &[u8], target: Address, stream: RawStream) -> Result {
        for (part, target) in bytes.chunks(Self::BYTES).zip((target..).step_by(Self::BYTES)) {
            if self.used + part.len() > Self::BYTES {
                stream.record(self.buffers[0].copied)?;
                self.buffers.rotate_left(1);
                self.buffers[0].copied.finish()?;
                self.used = 0;
            }
            // SAFETY: the part fits the rest of the buffer, which no queued copy reads.
            unsafe {
                let source = self.buffers[0].start.add(self.used);
                ptr::copy_nonoverlapping(part.as_ptr(), source, part.len());
                check(sys::cuMemcpyHtoDAsync_v2(target, source.cast(), part.len(), stream.0), "uploading")?;
            }
            self.used += part.len().next_multiple_of(256);
        }
        Ok(())
    }
}

/// Buffers that hold what the card has no room for. A second stream fills and empties them, beside the kernels.
#[derive(Debug)]
pub(crate) struct Offload {
    pub stream: RawStream,
    reached: Event,
    held: HashMap<u64, Pinned>,
    idle: Vec<Pinned>,
}

impl Offload {
    pub fn new() -> Result<Self> {
        Ok(Self { stream: RawStream::new()?, reached: Event::new()?, held: HashMap::new(), idle: Vec::new() })
    }

    /// Locking memory takes long, so buffers are reused. Only this stream touches them, in its own order.
    fn take(&mut self, bytes: usize) -> Result<Pinned> {
        let fitting = (0..self.idle.len()).filter(|index| self.idle[*index].bytes >= bytes);
        if let Some(index) = fitting.min_by_key(|index| self.idle[*index].bytes) {
            return Ok(self.idle.swap_remove(index));
        }
        for small in self.idle.drain(..) {
            small.copied.finish()?;
            // SAFETY: its last copy is done, and nothing else has its address.
            check(unsafe { sys::cuMemFreeHost(small.start.cast()) }, "freeing host memory")?;
        }
        Pinned::new(size_class(bytes as u64) as usize)
    }

    /// Queues `copy` for the buffer `id`, after all that `kernels` has queued.
    fn copy(&mut self, id: u64, kernels: RawStream, copy: impl FnOnce(*mut u8) -> sys::CUresult) -> Result {
        let buffer = self.held.get(&id).ok_or("offloaded values were lost to an earlier failure")?;
        kernels.record(self.reached)?;
        self.stream.follow(self.reached)?;
        check(copy(buffer.start), "offloading")?;
        self.stream.record(buffer.copied)
    }

    /// # Safety
    /// `source` must hold `bytes`, unchanged until [`join`](Self::join).
    pub unsafe fn store(&mut self, id: u64, source: Address, bytes: usize, kernels: RawStream) -> Result {
        let (buffer, stream) = (self.take(bytes)?, self.stream.0);
        self.held.insert(id, buffer);
        // SAFETY: the buffer was just taken for this size, and the caller vouches for the source.
        self.copy(id, kernels, |host| unsafe {
            sys::cuMemcpyDtoHAsync_v2(host.cast(), source, bytes, stream)
        })
    }

    /// # Safety
    /// `bytes` must be what was stored, and `target` have room for them, unused until [`join`](Self::join).
    pub unsafe fn load(&mut self, id: u64, target: Address, bytes: usize, kernels: RawStream) -> Result {
        let stream = self.stream.0;
        // SAFETY: the caller vouches for the size and the target.
        self.copy(id, kernels, |host| unsafe {
            sys::cuMemcpyHtoDAsync_v2(target, host.cast(), bytes, stream)
        })
    }

    /// Makes later kernels wait for the buffer's latest copy.
    pub fn join(&self, id: u64, kernels: RawStream) -> Result {
        self.held.get(&id).map_or(Ok(()), |buffer| kernels.follow(buffer.copied))
    }

    pub fn release(&mut self, id: u64) {
        self.idle.extend(self.held.remove(&id));
    }
}
