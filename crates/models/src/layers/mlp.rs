use std::slice;

use burn::tensor::Tensor;
use kernels::Kernels;
use kernels::ops::{self, Ops};
use nf4_quant::Nf4Backend;

use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{Activation, MlpConfig};
use crate::loader::Loader;

/// `down(activation(gate(x))·up(x))`.
#[derive(Debug)]
pub(crate) struct Mlp<B: Kernels> {
    gate_up: Linear<B>,
    activation: Activation,
    down: Linear<B>,
}

pub(crate) struct MlpTape<B: Kernels> {
    gate_up: LinearTape<B>,
    gated: Tensor<B, 2>,
    activation: Activation,
    down: LinearTape<B>,
}

impl<B: Nf4Backend> Mlp<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &MlpConfig) -> Result<Self, Error> {
        let gate_up = Linear::load(loader, &config.gate_up)?;
        let down = Linear::load(loader, slice::from_ref(&config.down))?;
        Ok(Self { gate_up, activation: config.activation, down })
    }
}

impl<B: Kernels> Mlp<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, MlpTape<B>) {
        let (gated, gate_up) = self.gate_up.forward(x, pass);
        let (output, down) = self.down.forward(ops::glu(gated.clone(), self.activation), pass);
        (output, MlpTape { gate_up, gated: A::plain(gated), activation: self.activation, down })
    }

    /// The tape alone. The backward pass does not need the output, which is a third of the work.
    pub fn tape(&self, x: Tensor<B, 2>, pass: &Pass<'_, B>) -> MlpTape<B> {
        let (gated, gate_up) = self.gate_up.forward(x, pass);
        let down = self.down.tape(ops::glu(gated.clone(), self.activation), pass);
        MlpTape { gate_up, gated, activation: self.activation, down }
    }
}

impl<B: Kernels> MlpTape<B> {
    pub fn backward(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        let d_gated = B::glu_backward(self.gated, self.activation, self.down.backward(d_output, gradients));
        self.gate_up.backward(d_gated, gradients)
    }
}
