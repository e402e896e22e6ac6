use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::stream::{Stream, scaled};
use crate::Error;
use crate::description::{NormConfig, ResidualConfig};
use crate::loader::Loader;

/// What joins a mixer or an MLP, its branch, to the residual stream.
#[derive(Debug)]
pub(super) struct Residual<B: Kernels> {
    pre_norm: Option<Norm<B>>,
    post_norm: Option<Norm<B>>,
    scale: f32,
}

pub(super) struct ResidualTape<B: Kernels> {
    /// The stream before the branch.
    pub input: Tensor<B, 2>,
    /// The branch's output, if a norm follows it.
    pub output: Option<Tensor<B, 2>>,
}

impl<B: Nf4Backend> Residual<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &ResidualConfig) -> Result<Self, Error> {
        let mut load = |norm: &Option<NormConfig>| norm.as_ref().map(|norm| loader.norm(norm)).transpose();
        Ok(Self {
            pre_norm: load(&config.pre_norm)?,
            post_norm: load(&config.post_norm)?,
            scale: config.scale,
        })
    }
}

impl<B: Kernels> Residual<B> {
    /// Whether the backward pass needs the branch's output.
    pub fn needs_output(&self) -> bool {
        self.post_norm.is_some()
    }

    /// The stream's value, and the branch's input.
    pub fn split<A: Ops<Plain = B>>(&self, stream: Stream<A>) -> [Tensor<A, 2>; 2] {
        match &self.pre_norm {
            Some(norm) => stream.normalise(norm),
            None => {
                let sum = stream.sum();
                [sum.clone(), sum]
            }
        }
    }

    /// Adds the branch's `output` to the stream's value.
    pub fn join<A: Ops<Plain = B>>(
        &self,
        input: Tensor<A, 2>,
        output: Tensor<A, 2>,
    ) -> (Stream<A>, ResidualTape<B>) {
        let saved = self.needs_output().then(|| A::plain(output.clone()));
        let output = match &self.post_norm {
            Some(norm) => {
                let [_, normed] = ops::rms_norm(output, None, norm);
                normed
            }
            None => output,
        };
        let stream = Stream::plus(input.clone(), scaled(output, self.scale));
        (stream, ResidualTape { input: A::plain(input), output: saved })
    }

    /// The gradient of the branch's `output`, from that of the stream after it.
    pub fn join_backward(&self, output: Option<Tensor<B, 2>>, d_stream: Tensor<B, 2>) -> Tensor<B, 2> {
        let d_output = scaled(d_stream, self.scale);
        match output.zip(self.post_norm.as_ref()) {
            Some((output, norm)) => B::rms_norm_backward(output, norm, d_output, None),
            None => d_output,
        }
    }

    /// The gradient of the stream's `input`, from those of the branch's input and of the stream after it.
    pub fn split_backward(
        &self,
        input: Tensor<B, 2>,
        d_branch: Tensor<B, 2>,
        d_stream: Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        match &self.pre_norm {
            Some(norm) => B::rms_norm_backward(input, norm, d_branch, Some(d_stream)),
            None => d_branch + d_stream,
        }
    }
}
