//! What a decoder layer is made of.

use std::slice;

use kernels::{Activation, DeltaHeads};

use super::attention::{AttentionConfig, QueryKeyNorms};
use super::norm::{NormConfig, ResidualConfig};
use super::tensors::{MatrixSpec, VectorSpec};

/// A mixer of tokens and then an MLP, each of which adds to the residual stream.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// How tokens learn of those before them.
    pub mixer: MixerConfig,
    /// How the mixer is joined to the stream.
    pub mixer_residual: ResidualConfig,
    /// What takes each token alone.
    pub mlp: FeedForwardConfig,
    /// How that is joined to the stream.
    pub mlp_residual: ResidualConfig,
    /// What follows that, in a model with per-layer embeddings.
    pub layer_input: Option<LayerInputConfig>,
    /// One number, which the whole stream is multiplied by at the end.
    pub output_scale: Option<VectorSpec>,
}

/// A third branch, which mixes in the layer's own embedding `e`: `output(activation(gate(x))·e)`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LayerInputConfig {
    /// The projection from the stream.
    pub gate: MatrixSpec,
    /// What that goes through.
    pub activation: Activation,
    /// The projection back to the stream.
    pub output: MatrixSpec,
    /// How it is joined to the stream.
    pub residual: ResidualConfig,
}

/// Every layer's own embedding of a token, side by side: `(√width·table[token] + norm(projection(embedding)))/√2`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LayerEmbeddingsConfig {
    /// A row for each token. It is never quantised or adapted.
    pub table: MatrixSpec,
    /// From the ordinary embedding.
    pub projection: MatrixSpec,
    /// Over each layer's part of that.
    pub norm: NormConfig,
}

/// The first half of a layer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum MixerConfig {
    /// Softmax attention.
    Attention(Box<AttentionConfig>),
    /// Linear attention by the gated delta rule.
    Delta(Box<DeltaConfig>),
    /// A gated convolution over a few tokens.
    Convolution(Box<ConvolutionConfig>),
}

/// `output(c·convolve(b·x))`, where `input` gives `b`, `c` and `x`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ConvolutionConfig {
    /// The projection from the stream.
    pub input: MatrixSpec,
    /// `[channels, 1, taps]`.
    pub taps: VectorSpec,
    /// The projection back to the stream.
    pub output: MatrixSpec,
}

/// A gated delta-rule layer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DeltaConfig {
    /// The heads' number and width.
    pub heads: DeltaHeads,
    /// The projections to the convolved channels, the output's gates, the rates of writing, and those of decay.
    pub inputs: [MatrixSpec; 4],
    /// `[channels, 1, taps]`.
    pub convolution: VectorSpec,
    /// Each value head's rate of decay, as a negative number.
    pub decay_rates: VectorSpec,
    /// Added to the last of the projections.
    pub decay_biases: VectorSpec,
    /// Over each head's output.
    pub norm: NormConfig,
    /// The projection back to the stream.
    pub output: MatrixSpec,
}

/// The second half of a layer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum FeedForwardConfig {
    /// One MLP.
    Dense(Box<MlpConfig>),
    /// A mixture of experts.
    Mixture(Box<MixtureConfig>),
}

/// `down(activation(gate(x))·up(x))`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MlpConfig {
    /// The gate and up projections, or one matrix that has both.
    pub gate_up: Vec<MatrixSpec>,
    /// What the gate goes through.
    pub activation: Activation,
    /// The projection back to the stream.
    pub down: MatrixSpec,
}

/// Routed experts, and perhaps one that every token passes through.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MixtureConfig {
    /// How tokens are sent to experts.
    pub routing: RouterConfig,
    /// The projection to each expert's logit.
    pub router: MatrixSpec,
    /// The routed experts, as one stack of gate and up projections, and one of down projections.
    pub experts: MlpConfig,
    /// What each expert's output is multiplied by.
    pub scales: Option<VectorSpec>,
    /// The shared expert, and the projection to the gate on its output.
    pub shared: Option<(MlpConfig, MatrixSpec)>,
    /// An MLP that has no gate on its output, in place of that.
    pub parallel: Option<ParallelConfig>,
}

/// An MLP beside a mixture, where each has its own norms.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ParallelConfig {
    /// The MLP.
    pub mlp: MlpConfig,
    /// Before it, before the router, and before the experts.
    pub pre_norms: [NormConfig; 3],
    /// After it, and after the experts.
    pub post_norms: [NormConfig; 2],
}

/// How a router chooses.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct RouterConfig {
    /// The routed experts.
    pub experts: usize,
    /// Those that each token goes to.
    pub active: usize,
    /// Whether their weights are scaled to add up to 1.
    pub renormalised: bool,
    /// The weight of the load-balancing loss.
    pub loss_weight: f64,
}

impl LayerConfig {
    /// Its matrices, in the order of an adapter's buffer.
    pub fn matrices(&self) -> Vec<&MatrixSpec> {
        let mut all: Vec<_> = self.mixer.inputs().iter().chain([self.mixer.output()]).collect();
        match &self.mlp {
            FeedForwardConfig::Dense(mlp) => all.extend(mlp.matrices()),
            FeedForwardConfig::Mixture(mixture) => {
                all.extend([&mixture.router].into_iter().chain(mixture.experts.matrices()));
                all.extend(mixture.shared.iter().flat_map(|(mlp, gate)| mlp.matrices().chain([gate])));
                all.extend(mixture.parallel.iter().flat_map(|own| own.mlp.matrices()));
            }
        }
        all.extend(self.layer_input.iter().flat_map(|own| [&own.gate, &own.output]));
        all
    }

    /// Its other tensors, biases aside.
    pub(super) fn vectors(&self) -> Vec<&VectorSpec> {
        let norms = self.mixer_residual.norms().chain(self.mlp_residual.norms());
        let mut all: Vec<_> = norms.map(|norm| &norm.weight).collect();
        match &self.mixer {
            MixerConfig::Attention(attention) => {
                all.extend(attention.norms.iter().flat_map(QueryKeyNorms::all).map(|norm| &norm.weight));
                all.extend(&attention.sinks);
            }
            MixerConfig::Delta(delta) => {
                all.extend([&delta.convolution, &delta.decay_rates, &delta.decay_biases, &delta.norm.weight]);
            }
            MixerConfig::Convolution(convolution) => all.push(&convolution.taps),
        }
        if let FeedForwardConfig::Mixture(mixture) = &self.mlp {
            let norms = mixture.parallel.iter().flat_map(|own| own.pre_norms.iter().chain(&own.post_norms));
            all.extend(norms.map(|norm| &norm.weight).chain(&mixture.scales));
        }
        let norms = self.layer_input.iter().flat_map(|own| own.residual.norms());
        all.extend(norms.map(|norm| &norm.weight).chain(&self.output_scale));
        all
    }
}

impl MixerConfig {
    /// The projections from the stream.
    pub fn inputs(&self) -> &[MatrixSpec] {
        match self {
            Self::Attention(attention) => &attention.inputs,
            Self::Delta(delta) => &delta.inputs,
            Self::Convolution(convolution) => slice::from_ref(&convolution.input),
        }
    }

    /// The projection back to it.
    pub fn output(&self) -> &MatrixSpec {
        match self {
            Self::Attention(attention) => &attention.output,
            Self::Delta(delta) => &delta.output,
            Self::Convolution(convolution) => &convolution.output,
        }
    }

    /// Its attention, if that is what it is.
    pub fn attention(&self) -> Option<&AttentionConfig> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }
}

impl MlpConfig {
    fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.gate_up.iter().chain([&self.down])
    }

    pub(crate) fn with_biases(mut self, has_bias: bool) -> Self {
        self.gate_up.iter_mut().chain([&mut self.down]).for_each(|own| own.has_bias = has_bias);
        self
    }
}

impl From<AttentionConfig> for MixerConfig {
    fn from(attention: AttentionConfig) -> Self {
        Self::Attention(attention.into())
    }
}

impl From<MlpConfig> for FeedForwardConfig {
    fn from(mlp: MlpConfig) -> Self {
        Self::Dense(mlp.into())
    }
}
