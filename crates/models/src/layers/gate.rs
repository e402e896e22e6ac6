//! `x·sigmoid(logits)`, with a logit for each element or one for each row.

use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Tensor};
use kernels::Kernels;
use kernels::ops::Ops;

pub(super) struct GateTape<B: Kernels> {
    x: Tensor<B, 2>,
    logits: Tensor<B, 2>,
}

pub(super) fn gate<A: Ops>(x: Tensor<A, 2>, logits: Tensor<A, 2>) -> (Tensor<A, 2>, GateTape<A::Plain>) {
    let (dtype, tape) = (x.dtype(), GateTape { x: A::plain(x.clone()), logits: A::plain(logits.clone()) });
    ((x.cast(DType::F32) * sigmoid(logits.cast(DType::F32))).cast(dtype), tape)
}

impl<B: Kernels> GateTape<B> {
    /// The gradients of `x` and of the logits.
    pub fn backward(self, d_output: Tensor<B, 2>) -> [Tensor<B, 2>; 2] {
        let (dtype, is_per_row) = (d_output.dtype(), self.logits.dims()[1] == 1);
        let open = sigmoid(self.logits.cast(DType::F32));
        let dx = d_output.cast(DType::F32) * open.clone();
        let along = dx.clone() * self.x.cast(DType::F32);
        let along = if is_per_row { B::sum_along(along, 1) } else { along };
        [dx, along * (open.neg() + 1.0)].map(|gradient| gradient.cast(dtype))
    }
}
