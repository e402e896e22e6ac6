//! A model as data: its layers, the names and shapes of its tensors, and what GGUF calls them.
//!
//! Each family makes a [`ModelConfig`] from its `config.json`. The loader, the memory plan and the exports
//! read that, and know no family.

mod gguf;
mod layer;
pub(crate) mod packing;
mod rope;
mod tensors;

pub use gguf::{GgufConfig, GgufValue};
pub use layer::{
    Activation, AttentionConfig, DeltaConfig, FeedForwardConfig, LayerConfig, MixerConfig, MixtureConfig,
    MlpConfig, NormConfig, QueryKeyNorms, ResidualConfig, RouterConfig,
};
pub use rope::Rope;
pub use tensors::{MatrixSpec, Permutation, Transform, VectorSpec};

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
    /// The model as llama.cpp knows it.
    pub gguf: GgufConfig,
    pub(crate) has_multimodal_class: bool,
    pub(crate) packing: Option<Packing>,
}

impl ModelConfig {
    /// The decoder layers' matrices, in the order of an adapter's buffer.
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.decoder.iter().flat_map(LayerConfig::matrices)
    }

    /// Every tensor that is not a matrix: the last norm, each layer's own, and then the biases.
    pub fn vectors(&self) -> Vec<VectorSpec> {
        let own = [&self.norm.weight].into_iter().chain(self.decoder.iter().flat_map(LayerConfig::vectors));
        own.cloned().chain(self.matrices().filter_map(MatrixSpec::bias)).collect()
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

    /// Whether the config says that its checkpoint is quantised.
    pub fn is_quantized(&self) -> bool {
        self.packing.is_some()
    }

    /// Whether transformers also loads it inside a model with a vision tower, under other names.
    pub fn has_multimodal_class(&self) -> bool {
        self.has_multimodal_class
    }
}
