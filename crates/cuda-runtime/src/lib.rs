//! A CubeCL runtime for CUDA whose one stream is shared with cuBLASLt and with kernels in CUDA C++.
//!
//! [`Runtime`] takes the place of cubecl's own under burn's `CubeBackend`, and [`Stream`] queues other work in
//! the same order. NVIDIA's driver, NVRTC, cuBLASLt and NCCL are all found and loaded at run time.
//!
//! ```
//! match cuda_runtime::Card::all() {
//!     Ok(cards) => cards.iter().for_each(|card| println!("{card}")),
//!     Err(why) => println!("{why}"),
//! }
//! ```
//!
//! A failure, such as a lack of memory, stops all work that is queued after it. Every read and wait then reports it,
//! until [`Stream::recover`].

mod argument;
mod blas;
mod card;
mod compiler;
mod driver;
mod functions;
mod graph;
mod kernel;
mod memory;
mod nccl;
mod pinned;
mod properties;
mod queue;
mod server;
mod stream;
mod toolkit;
mod version;

use cubecl::client::ComputeClient;
use cubecl::cuda::{CudaCompiler, CudaRuntime};
use cubecl::device::DeviceId;
use cubecl::ir::TargetProperties;
use cubecl::zspace::{Shape, Strides};

pub use argument::{Argument, Field};
pub use blas::{Element, Product, Storage};
pub use card::{Card, driver_version};
pub use compiler::load_ptx;
pub use cubecl::cuda::CudaDevice;
pub use kernel::{Grid, Source};
pub use nccl::{Communicator, NcclLibrary};
pub use stream::{HostBuffer, Multiplier, Operands, Recording, Stream};
pub use toolkit::{BlasLibrary, Target, Toolkit};
pub use version::Version;

/// The runtime. Making a client panics if the card cannot be used, which [`Toolkit::find`] tells beforehand.
#[derive(Debug, Clone)]
pub struct Runtime;

impl cubecl::Runtime for Runtime {
    type Compiler = CudaCompiler;
    type Server = server::Server;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "cuda-stream"
    }

    fn require_array_lengths() -> bool {
        CudaRuntime::require_array_lengths()
    }

    fn max_cube_count() -> (u32, u32, u32) {
        CudaRuntime::max_cube_count()
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        memory::is_contiguous(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        CudaRuntime::target_properties()
    }

    fn enumerate_devices(kind: u16, _: &server::Shared) -> Vec<DeviceId> {
        CudaRuntime::enumerate_devices(kind, &())
    }
}

impl Stream {
    /// The stream under `client`, if that belongs to this crate's runtime.
    pub fn of<R: cubecl::Runtime>(client: &ComputeClient<R>) -> Option<Self> {
        (client.info() as &dyn std::any::Any).downcast_ref().map(Self::new)
    }
}
