use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use burn::tensor::backend::Backend;

use super::widen;
use crate::Kernels;

/// See [`Kernels::gate`].
pub fn gate<B: Backend>(x: Tensor<B, 2>, logits: Tensor<B, 2>) -> Tensor<B, 2> {
    let dtype = x.dtype();
    (widen(x) * sigmoid(widen(logits))).cast(dtype)
}

/// See [`Kernels::gate_backward`].
pub fn gate_backward<B: Kernels>(
    x: Tensor<B, 2>,
    logits: Tensor<B, 2>,
    d_output: Tensor<B, 2>,
) -> [Tensor<B, 2>; 2] {
    let (dtype, is_per_row) = (d_output.dtype(), logits.dims()[1] == 1);
    let open = sigmoid(widen(logits));
    let dx = widen(d_output) * open.clone();
    let along = dx.clone() * widen(x);
    let along = if is_per_row { B::sum_along(along, 1) } else { along };
    [dx, along * (open.neg() + 1.0)].map(|gradient| gradient.cast(dtype))
}
