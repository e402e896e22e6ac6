//! The results of the kernels that return more than one tensor.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// The result of [`Kernels::project`](crate::Kernels::project).
#[derive(Debug, Clone)]
pub struct Projected<B: Backend> {
    /// `[tokens, outputs]`.
    pub output: Tensor<B, 2>,
    /// `scale·dropout(x)·Aᵀ` of each adapter, side by side, for the backward pass.
    pub reduced: Option<Tensor<B, 2>>,
}

/// The result of [`Kernels::attend`](crate::Kernels::attend).
#[derive(Debug, Clone)]
pub struct Attended<B: Backend> {
    /// `[tokens, query heads · size]`.
    pub output: Tensor<B, 2>,
    /// `[tokens, query heads]`, f32: the softmax's log-denominators, for the backward pass.
    pub log_sum_exp: Tensor<B, 2>,
}

/// The result of [`Kernels::log_probs`](crate::Kernels::log_probs).
#[derive(Debug, Clone)]
pub struct LogProbs<B: Backend> {
    /// `[rows]`, f32.
    pub values: Tensor<B, 1>,
    /// The same for each row's likeliest token. Where that is the target, the two are equal.
    pub best: Tensor<B, 1>,
    /// `[rows, width]`, f32: each value's gradient for its own hidden state. It does not depend on
    /// the loss, so finding it now spares the backward pass from computing the logits again.
    pub d_hidden: Option<Tensor<B, 2>>,
}
