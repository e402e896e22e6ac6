use std::f32::consts::FRAC_2_PI;

use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use burn::tensor::backend::Backend;

use super::{columns, widen};
use crate::Activation;

/// The gates and the values, as they are stored.
fn halves<B: Backend>(gate_up: &Tensor<B, 2>, activation: Activation) -> [Tensor<B, 2>; 2] {
    let [rows, width] = [gate_up.dims()[0], gate_up.dims()[1] / 2];
    let pairs = || widen(gate_up.clone()).reshape([rows, width, 2]);
    [0, 1].map(|half| match activation.limit() {
        Some(_) => pairs().narrow(2, half, 1).reshape([rows, width]),
        None => widen(columns(gate_up, half * width..(half + 1) * width)),
    })
}

fn clamped<B: Backend>([gate, up]: [Tensor<B, 2>; 2], activation: Activation) -> [Tensor<B, 2>; 2] {
    match activation.limit() {
        Some(limit) => [gate.clamp_max(limit), up.clamp(-limit, limit) + 1.0],
        None => [gate, up],
    }
}

/// The share of the gate that passes, and the derivative of that share.
fn opening<B: Backend>(gate: Tensor<B, 2>, activation: Activation) -> [Tensor<B, 2>; 2] {
    const CUBIC: f32 = 0.044_715;
    let slope = match activation {
        Activation::Silu => 1.0,
        Activation::ClampedSilu { slope, .. } => slope,
        Activation::GeluTanh => {
            let inner = (gate.clone().square() * CUBIC + 1.0) * gate.clone() * FRAC_2_PI.sqrt();
            let d_inner = (gate.square() * (3.0 * CUBIC) + 1.0) * FRAC_2_PI.sqrt();
            // `(1 + tanh(x)) / 2` is `sigmoid(2x)`, which loses nothing where the tanh is near 1 or -1.
            let [open, closed] = [2.0, -2.0].map(|factor| sigmoid(inner.clone() * factor));
            return [open.clone(), open * closed * d_inner * 2.0];
        }
    };
    let open = sigmoid(gate * slope);
    [open.clone(), open.clone() * (open.neg() + 1.0) * slope]
}

/// See [`Kernels::glu`](crate::Kernels::glu).
pub fn glu<B: Backend>(gate_up: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
    let [gate, up] = clamped(halves(&gate_up, activation), activation);
    let [open, _] = opening(gate.clone(), activation);
    (gate * open * up).cast(gate_up.dtype())
}

/// See [`Kernels::glu_backward`](crate::Kernels::glu_backward).
pub fn glu_backward<B: Backend>(
    gate_up: Tensor<B, 2>,
    activation: Activation,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let (stored, d_output) = (halves(&gate_up, activation), widen(d_output));
    let [gate, up] = clamped(stored.clone(), activation);
    let [open, d_open] = opening(gate.clone(), activation);
    let d_gate = d_output.clone() * up * (open.clone() + gate.clone() * d_open);
    let d_up = d_output * gate * open;
    let Some(limit) = activation.limit() else {
        return Tensor::cat(vec![d_gate, d_up], 1).cast(gate_up.dtype());
    };
    let [gate, up] = stored;
    let both =
        [(d_gate, gate), (d_up, up.abs())].map(|(own, size)| own.mask_fill(size.greater_elem(limit), 0.0));
    Tensor::stack::<3>(both.into(), 2).flatten(1, 2).cast(gate_up.dtype())
}
