use burn::tensor::Tensor;
use kernels::ops::Ops;
use kernels::{Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::stream::{Stream, scaled};
use super::{Pass, PassNorm};
use crate::Error;
use crate::description::{NormConfig, ResidualConfig};
use crate::loader::Loader;

/// What joins a mixer or an MLP, its branch, to the residual stream.
#[derive(Debug)]
pub(super) struct Residual<B: Kernels> {
    pre_norm: Option<(Norm<B>, NormConfig)>,
    post_norm: Option<(Norm<B>, NormConfig)>,
    scale: f32,
}

pub(super) struct ResidualTape<B: Kernels> {
    /// The stream before the branch.
    pub input: Tensor<B, 2>,
    pre_norm: Option<PassNorm<B>>,
    /// With the branch's output, which it normalises.
    post_norm: Option<(PassNorm<B>, Tensor<B, 2>)>,
    scale: f32,
}

impl<B: Nf4Backend> Residual<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &ResidualConfig) -> Result<Self, Error> {
        let mut load = |norm: &Option<NormConfig>| {
            norm.clone().map(|config| loader.norm(&config).map(|norm| (norm, config))).transpose()
        };
        Ok(Self {
            pre_norm: load(&config.pre_norm)?,
            post_norm: load(&config.post_norm)?,
            scale: config.scale,
        })
    }
}

fn in_pass<A: Ops>(
    norm: &Option<(Norm<A::Plain>, NormConfig)>,
    pass: &Pass<'_, A>,
) -> Option<PassNorm<A::Plain>> {
    norm.as_ref().map(|(frozen, config)| PassNorm::new(frozen, config, 1.0, pass))
}

impl<B: Kernels> Residual<B> {
    /// Whether the backward pass needs the branch's output.
    pub fn needs_output(&self) -> bool {
        self.post_norm.is_some()
    }

    /// The stream's value, and the branch's input.
    pub fn split<A: Ops<Plain = B>>(&self, stream: Stream<A>, pass: &Pass<'_, A>) -> [Tensor<A, 2>; 2] {
        match in_pass(&self.pre_norm, pass) {
            Some(norm) => norm.forward(stream, pass),
            None => {
                let sum = stream.sum();
                [sum.clone(), sum]
            }
        }
    }

    /// The whole tape, unless it [`needs_output`](Self::needs_output).
    pub fn tape<A: Ops<Plain = B>>(&self, input: Tensor<B, 2>, pass: &Pass<'_, A>) -> ResidualTape<B> {
        ResidualTape { input, pre_norm: in_pass(&self.pre_norm, pass), post_norm: None, scale: self.scale }
    }

    /// Adds the branch's `output` to the stream's value.
    pub fn join<A: Ops<Plain = B>>(
        &self,
        input: Tensor<A, 2>,
        mut output: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, ResidualTape<B>) {
        let mut tape = self.tape(A::plain(input.clone()), pass);
        if let Some(norm) = in_pass(&self.post_norm, pass) {
            let [sum, normed] = norm.forward(Stream::new(output), pass);
            (tape.post_norm, output) = (Some((norm, A::plain(sum))), normed);
        }
        (Stream::plus(input, scaled(output, self.scale)), tape)
    }
}

/// These two also add a trained norm's gradient to `gradients`.
impl<B: Kernels> ResidualTape<B> {
    /// The gradient of the branch's output, from that of the stream after it.
    pub fn join_backward(&mut self, d_stream: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        let d_output = scaled(d_stream, self.scale);
        match self.post_norm.take() {
            Some((norm, output)) => norm.backward(output, d_output, None, gradients),
            None => d_output,
        }
    }

    /// The gradient of the stream before the branch, from those of the branch's input and of the stream after it.
    pub fn split_backward(
        self,
        d_branch: Tensor<B, 2>,
        d_stream: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> Tensor<B, 2> {
        match self.pre_norm {
            Some(norm) => norm.backward(self.input, d_branch, Some(d_stream), gradients),
            None => d_branch + d_stream,
        }
    }
}
