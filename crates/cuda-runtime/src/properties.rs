//! What CubeCL may use of a card.
//!
//! Barriers, pipelines and tensor maps are left out. Only burn's own products would use them, and they need CCCL's
//! headers and code for one exact architecture. So is TF32, to which burn would round f32.

use cubecl::ir::features::Plane;
use cubecl::ir::{DeviceProperties, ElemType, FloatKind, HardwareProperties, MemoryDeviceProperties};
use cubecl_common::profile::TimingMethod;
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaWmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, register_mma_features, register_wmma_features};
use cubecl_cpp::{DialectWmmaCompiler, register_supported_types};

use crate::card::Card;
use crate::memory::ALIGNMENT;
use crate::version::Version;

const WARP: u32 = 32;

pub(crate) fn properties(card: &Card) -> DeviceProperties {
    let hardware = HardwareProperties {
        plane_size_min: WARP,
        plane_size_max: WARP,
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        max_cube_count: <cubecl::cuda::CudaRuntime as cubecl::Runtime>::max_cube_count(),
        max_shared_memory_size: card.shared_bytes,
        // A launch's parameters may take 4 KiB.
        max_bindings: 256,
        max_vector_size: usize::MAX,
        load_width: 128,
        num_streaming_multiprocessors: Some(card.processors as u32),
        num_tensor_cores: Some(if card.capability.0 < 8 { 8 } else { 4 }),
        min_tensor_cores_dim: Some(8),
        num_cpu_cores: None,
    };
    let memory = MemoryDeviceProperties { max_page_size: card.bytes / 4, alignment: ALIGNMENT as u64 };
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
    let architecture = CudaArchitecture { version: card.capability.architecture() };
    register_supported_types(&mut properties);
    register_wmma_features(CudaWmmaCompiler::supported_wmma_combinations(&architecture), &mut properties);
    register_mma_features(CudaWmmaCompiler::supported_mma_combinations(&architecture), &mut properties);

    let features = &mut properties.features;
    (features.memory_reinterpret, features.alignment) = (true, true);
    features.plane |= Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    if card.capability >= Version(7, 5) {
        for kind in [FloatKind::F16, FloatKind::BF16] {
            features.matmul.ldmatrix.insert(ElemType::Float(kind).into());
        }
    }
    properties
}

pub(crate) fn compilation_options() -> CompilationOptions {
    let mut options = CompilationOptions { warp_size: WARP, ..Default::default() };
    (options.supports_features.fast_math, options.supports_features.grid_constants) = (true, true);
    options
}
