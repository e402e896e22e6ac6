//! Drawing tokens, on the host.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::sampler::draw_all;
use crate::{Draw, Drawn, to_floats};

/// See [`Kernels::draw`](crate::Kernels::draw).
pub fn draw<B: Backend>(logits: Tensor<B, 2>, draws: &[Draw]) -> Vec<Option<Drawn>> {
    let vocabulary = logits.dims()[1];
    draw_all(&to_floats(logits), vocabulary, draws)
}
