use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use burn::tensor::backend::Backend;

use super::{columns, widen};

fn halves<B: Backend>(gate_up: &Tensor<B, 2>) -> [Tensor<B, 2>; 2] {
    let width = gate_up.dims()[1] / 2;
    [0..width, width..2 * width].map(|half| widen(columns(gate_up, half)))
}

/// See [`Kernels::swiglu`](crate::Kernels::swiglu).
pub fn swiglu<B: Backend>(gate_up: Tensor<B, 2>) -> Tensor<B, 2> {
    let [gate, up] = halves(&gate_up);
    (gate.clone() * sigmoid(gate) * up).cast(gate_up.dtype())
}

/// See [`Kernels::swiglu_backward`](crate::Kernels::swiglu_backward).
pub fn swiglu_backward<B: Backend>(gate_up: Tensor<B, 2>, d_output: Tensor<B, 2>) -> Tensor<B, 2> {
    let ([gate, up], d_output) = (halves(&gate_up), widen(d_output));
    let open = sigmoid(gate.clone());
    let silu = gate * open.clone();
    let silu_derivative = open.clone() + silu.clone() * (open.neg() + 1.0);
    Tensor::cat(vec![d_output.clone() * up * silu_derivative, d_output * silu], 1).cast(gate_up.dtype())
}
