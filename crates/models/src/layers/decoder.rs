use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{DeltaState, Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::attention::{Attention, AttentionTape};
use super::delta::{Delta, DeltaTape};
use super::mixture::{Mixture, MixtureTape};
use super::mlp::{Mlp, MlpTape};
use super::routing::{Balance, Routing};
use crate::config::MixerConfig;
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

/// A mixer of tokens and an MLP, each after a norm and beside the residual stream.
#[derive(Debug)]
pub(crate) struct DecoderLayer<B: Kernels> {
    mixer_norm: Norm<B>,
    mixer: Mixer<Attention<B>, Delta<B>>,
    mlp_norm: Norm<B>,
    mlp: FeedForward<Mlp<B>, Mixture<B>>,
}

/// These two hold a layer's parts, or their tapes.
#[derive(Debug)]
enum Mixer<A, D> {
    Attention(A),
    Delta(D),
}

#[derive(Debug)]
enum FeedForward<D, M> {
    Dense(D),
    Mixture(M),
}

/// What a layer remembers in generation.
#[derive(Debug)]
pub(crate) enum LayerCache<B: Kernels> {
    Keys(Tensor<B, 2>),
    State(DeltaState<B>),
}

pub(crate) struct LayerTape<B: Kernels> {
    /// The stream before the layer, from which all the rest can be computed again.
    pub input: Tensor<B, 2>,
    mixer: Mixer<AttentionTape<B>, DeltaTape<B>>,
    middle: Tensor<B, 2>,
    mlp: FeedForward<MlpTape<B>, MixtureTape<B>>,
}

impl<B: Kernels> LayerTape<B> {
    pub fn routing(&self) -> Option<&Routing> {
        if let FeedForward::Mixture(tape) = &self.mlp { Some(&tape.routing) } else { None }
    }
}

/// A part's output, with its tape as a variant.
fn tagged<Output, Tape, Tagged>((output, tape): (Output, Tape), tag: fn(Tape) -> Tagged) -> (Output, Tagged) {
    (output, tag(tape))
}

impl<B: Nf4Backend> DecoderLayer<B> {
    pub fn load(loader: &mut Loader<'_, B>, index: usize, config: &ModelConfig) -> Result<Self, Error> {
        let (name, hidden) = (|part: &str| format!("model.layers.{index}.{part}"), config.hidden);
        Ok(Self {
            mixer_norm: loader.norm(&name("input_layernorm"), hidden, config)?,
            mixer: match config.plan[index].mixer {
                MixerConfig::Attention { window } => {
                    Mixer::Attention(Attention::load(loader, &name("self_attn"), config, window)?)
                }
                MixerConfig::Delta(heads) => {
                    Mixer::Delta(Delta::load(loader, &name("linear_attn"), config, heads)?)
                }
            },
            mlp_norm: loader.norm(&name("post_attention_layernorm"), hidden, config)?,
            mlp: match config.plan[index].mixture {
                Some(mixture) => FeedForward::Mixture(Mixture::load(loader, &name("mlp"), hidden, mixture)?),
                None => FeedForward::Dense(Mlp::load(loader, &name("mlp"), hidden, config.mlp)?),
            },
        })
    }
}

impl<B: Kernels> DecoderLayer<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, LayerTape<B>) {
        let [input, normed] = stream.normalise(&self.mixer_norm);
        let (mixed, mixer) = match &self.mixer {
            Mixer::Attention(attention) => tagged(attention.forward(normed, pass), Mixer::Attention),
            Mixer::Delta(delta) => tagged(delta.forward(normed, pass), Mixer::Delta),
        };
        let [middle, normed] = Stream::plus(input.clone(), mixed).normalise(&self.mlp_norm);
        let (output, mlp) = match &self.mlp {
            FeedForward::Dense(mlp) => tagged(mlp.forward(normed, pass), FeedForward::Dense),
            FeedForward::Mixture(mixture) => tagged(mixture.forward(normed, pass), FeedForward::Mixture),
        };
        let tape = LayerTape { input: A::plain(input), mixer, middle: A::plain(middle.clone()), mlp };
        (Stream::plus(middle, output), tape)
    }

    /// `slots` says where each span's recurrent state is.
    pub fn forward_cached(
        &self,
        stream: Stream<B>,
        pass: &Pass<'_, B>,
        cache: &mut LayerCache<B>,
        slots: &[usize],
    ) -> Stream<B> {
        let [input, normed] = stream.normalise(&self.mixer_norm);
        let mixed = match (&self.mixer, cache) {
            (Mixer::Attention(attention), LayerCache::Keys(keys)) => {
                attention.forward_cached(normed, pass, keys)
            }
            (Mixer::Delta(delta), LayerCache::State(state)) => {
                delta.forward_cached(normed, pass, state, slots)
            }
            _ => panic!("the cache is another model's"),
        };
        let [middle, normed] = Stream::plus(input, mixed).normalise(&self.mlp_norm);
        let output = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(normed, pass).0,
            FeedForward::Mixture(mixture) => mixture.forward(normed, pass).0,
        };
        Stream::plus(middle, output)
    }

    /// Adds to the adapter's gradients, and returns the input stream's if `wants_input` is set.
    pub fn backward(
        &self,
        tape: LayerTape<B>,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        balance: Option<&Balance>,
        wants_input: bool,
    ) -> Option<Tensor<B, 2>> {
        let d_normed = match tape.mlp {
            FeedForward::Dense(tape) => tape.backward(d_output.clone(), gradients),
            FeedForward::Mixture(tape) => tape.backward(d_output.clone(), gradients, balance),
        };
        let d_middle = B::rms_norm_backward(tape.middle, &self.mlp_norm, d_normed, Some(d_output));
        let (projection, d_projected) = match tape.mixer {
            Mixer::Attention(tape) => tape.backward(d_middle.clone(), gradients),
            Mixer::Delta(tape) => tape.backward(d_middle.clone(), gradients),
        };
        if !wants_input {
            projection.backward_to_adapters(d_projected, gradients);
            return None;
        }
        let d_normed = projection.backward(d_projected, gradients);
        Some(B::rms_norm_backward(tape.input, &self.mixer_norm, d_normed, Some(d_middle)))
    }
}
