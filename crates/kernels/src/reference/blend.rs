use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::widen;
use crate::{Blend, indices};

/// The rows as `[tokens, per token, width]`, and their weights beside them.
fn by_token<B: Backend>(rows: Tensor<B, 2>, blend: &Blend<B>) -> [Tensor<B, 3>; 2] {
    let ([tokens, per_token], width) = ([blend.tokens(), blend.per_token], rows.dims()[1]);
    [
        widen(rows.select(0, blend.rows.clone())).reshape([tokens, per_token, width]),
        blend.all_weights().reshape([tokens, per_token, 1]),
    ]
}

/// See [`Kernels::blend`](crate::Kernels::blend).
pub fn blend<B: Backend>(rows: Tensor<B, 2>, blend: &Blend<B>) -> Tensor<B, 2> {
    let dtype = rows.dtype();
    let [rows, weights] = by_token(rows, blend);
    (rows * weights).sum_dim(1).flatten(0, 1).cast(dtype)
}

/// See [`Kernels::blend_backward`](crate::Kernels::blend_backward).
pub fn blend_backward<B: Backend>(
    rows: Tensor<B, 2>,
    blend: &Blend<B>,
    d_output: Tensor<B, 2>,
) -> [Tensor<B, 2>; 2] {
    let (dtype, entries) = (rows.dtype(), indices(&blend.entries(), &rows.device()));
    let ([rows, weights], d_output) = (by_token(rows, blend), widen(d_output).unsqueeze_dim::<3>(1));
    let d_rows = (d_output.clone() * weights).flatten::<2>(0, 1).cast(dtype).select(0, entries);
    [d_rows, (rows * d_output).sum_dim(2).flatten(1, 2)]
}
