//! Turns off a kernel, or a way of multiplying, that misbehaves on this machine.

use std::sync::{PoisonError, RwLock};

/// The kernels in CUDA C++. Without them, those in CubeCL do their work.
pub const CUDA_KERNELS: &str = "cuda-kernels";
/// Large products through cuBLASLt. Without it, burn multiplies.
pub const CUBLASLT: &str = "cublaslt";
/// Replaying a decoding pass as a CUDA graph. Without it, each token launches every kernel.
pub const REPLAY: &str = "replay";
/// Compiling CUDA kernels to machine code. Without it, the driver gets PTX.
pub const CUBIN: &str = "cubin";
/// Tensor cores through `mma.sync` and `ldmatrix`. Without it, tiles use [`CMMA`].
pub const MMA: &str = "mma";
/// Tensor cores through cooperative matrices. Without it, tiles use plain arithmetic.
pub const CMMA: &str = "cmma";
/// Timing burn's products to find the fastest. Without it, its default one is used.
pub const AUTOTUNE: &str = "autotune";

/// The kernels that can give way to their references.
pub const KERNELS: [&str; 29] = [
    "project",
    "project_backward",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "attend",
    "attend_backward",
    "add_sinks",
    "cache_keys",
    "short_conv",
    "short_conv_backward",
    "delta_net",
    "delta_net_backward",
    "delta_net_cached",
    "route",
    "project_experts",
    "blend",
    "blend_backward",
    "gate",
    "gate_backward",
    "glu",
    "glu_backward",
    "log_probs",
    "draw",
    REPLAY,
    "sum_of_squares",
    "adamw",
    "adamw_8bit",
];

static DISABLED: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Turns these off for the whole process, and everything else on. A name is one of this
/// module's constants, or a kernel as [`Outcome`](crate::check::Outcome) names it, which then gives way
/// to its reference.
pub fn set_disabled(names: &[String]) {
    *DISABLED.write().unwrap_or_else(PoisonError::into_inner) = names.to_vec();
    #[cfg(feature = "cuda")]
    cuda_runtime::load_ptx(!enabled(CUBIN));
}

/// Whether `name` is in use.
pub fn enabled(name: &str) -> bool {
    !DISABLED.read().unwrap_or_else(PoisonError::into_inner).iter().any(|disabled| disabled == name)
}
