//! `x·sigmoid(logits)`, with a logit for each element or one for each row.

use burn::tensor::Tensor;
use kernels::ops::Ops;
use kernels::{Kernels, reference};

pub(super) struct GateTape<B: Kernels> {
    x: Tensor<B, 2>,
    logits: Tensor<B, 2>,
}

pub(super) fn gate<A: Ops>(x: Tensor<A, 2>, logits: Tensor<A, 2>) -> (Tensor<A, 2>, GateTape<A::Plain>) {
    let tape = GateTape { x: A::plain(x.clone()), logits: A::plain(logits.clone()) };
    let output = match A::ad_enabled(&x.device()) {
        true => reference::gate(x, logits),
        false => A::constant(A::Plain::gate(tape.x.clone(), tape.logits.clone())),
    };
    (output, tape)
}

impl<B: Kernels> GateTape<B> {
    /// The gradients of `x` and of the logits.
    pub fn backward(self, d_output: Tensor<B, 2>) -> [Tensor<B, 2>; 2] {
        B::gate_backward(self.x, self.logits, d_output)
    }
}
