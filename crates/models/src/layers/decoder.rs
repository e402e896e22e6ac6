use burn::tensor::Tensor;
use kernels::ops::Ops;
use kernels::{Balance, DeltaState, Kernels, Spans};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::attention::{Attention, AttentionTape};
use super::convolution::{Convolution, ConvolutionTape, RecentRows};
use super::delta::{Delta, DeltaTape};
use super::layer_inputs::{LayerInput, LayerInputTape};
use super::mixture::{Mixture, MixtureTape};
use super::mlp::{Mlp, MlpTape};
use super::residual::{Residual, ResidualTape};
use super::stream::{Stream, rows_of, scaled, stacked};
use crate::Error;
use crate::description::{FeedForwardConfig, LayerConfig, MixerConfig};
use crate::loader::Loader;

/// A mixer of tokens and an MLP, each of which adds to the residual stream.
#[derive(Debug)]
pub(crate) struct DecoderLayer<B: Kernels> {
    /// The index of its first linear layer among the model's.
    pub first_linear: usize,
    mixer_residual: Residual<B>,
    mixer: Mixer<Attention<B>, Delta<B>, Convolution<B>>,
    mlp_residual: Residual<B>,
    mlp: FeedForward<Mlp<B>, Mixture<B>>,
    layer_input: Option<LayerInput<B>>,
    output_scale: f32,
}

/// These two hold a layer's parts, or their tapes.
#[derive(Debug)]
enum Mixer<A, D, C> {
    Attention(A),
    Delta(D),
    Convolution(C),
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
    Recent(RecentRows<B>),
    /// It reads an earlier layer's.
    Borrowed,
}

/// The tape of a layer's first half.
pub(crate) struct MixerTape<B: Kernels> {
    residual: ResidualTape<B>,
    mixer: Mixer<AttentionTape<B>, DeltaTape<B>, ConvolutionTape<B>>,
}

/// The tape of its second half.
pub(crate) struct FeedForwardTape<B: Kernels> {
    residual: ResidualTape<B>,
    mlp: FeedForward<MlpTape<B>, MixtureTape<B>>,
    layer_input: Option<LayerInputTape<B>>,
}

impl<B: Kernels> MixerTape<B> {
    /// The stream before the layer, from which all the rest can be computed again.
    pub fn into_input(self) -> Tensor<B, 2> {
        self.residual.input
    }
}

impl<B: Kernels> FeedForwardTape<B> {
    /// Counts a mixture's routing towards `balance`.
    pub fn add_loads(&self, balance: Option<&mut Balance<B>>) {
        if let (FeedForward::Mixture(tape), Some(balance)) = (&self.mlp, balance) {
            B::add_loads(balance, &tape.routing);
        }
    }
}

/// A part's output, with its tape as a variant.
fn tagged<Output, Tape, Tagged>((output, tape): (Output, Tape), tag: fn(Tape) -> Tagged) -> (Output, Tagged) {
    (output, tag(tape))
}

impl<B: Nf4Backend> DecoderLayer<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &LayerConfig) -> Result<Self, Error> {
        Ok(Self {
            first_linear: loader.linears.len(),
            mixer_residual: Residual::load(loader, &config.mixer_residual)?,
            mixer: match &config.mixer {
                MixerConfig::Attention(attention) => Mixer::Attention(Attention::load(loader, attention)?),
                MixerConfig::Delta(delta) => Mixer::Delta(Delta::load(loader, delta)?),
                MixerConfig::Convolution(own) => Mixer::Convolution(Convolution::load(loader, own)?),
            },
            mlp_residual: Residual::load(loader, &config.mlp_residual)?,
            mlp: match &config.mlp {
                FeedForwardConfig::Dense(mlp) => FeedForward::Dense(Mlp::load(loader, mlp)?),
                FeedForwardConfig::Mixture(mixture) => FeedForward::Mixture(Mixture::load(loader, mixture)?),
            },
            layer_input: config.layer_input.as_ref().map(|own| LayerInput::load(loader, own)).transpose()?,
            output_scale: match &config.output_scale {
                Some(own) => loader.checkpoint.take_floats(&own.name, &own.shape)?.iter::<f32>().product(),
                None => 1.0,
            },
        })
    }
}

impl<B: Kernels> DecoderLayer<B> {
    /// The first half: tokens look at one another.
    pub fn mixer_forward<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, MixerTape<B>) {
        let [input, normed] = self.mixer_residual.split(stream, pass);
        let (mixed, mixer) = match &self.mixer {
            Mixer::Attention(attention) => tagged(attention.forward(normed, pass), Mixer::Attention),
            Mixer::Delta(delta) => tagged(delta.forward(normed, pass), Mixer::Delta),
            Mixer::Convolution(own) => tagged(own.forward(normed, pass), Mixer::Convolution),
        };
        let (stream, residual) = self.mixer_residual.join(input, mixed, pass);
        (stream, MixerTape { residual, mixer })
    }

    /// The layer whose cache it uses, if not its own.
    pub fn lender(&self) -> Option<usize> {
        if let Mixer::Attention(attention) = &self.mixer { attention.lender() } else { None }
    }

    /// The first half in generation. `slots` says where each span's recurrent state is.
    pub fn mixer_cached(
        &self,
        stream: Stream<B>,
        pass: &Pass<'_, B>,
        cache: &mut LayerCache<B>,
        (slots, window_spans): (&[usize], &Spans),
    ) -> Stream<B> {
        let [input, normed] = self.mixer_residual.split(stream, pass);
        let mixed = match (&self.mixer, cache) {
            (Mixer::Attention(attention), LayerCache::Keys(keys)) => {
                attention.forward_cached(normed, pass, keys, window_spans)
            }
            (Mixer::Delta(delta), LayerCache::State(state)) => {
                delta.forward_cached(normed, pass, state, slots)
            }
            (Mixer::Convolution(own), LayerCache::Recent(recent)) => {
                own.forward_cached(normed, pass, recent, slots)
            }
            _ => panic!("the cache is another model's"),
        };
        self.mixer_residual.join(input, mixed, pass).0
    }

    /// The second half, which takes each token alone. So it can be given any of the rows, or with per-layer
    /// embeddings any run of them.
    pub fn mlp_forward<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, FeedForwardTape<B>) {
        let [input, normed] = self.mlp_residual.split(stream, pass);
        let (output, mlp) = match &self.mlp {
            FeedForward::Dense(mlp) => tagged(mlp.forward(normed, pass), FeedForward::Dense),
            FeedForward::Mixture(mixture) => tagged(mixture.forward(normed, pass), FeedForward::Mixture),
        };
        let ((mut stream, residual), mut layer_input) = (self.mlp_residual.join(input, output, pass), None);
        if let Some(branch) = &self.layer_input {
            (stream, layer_input) = tagged(branch.forward(stream, pass), Some);
        }
        if self.output_scale != 1.0 {
            stream = Stream::new(stream.sum() * self.output_scale);
        }
        (stream, FeedForwardTape { residual, mlp, layer_input })
    }

    /// The same a chunk of rows at a time, keeping no tape. Its routings count towards `balance`.
    pub fn mlp_without_tape<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
        mut balance: Option<&mut Balance<B>>,
    ) -> Stream<A> {
        let chunks = stream.chunks(pass.chunk_rows).map(|(rows, chunk)| {
            let (output, tape) = self.mlp_forward(chunk, &pass.starting_at(rows.start));
            tape.add_loads(balance.as_deref_mut());
            output
        });
        Stream::join(chunks.collect())
    }

    /// Adds to the adapter's gradients, and returns that of the stream before the MLP.
    pub fn mlp_backward(
        &self,
        mut tape: FeedForwardTape<B>,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        balance: Option<&Balance<B>>,
    ) -> Tensor<B, 2> {
        let mut d_output = scaled(d_output, self.output_scale);
        if let Some((branch, tape)) = self.layer_input.as_ref().zip(tape.layer_input) {
            d_output = branch.backward(tape, d_output, gradients);
        }
        let d_branch = tape.residual.join_backward(d_output.clone(), gradients);
        let d_normed = match tape.mlp {
            FeedForward::Dense(tape) => tape.backward(d_branch, gradients),
            FeedForward::Mixture(tape) => tape.backward(d_branch, gradients, balance),
        };
        tape.residual.split_backward(d_normed, d_output, gradients)
    }

    /// The same for a `stream` whose tape was not kept. Each chunk's is made, used and dropped in turn.
    pub fn mlp_recomputed_backward(
        &self,
        (stream, pass): (Stream<B>, &Pass<'_, B>),
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        balance: Option<&Balance<B>>,
    ) -> Tensor<B, 2> {
        let chunks = stream.chunks(pass.chunk_rows).map(|(rows, chunk)| {
            let pass = pass.starting_at(rows.start);
            let tape = match &self.mlp {
                FeedForward::Dense(mlp)
                    if !self.mlp_residual.needs_output() && self.layer_input.is_none() =>
                {
                    let [input, normed] = self.mlp_residual.split(chunk, &pass);
                    let mlp = FeedForward::Dense(mlp.tape(normed, &pass));
                    FeedForwardTape { residual: self.mlp_residual.tape(input, &pass), mlp, layer_input: None }
                }
                _ => self.mlp_forward(chunk, &pass).1,
            };
            self.mlp_backward(tape, rows_of(d_output.clone(), &rows), gradients, balance)
        });
        stacked(chunks.collect())
    }

    /// Adds to the adapter's gradients, and returns the input stream's if `wants_input` is set.
    pub fn mixer_backward(
        &self,
        mut tape: MixerTape<B>,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        wants_input: bool,
    ) -> Option<Tensor<B, 2>> {
        let d_branch = tape.residual.join_backward(d_output.clone(), gradients);
        let (projection, d_projected) = match tape.mixer {
            Mixer::Attention(tape) => tape.backward(d_branch, gradients),
            Mixer::Delta(tape) => tape.backward(d_branch, gradients),
            Mixer::Convolution(tape) => tape.backward(d_branch, gradients),
        };
        if !wants_input {
            projection.backward_to_adapters(d_projected, gradients);
            return None;
        }
        let d_normed = projection.backward(d_projected, gradients);
        Some(tape.residual.split_backward(d_normed, d_output, gradients))
    }
}
