//! What a decoder layer is made of.

use std::sync::Arc;

use kernels::{DeltaHeads, Heads};

use super::rope::Rope;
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
}

/// `x + scale·post_norm(f(pre_norm(x)))`, for a mixer or an MLP `f`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ResidualConfig {
    /// On the input of `f`.
    pub pre_norm: Option<NormConfig>,
    /// On its output.
    pub post_norm: Option<NormConfig>,
    /// What that is then multiplied by.
    pub scale: f32,
}

/// An RMS norm.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct NormConfig {
    /// Its gains.
    pub weight: VectorSpec,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// The first half of a layer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum MixerConfig {
    /// Softmax attention.
    Attention(Box<AttentionConfig>),
    /// Linear attention by the gated delta rule.
    Delta(Box<DeltaConfig>),
}

/// Causal attention with grouped queries.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The heads' number and width, and the sliding window.
    pub heads: Heads,
    /// The projections to queries, keys and values.
    pub inputs: [MatrixSpec; 3],
    /// Whether the first gives each head a gate for its output, after its query.
    pub is_gated: bool,
    /// What normalises the queries and the keys.
    pub norms: Option<QueryKeyNorms>,
    /// The rotary embedding. A layer with none has no positions.
    pub rope: Option<Arc<Rope>>,
    /// What the scores are multiplied by, in place of `1/√(head size)`. It needs whole heads to turn, or none.
    pub scale: Option<f32>,
    /// The projection back to the stream.
    pub output: MatrixSpec,
}

/// A norm for the queries, and one for the keys.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum QueryKeyNorms {
    /// Over each head. The two have the same epsilon.
    EachHead([NormConfig; 2]),
    /// Over all heads together.
    AllHeads([NormConfig; 2]),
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

/// An MLP's nonlinearity.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x·sigmoid(x)`.
    Silu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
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
    /// The shared expert, and the projection to the gate on its output.
    pub shared: Option<(MlpConfig, MatrixSpec)>,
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
            }
        }
        all
    }

    /// Its other tensors, biases aside.
    pub(super) fn vectors(&self) -> Vec<&VectorSpec> {
        let norms = self.mixer_residual.norms().chain(self.mlp_residual.norms());
        let mut all: Vec<_> = norms.map(|norm| &norm.weight).collect();
        match &self.mixer {
            MixerConfig::Attention(attention) => {
                all.extend(attention.norms.iter().flat_map(QueryKeyNorms::both).map(|norm| &norm.weight));
            }
            MixerConfig::Delta(delta) => {
                all.extend([&delta.convolution, &delta.decay_rates, &delta.decay_biases, &delta.norm.weight]);
            }
        }
        all
    }
}

impl ResidualConfig {
    pub(crate) fn norms(&self) -> impl Iterator<Item = &NormConfig> {
        self.pre_norm.iter().chain(&self.post_norm)
    }
}

impl MixerConfig {
    /// The projections from the stream.
    pub fn inputs(&self) -> &[MatrixSpec] {
        match self {
            Self::Attention(attention) => &attention.inputs,
            Self::Delta(delta) => &delta.inputs,
        }
    }

    /// The projection back to it.
    pub fn output(&self) -> &MatrixSpec {
        match self {
            Self::Attention(attention) => &attention.output,
            Self::Delta(delta) => &delta.output,
        }
    }
}

impl AttentionConfig {
    /// With biases on the projections from the stream if `inputs` is set, and on the one back if `output` is.
    pub(crate) fn with_biases(mut self, inputs: bool, output: bool) -> Self {
        self.inputs.iter_mut().for_each(|input| input.has_bias = inputs);
        self.output.has_bias = output;
        self
    }

    pub(crate) fn within(self, window: Option<usize>) -> Self {
        Self { heads: self.heads.within(window), ..self }
    }
}

impl QueryKeyNorms {
    pub(crate) fn both(&self) -> &[NormConfig; 2] {
        let (Self::EachHead(both) | Self::AllHeads(both)) = self;
        both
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
