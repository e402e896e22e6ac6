use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use super::widen;
use crate::{Blend, floats, indices};

/// The rows as `[tokens, per token, width]`, and their weights beside them.
fn by_token<B: Backend>(rows: Tensor<B, 2>, blend: &Blend) -> [Tensor<B, 3>; 2] {
    let (width, device) = (rows.dims()[1], rows.device());
    [
        widen(rows.select(0, indices(&blend.rows, &device))).reshape([
            blend.tokens(),
            blend.per_token,
            width,
        ]),
        floats(blend.weights.to_vec(), [blend.tokens(), blend.per_token, 1], DType::F32, &device),
    ]
}

/// See [`Kernels::blend`](crate::Kernels::blend).
pub fn blend<B: Backend>(rows: Tensor<B, 2>, blend: &Blend) -> Tensor<B, 2> {
    let dtype = rows.dtype();
    let [rows, weights] = by_token(rows, blend);
    (rows * weights).sum_dim(1).flatten(0, 1).cast(dtype)
}

/// See [`Kernels::blend_backward`](crate::Kernels::blend_backward).
pub fn blend_backward<B: Backend>(
    rows: Tensor<B, 2>,
    blend: &Blend,
    d_output: Tensor<B, 2>,
) -> [Tensor<B, 2>; 2] {
    let (dtype, entries) = (rows.dtype(), indices(&blend.entries(), &rows.device()));
    let ([rows, weights], d_output) = (by_token(rows, blend), widen(d_output).unsqueeze_dim::<3>(1));
    let d_rows = (d_output.clone() * weights).flatten::<2>(0, 1).cast(dtype).select(0, entries);
    [d_rows, (rows * d_output).sum_dim(2).flatten(1, 2)]
}
