//! cubecl's side of a card. It lives on the card's own thread, and takes every thread's work in one order.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::CudaCompiler;
use cubecl::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::prelude::KernelId;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, IoError, KernelArguments, ProfileError, ProfilingToken,
    ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::{CubeCount, CubeTask, ExecutionMode, MemoryAllocationMode, MemoryUsage};
use cubecl_common::bytes::Bytes;
use cubecl_common::profile::ProfileDuration;
use cubecl_common::stream_id::StreamId;
use cubecl_runtime::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::ManagedResource;
use cubecl_runtime::timestamp_profiler::TimestampProfiler;
use cudarc::driver::sys;

use crate::card::{Card, driver_version};
use crate::compiler::Compiler;
use crate::driver::{self, Address, Result, check};
use crate::kernel::{Image, Launch, Module, Source};
use crate::memory::{ALIGNMENT, Allocations, Memory, is_contiguous};
use crate::properties::{compilation_options, properties};
use crate::queue::Queue;
use crate::toolkit::Toolkit;

/// What every client of a card may read.
#[derive(Debug, Clone)]
pub struct Shared {
    pub(crate) card: Arc<Card>,
    pub(crate) products: Arc<crate::blas::Products>,
}

/// A module's name and constants.
type SourceKey = (&'static str, Vec<(&'static str, i64)>);

pub struct Server {
    pub(crate) queue: Queue,
    /// The thread whose work is being recorded.
    pub(crate) recorder: Option<StreamId>,
    pub(crate) memory: Memory,
    compiler: Arc<Compiler>,
    cubecl_modules: HashMap<KernelId, Arc<Module>>,
    cuda_modules: HashMap<SourceKey, Arc<Module>>,
    profiler: TimestampProfiler,
    utilities: Arc<ServerUtilities<Self>>,
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.utilities.info.card)
    }
}

fn failure(reason: String) -> ServerError {
    ServerError::Generic { reason, backtrace: Default::default() }
}

impl Server {
    fn start(index: usize) -> Result<Self> {
        let card = Card::all()?.into_iter().nth(index).ok_or(format!("there is no card {index}"))?;
        let toolkit = Toolkit::find(driver_version()?, card.capability)?;
        driver::enter(&card)?;
        let (queue, properties, logger) =
            (Queue::new()?, properties(&card), Arc::new(ServerLogger::default()));
        let memory =
            Memory::new(card.has_pools.then_some(queue.resources.stream), &properties.memory, logger.clone());
        let cache =
            CubeClRuntimeConfig::get().compilation.cache.as_ref().map(|cache| cache.root().join("cuda"));
        let shared = Shared { card: Arc::new(card), products: Arc::default() };
        let layout = ContiguousMemoryLayoutPolicy::new(ALIGNMENT);
        Ok(Self {
            queue,
            recorder: None,
            memory,
            compiler: Arc::new(Compiler { toolkit, cache }),
            cubecl_modules: HashMap::new(),
            cuda_modules: HashMap::new(),
            profiler: TimestampProfiler::default(),
            utilities: Arc::new(ServerUtilities::new(properties, logger, shared, layout)),
        })
    }

    /// Does `work`, whose failure the next read or wait reports.
    pub(crate) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let result = work(self);
        self.queue.note(result)
    }

    /// Another thread's launch must not become part of a recording.
    pub(crate) fn note_thread(&mut self, thread: StreamId) {
        if self.recorder.is_some_and(|recorder| recorder != thread) {
            self.queue.spoil_tape();
        }
    }

    fn free_idle(&mut self) -> Result {
        if !self.memory.drop_idle() {
            return Ok(());
        }
        self.queue.advance(true);
        // SAFETY: nothing is left in the queue.
        unsafe { self.memory.free(self.queue.resources.stream) }
    }

    /// Gives all that no tensor holds back to the card.
    pub(crate) fn trim(&mut self) -> Result {
        self.free_idle()?;
        self.queue.finish();
        driver::trim(&self.utilities.info.card)
    }

    pub(crate) fn reserve(&mut self, bytes: u64) -> Result<ManagedMemoryHandle> {
        let reserved = match self.memory.reserve(bytes) {
            // After a failure, the rest of a step would each wait here in vain.
            Err(IoError::BufferTooBig { .. }) if !self.queue.has_failed() => {
                self.trim()?;
                self.memory.reserve(bytes)
            }
            reserved => reserved,
        };
        reserved.map_err(|error| match error {
            IoError::Unknown { description, .. } => description,
            error => error.to_string(),
        })
    }

    pub(crate) fn module(&mut self, source: Source) -> Arc<Module> {
        let compiler = self.compiler.clone();
        let compile =
            |source: Source| move || Ok(Image { bytes: compiler.compile(&source.text())?, only_entry: None });
        let entry = self.cuda_modules.entry((source.name, source.constants.clone()));
        entry.or_insert_with(|| self.queue.compile(compile(source))).clone()
    }

    fn cubecl_module(
        &mut self,
        id: KernelId,
        kernel: Box<dyn CubeTask<CudaCompiler>>,
        mode: ExecutionMode,
    ) -> Arc<Module> {
        let (compiler, threads) = (self.compiler.clone(), id.cube_dim.num_elems());
        let is_blackwell = self.utilities.info.card.capability.0 >= 10;
        let compile = move || {
            // cubecl numbers its temporaries with one counter for the whole process.
            static TRANSLATING: Mutex<()> = Mutex::new(());
            let alone = TRANSLATING.lock().unwrap_or_else(PoisonError::into_inner);
            let translated =
                kernel.compile(&mut Default::default(), &compilation_options(), mode, kernel.address_type());
            drop(alone);
            let translated = translated.map_err(|error| error.to_string())?;
            let shared_bytes = translated.repr.map_or(0, |kernel| kernel.shared_memory_size());
            // Unless it is told that one block will do, Blackwell's assembler spills registers to fit more.
            let bounds =
                if is_blackwell { format!("bounds__({threads}, 1)") } else { format!("bounds__({threads})") };
            let source = translated.source.replace(&format!("bounds__({threads})"), &bounds);
            let only_entry = Some((translated.entrypoint_name, shared_bytes));
            Ok(Image { bytes: compiler.compile(&source)?, only_entry })
        };
        self.cubecl_modules.entry(id).or_insert_with(|| self.queue.compile(compile)).clone()
    }

    /// The address and length of what `copy` describes.
    fn extent(&mut self, copy: CopyDescriptor) -> Result<(Address, usize)> {
        let bytes = copy.shape.iter().product::<usize>() * copy.elem_size;
        if !is_contiguous(&copy.shape, &copy.strides) || bytes as u64 > copy.handle.size_in_used() {
            return Err(format!(
                "{:?} with strides {:?} cannot be copied as it lies",
                copy.shape, copy.strides
            ));
        }
        Ok((self.memory.address(copy.handle)?, bytes))
    }

    /// Waits for the card.
    ///
    /// # Safety
    /// `source` must hold `count` bytes.
    pub(crate) unsafe fn download(&mut self, source: Address, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.queue.spoil_tape();
        self.queue.advance(true);
        if count > 0 && !self.queue.has_failed() {
            let (target, stream) = (bytes.as_mut_ptr().cast(), self.queue.resources.stream);
            // SAFETY: the target has room, and outlives the wait.
            check(unsafe { sys::cuMemcpyDtoHAsync_v2(target, source, count, stream.0) }, "running kernels")?;
        }
        self.queue.finish();
        Ok(bytes)
    }

    fn read_one(&mut self, copy: CopyDescriptor) -> Result<Bytes> {
        let (source, count) = self.extent(copy)?;
        // SAFETY: `extent` checked the length.
        unsafe { self.download(source, count) }.map(Bytes::from_bytes_vec)
    }

    fn blocks(&mut self, count: CubeCount) -> Result<[u32; 3]> {
        Ok(match count {
            CubeCount::Static(x, y, z) => [x, y, z],
            CubeCount::Dynamic(list) => bytemuck::pod_read_unaligned(&self.read_one(CopyDescriptor::new(
                list,
                [3].into(),
                [1].into(),
                4,
            ))?),
        })
    }

    /// A CubeCL kernel takes its buffers, then one with any shapes and strides, and then its scalars by value.
    fn push_arguments(&mut self, launch: &mut Launch, arguments: KernelArguments) -> Result {
        let KernelArguments { buffers, info, .. } = arguments;
        for buffer in &buffers {
            launch.push(&[self.memory.address(buffer.clone())?]);
        }
        if let Some(layouts) = info.data.get(info.dynamic_metadata_offset..).filter(|words| !words.is_empty())
        {
            let bytes: Vec<u8> = bytemuck::cast_slice(layouts).to_vec();
            let reserved = self.reserve(bytes.len() as u64)?;
            let target = self.memory.start(reserved)?;
            // SAFETY: the buffer was just reserved for them. Its next user comes after this launch.
            self.queue.push_lasting(move |it| unsafe { it.staging.upload(&bytes, target, it.stream) });
            launch.push(&[target]);
        }
        launch.push(&info.data);
        Ok(())
    }

    fn finish(&mut self) -> std::result::Result<(), ServerError> {
        self.queue.finish();
        self.queue.report().map_err(failure)
    }
}

impl DeviceService for Server {
    fn init(device: DeviceId) -> Self {
        Self::start(device.index_id.into()).unwrap_or_else(|why| panic!("{why}"))
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Server {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for Server {
    type Kernel = Box<dyn CubeTask<CudaCompiler>>;
    type Info = Shared;
    type MemoryLayoutPolicy = ContiguousMemoryLayoutPolicy;
    type Storage = Allocations;

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, handle: ManagedMemoryHandle, bytes: u64, _: StreamId) {
        self.attempt(|server| {
            server.reserve(bytes).and_then(|reserved| server.memory.bind(reserved, handle))
        });
    }

    fn read(
        &mut self,
        copies: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<std::result::Result<Vec<Bytes>, ServerError>> {
        let read = self.attempt(|server| copies.into_iter().map(|copy| server.read_one(copy)).collect());
        if read.is_none() {
            self.queue.finish();
        }
        Box::pin(std::future::ready(self.queue.report().map(|()| read.unwrap_or_default()).map_err(failure)))
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (copy, bytes) in copies {
            let Some((target, count)) = self.attempt(|server| server.extent(copy)) else { continue };
            // SAFETY: `extent` checked the length.
            self.queue.push(move |it| unsafe {
                it.staging.upload(&bytes[..count.min(bytes.len())], target, it.stream)
            });
        }
    }

    unsafe fn launch(
        &mut self,
        kernel: Self::Kernel,
        count: CubeCount,
        arguments: KernelArguments,
        mode: ExecutionMode,
        thread: StreamId,
    ) {
        self.note_thread(thread);
        self.attempt(|server| {
            // burn's `select` reads past a short list of indices, and drops the value. cubecl's large pages hide that.
            let mode = if kernel.name().starts_with("burn_cubecl") { ExecutionMode::Checked } else { mode };
            let mut id = kernel.id();
            id.mode(mode);
            let threads = [id.cube_dim.x, id.cube_dim.y, id.cube_dim.z];
            let mut launch = Launch::new(None, server.blocks(count)?, threads, 0);
            server.push_arguments(&mut launch, arguments)?;
            let module = server.cubecl_module(id, kernel, mode);
            // SAFETY: cubecl made the arguments for this kernel, and the caller vouches for their bounds.
            unsafe { server.queue.launch(module, launch) };
            Ok(())
        });
    }

    fn sync(&mut self, _: StreamId) -> DynFut<std::result::Result<(), ServerError>> {
        Box::pin(std::future::ready(self.finish()))
    }

    fn flush(&mut self, _: StreamId) -> std::result::Result<(), ServerError> {
        self.queue.advance(true);
        self.queue.report().map_err(failure)
    }

    fn get_resource(
        &mut self,
        binding: Binding,
        _: StreamId,
    ) -> std::result::Result<ManagedResource<Address>, ServerError> {
        Ok(ManagedResource::new(binding.memory.clone(), self.memory.address(binding).map_err(failure)?))
    }

    fn memory_usage(&mut self, _: StreamId) -> std::result::Result<MemoryUsage, ServerError> {
        Ok(self.memory.usage())
    }

    fn memory_cleanup(&mut self, _: StreamId) {
        self.attempt(Self::free_idle);
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, _: StreamId) {
        self.memory.set_mode(mode);
    }

    fn start_profile(&mut self, _: StreamId) -> std::result::Result<ProfilingToken, ServerError> {
        self.finish().map(|()| self.profiler.start())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        token: ProfilingToken,
    ) -> std::result::Result<ProfileDuration, ProfileError> {
        let (finished, duration) = (self.finish(), self.profiler.stop(token));
        // A candidate that the card refuses only drops out of burn's tuning.
        if self.queue.report().is_err_and(|fault| !fault.contains("allocat")) {
            self.queue.recover();
        }
        finished.map_err(|error| ProfileError::Server(Box::new(error))).and(duration)
    }
}
