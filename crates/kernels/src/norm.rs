//! The operands of an RMS norm.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// An RMS norm's frozen parameters.
#[derive(Debug, Clone)]
pub struct Norm<B: Backend> {
    /// `[width]`, f32.
    pub weight: Tensor<B, 1>,
    /// Added to the mean square.
    pub epsilon: f32,
}
