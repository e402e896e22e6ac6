use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{DeltaNet, DeltaState, Kernels, Spans};
use nf4_quant::Nf4Backend;

use super::convolution::load_taps;
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::DeltaConfig;
use crate::loader::Loader;

/// Linear attention by the gated delta rule: a memory of fixed size in place of keys and values.
#[derive(Debug)]
pub(crate) struct Delta<B: Kernels> {
    input: Linear<B>,
    net: DeltaNet<B>,
    output: Linear<B>,
}

pub(crate) struct DeltaTape<B: Kernels> {
    net: DeltaNet<B>,
    spans: Spans,
    input: LinearTape<B>,
    projected: Tensor<B, 2>,
    output: LinearTape<B>,
}

impl<B: Nf4Backend> Delta<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &DeltaConfig) -> Result<Self, Error> {
        let net = DeltaNet {
            heads: config.heads,
            convolution: load_taps(loader, &config.convolution)?,
            decay_rates: loader.vector(&config.decay_rates)?.neg(),
            decay_biases: loader.vector(&config.decay_biases)?,
            norm: loader.norm(&config.norm)?,
        };
        let input = Linear::load(loader, &config.inputs)?;
        Ok(Self { input, net, output: Linear::load(loader, slice::from_ref(&config.output))? })
    }
}

impl<B: Kernels> Delta<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, DeltaTape<B>) {
        let (projected, input) = self.input.forward(x, pass);
        let (result, output) =
            self.output.forward(ops::delta_net(projected.clone(), &self.net, &pass.spans), pass);
        let (net, spans, projected) = (self.net.clone(), pass.spans.clone(), A::plain(projected));
        (result, DeltaTape { net, spans, input, projected, output })
    }

    /// Each span goes on from its slot of `state`.
    pub fn forward_cached(
        &self,
        x: Tensor<B, 2>,
        pass: &Pass<'_, B>,
        state: &mut DeltaState<B>,
        slots: &[usize],
    ) -> Tensor<B, 2> {
        let projected = self.input.forward(x, pass).0;
        self.output.forward(B::delta_net_cached(projected, &self.net, &pass.spans, state, slots), pass).0
    }
}

impl<B: Kernels> DeltaTape<B> {
    /// Goes back as far as the input projection, and returns its tape and its output's gradient.
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> (LinearTape<B>, Tensor<B, 2>) {
        let d_mixed = self.output.backward(d_output, gradients);
        (self.input, B::delta_net_backward(self.projected, &self.net, &self.spans, d_mixed))
    }
}
