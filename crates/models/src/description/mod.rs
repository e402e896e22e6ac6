//! A model as data: its layers, the names and shapes of its tensors, and what GGUF calls them.
//!
//! Each family makes a [`ModelConfig`] from its `config.json`. The loader, the memory plan and the exports
//! read that, and know no family.

mod attention;
mod gguf;
mod layer;
mod norm;
pub(crate) mod packing;
mod rope;
mod tensors;

pub use attention::{AttentionConfig, KeysAndValues, QueryGain, QueryKeyNorms};
pub use gguf::{GgufConfig, GgufValue};
pub use kernels::Activation;
pub use layer::{
    ConvolutionConfig, DeltaConfig, FeedForwardConfig, LayerConfig, LayerEmbeddingsConfig, LayerInputConfig,
    MixerConfig, MixtureConfig, MlpConfig, ParallelConfig, RouterConfig,
};
pub use norm::{NormConfig, ResidualConfig};
pub use rope::Rope;
pub use tensors::{MatrixSpec, Permutation, Transform, VectorSpec};

use kernels::Softening;
use packing::Packing;

/// A model's whole description.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The `model_type`, such as `qwen3`.
    pub architecture: String,
    /// The rows of the embedding.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The longest sequence that the model states it can take.
    pub context: Option<usize>,
    /// The tokens that end generation, from `config.json` and `generation_config.json`.
    pub stop_tokens: Vec<u32>,
    /// The token whose row of the embedding gets no gradient.
    pub padding_token: Option<u32>,
    /// Whether temper merged an adapter into these weights.
    pub is_merged: bool,
    /// The table of token embeddings.
    pub embedding: MatrixSpec,
    /// What the embeddings are multiplied by.
    pub embedding_scale: f32,
    /// The same for NEFTune's noise.
    pub noise_scale: f32,
    /// What gives each layer an embedding of its own.
    pub layer_embeddings: Option<LayerEmbeddingsConfig>,
    /// The decoder layers.
    pub decoder: Vec<LayerConfig>,
    /// The norm before the head.
    pub norm: NormConfig,
    /// The head, which a checkpoint need not hold if it is tied.
    pub head: MatrixSpec,
    /// Whether the config says that the head is the embedding.
    pub tied_head: bool,
    /// What the logits are multiplied by.
    pub logit_scale: f32,
    /// The soft cap on them: each logit `z` then becomes `cap·tanh(z / cap)`.
    pub logit_cap: Option<f32>,
    /// The model as llama.cpp knows it.
    pub gguf: GgufConfig,
    /// Whether its activations pass f16's range, at a place where no scale undoes that.
    pub overflows_f16: bool,
    /// A power of two that keeps the stream within f16, where norms stand on both sides of each branch.
    pub(crate) f16_stream_scale: f32,
    /// The starts of the names of tensors that a checkpoint may hold, and that nothing reads.
    pub(crate) ignored: Vec<String>,
    pub(crate) has_multimodal_class: bool,
    pub(crate) packing: Option<Packing>,
}

impl ModelConfig {
    /// Its matrices but for the tables and the head, in the order of an adapter's buffer.
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        let first = self.layer_embeddings.iter().map(|own| &own.projection);
        first.chain(self.decoder.iter().flat_map(LayerConfig::matrices))
    }

    /// Every tensor that is not a matrix: the last norm, each layer's own, and then the biases.
    pub fn vectors(&self) -> Vec<VectorSpec> {
        let own = [&self.norm.weight].into_iter().chain(self.decoder.iter().flat_map(LayerConfig::vectors));
        let own = own.chain(self.layer_embeddings.iter().map(|own| &own.norm.weight));
        own.cloned().chain(self.matrices().filter_map(MatrixSpec::bias)).collect()
    }

    /// Whether the checkpoint's tensor `name` is one that transformers passes over too.
    pub fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|start| name.starts_with(start))
    }

    /// What becomes of its logits at `temperature`.
    pub fn softening(&self, temperature: f32) -> Softening {
        Softening { temperature, cap: self.logit_cap }
    }

    /// With LongRoPE, the most tokens of a sequence that is generated. One more would change every key in its cache.
    pub fn longest_generation(&self) -> Option<usize> {
        self.decoder.iter().find_map(|layer| Some(layer.mixer.attention()?.rope.as_ref()?.long.as_ref()?.0))
    }

    /// The same model with a smaller stream, if its own would overflow f16. Only norms read the stream, and undo the scale.
    pub(crate) fn within_f16(mut self) -> Self {
        let scale = self.f16_stream_scale;
        self.embedding_scale *= scale;
        self.noise_scale *= scale;
        self.norm.epsilon *= scale * scale;
        for residual in
            self.decoder.iter_mut().flat_map(|own| [&mut own.mixer_residual, &mut own.mlp_residual])
        {
            residual.pre_norm.iter_mut().for_each(|norm| norm.epsilon *= scale * scale);
            residual.post_norm.iter_mut().for_each(|norm| norm.scale *= scale);
        }
        self
    }

    /// Whether it needs kernels that few families do: see [`kernels::check::Usage`].
    pub fn has_rare_parts(&self) -> bool {
        let is_rare = |layer: &LayerConfig| {
            let mlp = match &layer.mlp {
                FeedForwardConfig::Dense(mlp) => mlp,
                FeedForwardConfig::Mixture(mixture) => &mixture.experts,
            };
            mlp.activation != Activation::Silu
                || matches!(layer.mixer, MixerConfig::Convolution(_))
                || layer.mixer.attention().is_some_and(|own| own.sinks.is_some())
        };
        self.logit_cap.is_some() || self.decoder.iter().any(is_rare)
    }

    /// How a mixture of experts routes its tokens. Other models have no router.
    pub fn router(&self) -> Option<RouterConfig> {
        self.decoder.iter().find_map(|layer| match &layer.mlp {
            FeedForwardConfig::Mixture(mixture) => Some(mixture.routing),
            FeedForwardConfig::Dense(_) => None,
        })
    }

    /// The weight that a mixture's config gives its routers' auxiliary loss. Other models have none.
    pub fn router_loss_weight(&self) -> Option<f64> {
        self.router().map(|router| router.loss_weight)
    }

    /// Whether the config says that bitsandbytes quantised its checkpoint.
    pub fn is_quantized(&self) -> bool {
        self.packing.is_some() && !self.has_mxfp4()
    }

    /// Whether it says that the experts are in MXFP4.
    pub fn has_mxfp4(&self) -> bool {
        self.packing.as_ref().is_some_and(|packing| packing.is_mxfp4)
    }

    /// Whether transformers also loads it inside a model with a vision tower, under other names.
    pub fn has_multimodal_class(&self) -> bool {
        self.has_multimodal_class
    }
}
