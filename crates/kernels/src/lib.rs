//! Fused operations for training language models, with their gradients, as burn backend extensions.
//!
//! ```
//! use burn::backend::Autodiff;
//! use burn::tensor::Tensor;
//! use kernels::{Activation, Cpu, ops};
//!
//! // One token, with its gate in the first half and its value in the second.
//! let x = Tensor::<Autodiff<Cpu>, 2>::from_floats([[0.0, 3.0]], &Default::default()).require_grad();
//! let gradients = ops::glu(x.clone(), Activation::Silu).sum().backward();
//! let dx = x.grad(&gradients).unwrap().into_data();
//! assert_eq!(dx.as_slice::<f32>().unwrap(), [1.5, 0.0]);
//! ```
//!
//! Each operation exists at three levels:
//!
//! - [`reference`](mod@reference) defines it in plain burn operations, for any backend.
//! - [`Kernels`] is a backend's own version, forward and backward. [`check`] holds it to the reference.
//! - [`ops`] joins the two directions for `Autodiff`.
//!
//! [`FrozenLinear`] is the product with a frozen weight as a burn module, on any backend.
//!
//! Activations are matrices with a row for each token, in f32, bf16 or f16. Norm weights, biases,
//! low-rank factors and their gradients are always f32. Operands of the wrong shape or type are a
//! programming error, and panic as burn's own operations do.

mod activation;
mod adamw;
mod backend;
mod balance;
mod blend;
pub mod check;
mod convolution;
pub mod cpu;
#[cfg(feature = "cube")]
pub mod cube;
mod delta;
mod divergence;
mod dropout;
mod experts;
mod frozen;
mod heads;
mod norm;
mod offload;
pub mod ops;
mod outputs;
mod packed_moments;
mod projection;
pub mod reference;
mod replay;
mod routing;
mod rows;
mod sampler;
mod simd;
mod softening;
mod spans;
mod tensors;
mod weight;

pub use activation::Activation;
pub use adamw::{AdamW, Moments};
pub use backend::Kernels;
pub use balance::Balance;
pub use blend::Blend;
pub use convolution::ShortConv;
pub use delta::{DeltaHeads, DeltaNet, DeltaState};
pub use divergence::{Divergence, Divergences, Logits};
pub use dropout::Dropout;
pub use experts::{ExpertProjection, Experts, InputRows};
pub use frozen::FrozenLinear;
pub use heads::{Heads, Rotary};
pub use norm::Norm;
pub use offload::Offloaded;
pub use outputs::{Attended, LogProbs, Projected};
pub use packed_moments::PackedMoments;
pub use projection::{LowRank, Part, Projection};
pub use replay::{DecodingPass, Replays};
pub use routing::{Router, Routing};
pub use sampler::{Draw, Drawn, Sampler};
pub use softening::Softening;
pub use spans::{Span, Spans};
pub use tensors::{Scalar, add_into, floats, indices, to_floats};
pub use weight::{PackedWeight, Weight};

/// The CPU backend.
pub type Cpu = burn_flex::Flex;

/// The CUDA backend. `cube::Gpu` over cubecl's own `CudaRuntime` works too, without cuBLASLt or the kernels in CUDA C++.
#[cfg(feature = "cuda")]
pub type Cuda = cube::Gpu<cuda_runtime::Runtime>;

/// The Vulkan and Metal backend.
#[cfg(feature = "wgpu")]
pub type Wgpu = cube::Gpu<cubecl::wgpu::WgpuRuntime>;
