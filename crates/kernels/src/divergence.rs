//! The operands and results of a divergence between two models' predictions.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::Weight;

/// The generalised Jensen-Shannon divergence of a student's distribution `q` from a teacher's `p`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Divergence {
    /// At 0 it is `KL(p‖q)`, and at 1 `KL(q‖p)`. Between them it is `β·KL(p‖m) + (1 - β)·KL(q‖m)`, where
    /// `m = β·p + (1 - β)·q`.
    pub beta: f32,
    /// What both models' logits are divided by.
    pub temperature: f32,
}

impl Divergence {
    /// `KL(p‖q)`, at a temperature of 1.
    pub const FORWARD_KL: Self = Self { beta: 0.0, temperature: 1.0 };

    /// The rows whose logits exist at one time. Fewer than 96 do not pay for reading a head again.
    pub(crate) fn chunk_rows(vocabulary: usize) -> usize {
        ((1 << 23) / vocabulary).clamp(96, 1024)
    }

    /// The memory that a chunk of at most `rows` takes while it is worked on.
    pub fn working_bytes(rows: usize, vocabulary: usize, is_gpu: bool) -> usize {
        // The CPU has both sets of logits and the gradient in bf16. The reference keeps its steps too.
        rows.min(Self::chunk_rows(vocabulary)) * vocabulary * if is_gpu { 36 } else { 10 }
    }
}

/// The logits `hidden·headᵀ`, not yet computed.
#[derive(Debug, Clone)]
pub struct Logits<B: Backend> {
    /// `[rows, width]`.
    pub hidden: Tensor<B, 2>,
    /// `[vocabulary, width]`.
    pub head: Weight<B>,
    /// The soft cap that they go under, before any temperature.
    pub cap: Option<f32>,
}

impl<B: Backend> Logits<B> {
    /// The rows, and the tokens that both heads have. One head may be padded with more.
    pub(crate) fn shape_with(&self, other: &Self) -> [usize; 2] {
        let rows = self.hidden.dims()[0];
        for Self { hidden, head, .. } in [self, other] {
            assert_eq!(hidden.dims(), [rows, head.dims()[1]], "the hidden states' shape");
        }
        [rows, self.head.dims()[0].min(other.head.dims()[0])]
    }
}

/// The result of [`Kernels::divergence`](crate::Kernels::divergence). All of it is f32.
#[derive(Debug, Clone)]
pub struct Divergences<B: Backend> {
    /// `[rows]`.
    pub values: Tensor<B, 1>,
    /// `[rows, width]`: each value's gradient for the student's hidden state.
    pub d_hidden: Option<Tensor<B, 2>>,
    /// `[rows, tokens]`: its gradient for the student's uncapped logits of the tokens that were named, if any were.
    pub d_logits: Option<Tensor<B, 2>>,
}
