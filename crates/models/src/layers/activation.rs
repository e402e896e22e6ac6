//! `activation(gate)·up`, of a matrix that has the gates' columns and then the others.

use std::f32::consts::FRAC_2_PI;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::Kernels;
use kernels::ops::{self, Ops};

use crate::description::Activation;

/// GELU is about `x·(1 + tanh(√(2/π)·(x + CUBIC·x³)))/2`.
const CUBIC: f32 = 0.044_715;

pub(super) fn forward<A: Ops>(activation: Activation, gate_up: Tensor<A, 2>) -> Tensor<A, 2> {
    match activation {
        Activation::Silu => ops::swiglu(gate_up),
        Activation::GeluTanh => {
            let (dtype, [gate, up]) = (gate_up.dtype(), halves(gate_up));
            ((tanh(gate.clone()) + 1.0) * gate * up * 0.5).cast(dtype)
        }
    }
}

/// The gradient of `gate_up`.
pub(super) fn backward<B: Kernels>(
    activation: Activation,
    gate_up: Tensor<B, 2>,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    match activation {
        Activation::Silu => B::swiglu_backward(gate_up, d_output),
        Activation::GeluTanh => {
            let (dtype, [gate, up]) = (gate_up.dtype(), halves(gate_up));
            let (d_output, tanh) = (d_output.cast(DType::F32) * 0.5, tanh(gate.clone()));
            let d_inner = (gate.clone().square() * (3.0 * CUBIC) + 1.0) * FRAC_2_PI.sqrt();
            let derivative =
                (tanh.clone().square().neg() + 1.0) * d_inner * gate.clone() + tanh.clone() + 1.0;
            Tensor::cat(vec![d_output.clone() * up * derivative, d_output * gate * (tanh + 1.0)], 1)
                .cast(dtype)
        }
    }
}

/// In f32.
fn halves<A: Backend>(gate_up: Tensor<A, 2>) -> [Tensor<A, 2>; 2] {
    let (width, gate_up) = (gate_up.dims()[1] / 2, gate_up.cast(DType::F32));
    [0, width].map(|start| gate_up.clone().narrow(1, start, width))
}

fn tanh<A: Backend>(x: Tensor<A, 2>) -> Tensor<A, 2> {
    ((x.clone().square() * CUBIC + 1.0) * x * FRAC_2_PI.sqrt()).tanh()
}
