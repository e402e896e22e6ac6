//! Work that is not CubeCL's, queued in the same order as CubeCL's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::cuda::CudaDevice;
use cubecl::device::Device;
use cubecl::server::{Binding, Handle};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_common::stream_id::StreamId;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cudarc::driver::sys;

use crate::argument::Argument;
use crate::blas::{Addresses, Bench, Plan, Product};
use crate::card::Card;
use crate::driver::{Address, RawStream, Result, check};
use crate::graph::Graph;
use crate::kernel::{Grid, Launch, Source};
use crate::server::{Server, Shared};

fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The buffers of a [`Product`].
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Operands {
    pub x: Binding,
    pub weight: Binding,
    pub output: Binding,
    pub bias: Option<Binding>,
}

impl Operands {
    fn addresses(self, server: &mut Server) -> Result<Addresses> {
        let mut address = |binding| server.memory.address(binding);
        let (x, weight, output) = (address(self.x)?, address(self.weight)?, address(self.output)?);
        Ok(Addresses { x, weight, output, bias: self.bias.map_or(Ok(0), address)? })
    }
}

/// A card's one stream. No method waits for the card unless it says so.
#[derive(Clone)]
pub struct Stream {
    server: DeviceHandle<Server>,
    shared: Shared,
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.card().fmt(formatter)
    }
}

impl Stream {
    pub(crate) fn new(shared: &Shared) -> Self {
        Self {
            server: DeviceHandle::new(CudaDevice { index: shared.card.index }.to_id()),
            shared: shared.clone(),
        }
    }

    /// The card.
    pub fn card(&self) -> &Card {
        &self.shared.card
    }

    fn queue(&self, work: impl FnOnce(&mut Server) -> Result + Send + 'static) {
        let thread = StreamId::current();
        self.server.submit(move |server| {
            server.note_thread(thread);
            server.attempt(work);
        });
    }

    /// The same for work that deals with failures itself.
    pub(crate) fn insist(&self, work: impl FnOnce(&mut Server) + Send + 'static) {
        self.server.submit(work);
        self.server.flush_queue();
    }

    pub(crate) fn ask<T: Send>(&self, work: impl FnOnce(&mut Server) -> T + Send) -> T {
        self.server.submit_blocking(work).expect("the card's thread answers")
    }

    /// Launches `entry` of `source`, which is compiled on first use.
    ///
    /// # Safety
    /// The arguments must be the entry's parameters, and keep it within its buffers.
    pub unsafe fn launch(&self, source: &Source, entry: &'static str, grid: Grid, arguments: Vec<Argument>) {
        let source = source.clone();
        self.queue(move |server| {
            let mut launch = Launch::of(entry, grid);
            for argument in arguments {
                launch.push(&argument.resolve(&mut server.memory)?);
            }
            let module = server.module(source);
            // SAFETY: the caller vouched for the arguments.
            unsafe { server.queue.launch(module, launch) };
            Ok(())
        });
    }

    /// Where a buffer lies on the card, for as long as it is held. After a failed allocation it is zero, and no kernel
    /// runs.
    pub fn address(&self, buffer: &Handle) -> u64 {
        self.ask(|server| {
            server.attempt(|server| server.memory.address(buffer.clone().binding())).unwrap_or(0)
        })
    }

    /// Replaces all of `target`'s bytes.
    pub fn write(&self, target: &Handle, bytes: &[u8]) {
        assert_eq!(target.size_in_used(), bytes.len() as u64, "a buffer's new contents");
        let (target, bytes) = (target.clone().binding(), bytes.to_vec());
        self.queue(move |server| {
            let target = server.memory.address(target)?;
            // SAFETY: the size was just checked.
            server.queue.push(move |it| unsafe { it.staging.upload(&bytes, target, it.stream) });
            Ok(())
        });
    }

    /// Does `work`, and records its launches. There is no recording if it copied anything from or to the host, if
    /// another thread used the card meanwhile, or if the driver refuses.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> (T, Option<Recording>) {
        let (thread, id) = (StreamId::current(), new_id());
        self.server.submit(move |server| {
            server.note_thread(thread);
            if server.recorder.is_none() {
                (server.recorder, server.queue.tape, server.memory.touched) =
                    (Some(thread), Some(Default::default()), Some(Vec::new()));
            }
        });
        // A panic must end the recording too.
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let is_whole = result.is_ok();
        let recording = self.ask(|server| {
            server.recorder.take_if(|recorder| *recorder == thread)?;
            let (tape, buffers) = server.queue.tape.take().zip(server.memory.touched.take())?;
            let stream = server.stream().filter(|_| !tape.is_spoilt && is_whole)?;
            server.queue.resources.graphs.insert(id, Graph::capture(&tape.steps, buffers, stream).ok()?);
            Some(())
        });
        let result = result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (result, recording.map(|()| Recording { stream: self.clone(), id }))
    }

    /// cuBLASLt's way to do `product`, unless the library is missing or has none that passes its check.
    ///
    /// The first call for a shape may wait for the card and overwrite the output. The check reads only the first
    /// `rows` rows, so the others may hold anything.
    ///
    /// # Safety
    /// The buffers must hold matrices as `product` describes them.
    pub unsafe fn multiplier(&self, product: Product, rows: usize, operands: Operands) -> Option<Multiplier> {
        assert!((1..=product.rows).contains(&rows) && product.has_bias == operands.bias.is_some());
        let products = &self.shared.products;
        let choose = |server: &mut Server| {
            let at = operands.clone().addresses(server)?;
            // SAFETY: the caller vouches for the buffers.
            unsafe { products.choose((product, rows), at, self.card(), server) }
        };
        // After a failure nothing will run, and another library's product would only be compiled in vain.
        let plan = match products.plan(&product).or_else(|| self.ask(|server| server.attempt(choose))) {
            Some(plan) => Some(plan?),
            None => None,
        };
        Some(Multiplier { stream: self.clone(), plan, operands })
    }

    /// How many of cuBLASLt's algorithms have failed their check.
    pub fn rejected_algorithms(&self) -> usize {
        self.shared.products.rejected()
    }

    /// Starts to copy `source` to the host, beside later kernels. They must leave it unchanged until
    /// [`HostBuffer::join`].
    pub fn offload(&self, source: Handle) -> HostBuffer {
        let (id, bytes) = (new_id(), source.size_in_used() as usize);
        let binding = source.clone().binding();
        self.queue(move |server| {
            let source = server.memory.address(binding)?;
            // SAFETY: the size is the buffer's own, and `HostBuffer` holds it until the streams are joined.
            server.queue.push(move |it| unsafe { it.offload.store(id, source, bytes, it.stream) });
            Ok(())
        });
        HostBuffer { stream: self.clone(), id, bytes, copying: Some(source) }
    }

    /// Lets work run again after a failure. All that was queued since then has been dropped.
    pub fn recover(&self) {
        self.server.submit(|server| server.queue.recover());
    }

    /// Waits for the card, gives back what no tensor holds, and tells how much of its memory is then free.
    pub fn free_bytes(&self) -> std::result::Result<u64, String> {
        self.ask(|server| {
            server.trim()?;
            let (mut free, mut total) = (0, 0);
            // SAFETY: both pointers are to live integers.
            check(unsafe { sys::cuMemGetInfo_v2(&raw mut free, &raw mut total) }, "asking for free memory")?;
            Ok(free as u64)
        })
    }

    /// Opens or closes the range that NVIDIA's profilers capture. With no profiler it does nothing.
    pub fn mark_capture(&self, is_open: bool) {
        self.ask(|server| {
            server.queue.advance(true);
            // SAFETY: neither call has arguments, and both need only a context.
            unsafe { if is_open { sys::cuProfilerStart() } else { sys::cuProfilerStop() } };
        });
    }
}

/// A product that is ready to run.
#[derive(Debug)]
#[must_use]
pub struct Multiplier {
    stream: Stream,
    plan: Option<Plan>,
    operands: Operands,
}

impl Multiplier {
    /// Queues it.
    pub fn run(self) {
        let Self { stream, plan: Some(plan), operands } = self else { return };
        stream.queue(move |server| {
            let at = operands.addresses(server)?;
            // SAFETY: whoever made the multiplier vouched for the buffers.
            server.queue.push_step(None, Arc::new(move |stream| unsafe { plan.run(at, stream) }));
            Ok(())
        });
    }
}

/// Launches that can be made again as one. It holds every buffer that they use.
#[derive(Debug)]
pub struct Recording {
    stream: Stream,
    id: u64,
}

impl Recording {
    /// Queues them, on the same buffers.
    ///
    /// # Safety
    /// What the buffers now hold must keep the kernels within them.
    pub unsafe fn replay(&self) {
        let id = self.id;
        // SAFETY: the caller vouches for the buffers.
        self.stream
            .server
            .submit(move |server| server.queue.push(move |it| unsafe { it.graphs[&id].launch(it.stream) }));
        self.stream.server.flush_queue();
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let id = self.id;
        self.stream.server.submit(move |server| server.queue.release(id));
    }
}

/// A copy of a card's buffer in page-locked host memory.
#[derive(Debug)]
pub struct HostBuffer {
    stream: Stream,
    id: u64,
    bytes: usize,
    /// The card's side of a copy that kernels do not yet wait for.
    copying: Option<Handle>,
}

impl HostBuffer {
    /// Makes later kernels wait for the copy that is under way, and lets go of the card's side of it.
    pub fn join(&mut self) {
        let id = self.id;
        // The buffer stays held until the card's thread has served the allocations that come before this.
        if let Some(held) = self.copying.take().map(Handle::binding) {
            self.stream.server.submit(move |server| {
                server.queue.push(move |it| it.offload.join(id, it.stream));
                drop(held);
            });
        }
    }

    /// Starts to copy it to `target`, beside later kernels. They must leave that alone until [`join`](Self::join).
    pub fn load(&mut self, target: Handle) {
        assert!(target.size_in_used() >= self.bytes as u64, "the target is too small");
        self.join();
        let (id, bytes, binding) = (self.id, self.bytes, target.clone().binding());
        self.stream.queue(move |server| {
            let target = server.memory.address(binding)?;
            // SAFETY: the target's size was just checked, and it is held until the streams are joined.
            server.queue.push(move |it| unsafe { it.offload.load(id, target, bytes, it.stream) });
            Ok(())
        });
        self.copying = Some(target);
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        self.join();
        let id = self.id;
        self.stream.server.submit(move |server| server.queue.release(id));
    }
}

impl Bench for Server {
    fn buffer(&mut self, bytes: usize) -> Result<(ManagedMemoryHandle, Address)> {
        let held = self.reserve(bytes as u64)?;
        self.memory.start(held.clone()).map(|address| (held, address))
    }

    fn stream(&mut self) -> Option<RawStream> {
        self.queue.advance(true);
        (!self.queue.has_failed()).then_some(self.queue.resources.stream)
    }

    unsafe fn run(
        &mut self,
        source: Source,
        launch: Launch,
        (result, count): (Address, usize),
    ) -> Result<Vec<u8>> {
        let module = self.module(source);
        // SAFETY: the caller vouches for the parameters and the result.
        let bytes = unsafe {
            self.queue.launch(module, launch);
            self.download(result, count)
        };
        if self.queue.has_failed() { Err("earlier work failed".into()) } else { bytes }
    }
}
