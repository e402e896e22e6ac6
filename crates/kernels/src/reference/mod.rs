//! Each of the [`Kernels`](crate::Kernels) in plain burn operations, which run on any backend.
//!
//! These say what the kernels compute. They are written to be read, and make no effort to be fast.

mod adamw;
mod adamw_8bit;
mod attention;
mod blend;
mod convolution;
mod delta;
mod divergence;
mod draw;
mod experts;
mod gate;
mod glu;
mod linear;
mod log_probs;
mod norm;
mod rope;
mod routing;

pub use adamw::{adamw, sum_of_squares};
pub use adamw_8bit::adamw_8bit;
pub(crate) use adamw_8bit::unpack;
pub use attention::{add_sinks, attend, attend_backward, cache_keys};
pub use blend::{blend, blend_backward};
pub use convolution::{short_conv, short_conv_backward};
pub use delta::{delta_net, delta_net_backward, delta_net_cached};
pub use divergence::divergence;
pub use draw::draw;
pub use experts::{project_experts, project_experts_backward};
pub use gate::{gate, gate_backward};
pub use glu::{glu, glu_backward};
pub use linear::{masked, project, project_backward};
pub use log_probs::log_probs;
pub use norm::{rms_norm, rms_norm_backward};
pub use rope::{rope, rope_backward};
pub use routing::{add_loads, route, route_backward};

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

fn widen<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Tensor<B, D> {
    tensor.cast(DType::F32)
}

fn columns<B: Backend>(matrix: &Tensor<B, 2>, range: Range<usize>) -> Tensor<B, 2> {
    matrix.clone().narrow(1, range.start, range.len())
}

fn rows<B: Backend>(matrix: &Tensor<B, 2>, range: Range<usize>) -> Tensor<B, 2> {
    matrix.clone().narrow(0, range.start, range.len())
}

/// `log Σ exp` along the last axis, which stays with length 1.
fn log_sum_exp<B: Backend, const D: usize>(values: Tensor<B, D>) -> Tensor<B, D> {
    let largest = values.clone().max_dim(D - 1);
    (values - largest.clone()).exp().sum_dim(D - 1).log() + largest
}
