use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::attention::{Attention, AttentionTape};
use super::mlp::{Mlp, MlpTape};
use crate::loader::Loader;
use crate::{Error, ModelConfig};

/// The residual stream, `base + addend`. The sum waits for the next norm, which makes it on the way.
pub(crate) struct Stream<A: Ops> {
    base: Tensor<A, 2>,
    addend: Option<Tensor<A, 2>>,
}

impl<A: Ops> Stream<A> {
    pub fn new(base: Tensor<A, 2>) -> Self {
        Self { base, addend: None }
    }

    fn plus(base: Tensor<A, 2>, addend: Tensor<A, 2>) -> Self {
        Self { base, addend: Some(addend) }
    }

    /// The sum, and its norm.
    pub fn normalise(self, norm: &Norm<A::Plain>) -> [Tensor<A, 2>; 2] {
        ops::rms_norm(self.base, self.addend, norm)
    }
}

/// Attention and an MLP, each after a norm and beside the residual stream.
#[derive(Debug)]
pub(crate) struct DecoderLayer<B: Kernels> {
    attention_norm: Norm<B>,
    attention: Attention<B>,
    mlp_norm: Norm<B>,
    mlp: Mlp<B>,
}

pub(crate) struct LayerTape<B: Kernels> {
    /// The stream before the layer, from which all the rest can be computed again.
    pub input: Tensor<B, 2>,
    attention: AttentionTape<B>,
    middle: Tensor<B, 2>,
    mlp: MlpTape<B>,
}

impl<B: Nf4Backend> DecoderLayer<B> {
    pub fn load(loader: &mut Loader<'_, B>, name: &str, config: &ModelConfig) -> Result<Self, Error> {
        Ok(Self {
            attention_norm: loader.norm(&format!("{name}.input_layernorm"), config.hidden, config.epsilon)?,
            attention: Attention::load(loader, &format!("{name}.self_attn"), config)?,
            mlp_norm: loader.norm(
                &format!("{name}.post_attention_layernorm"),
                config.hidden,
                config.epsilon,
            )?,
            mlp: Mlp::load(loader, &format!("{name}.mlp"), config)?,
        })
    }
}

impl<B: Kernels> DecoderLayer<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, LayerTape<B>) {
        let [input, normed] = stream.normalise(&self.attention_norm);
        let (attended, attention) = self.attention.forward(normed, pass);
        let [middle, normed] = Stream::plus(input.clone(), attended).normalise(&self.mlp_norm);
        let (output, mlp) = self.mlp.forward(normed, pass);
        let tape = LayerTape { input: A::plain(input), attention, middle: A::plain(middle.clone()), mlp };
        (Stream::plus(middle, output), tape)
    }

    pub fn forward_cached(
        &self,
        stream: Stream<B>,
        pass: &Pass<'_, B>,
        cache: &mut Tensor<B, 2>,
    ) -> Stream<B> {
        let [input, normed] = stream.normalise(&self.attention_norm);
        let attended = self.attention.forward_cached(normed, pass, cache);
        let [middle, normed] = Stream::plus(input, attended).normalise(&self.mlp_norm);
        Stream::plus(middle, self.mlp.forward(normed, pass).0)
    }

    /// Adds to the adapter's gradients, and returns the input stream's if `wants_input` is set.
    pub fn backward(
        &self,
        tape: LayerTape<B>,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        wants_input: bool,
    ) -> Option<Tensor<B, 2>> {
        let d_normed = tape.mlp.backward(d_output.clone(), gradients);
        let d_middle = B::rms_norm_backward(tape.middle, &self.mlp_norm, d_normed, Some(d_output));
        let (projection, d_projected) = tape.attention.backward(d_middle.clone(), gradients);
        if !wants_input {
            projection.backward_to_adapters(d_projected, gradients);
            return None;
        }
        let d_normed = projection.backward(d_projected, gradients);
        Some(B::rms_norm_backward(tape.input, &self.attention_norm, d_normed, Some(d_middle)))
    }
}
