//! The decoder that all families vary: pre-norm layers of rotary attention and SwiGLU, with no biases, under
//! the names that transformers and llama.cpp usually give them.

use std::sync::Arc;

use kernels::Heads;
use lora::LayerKind;
use serde::Deserialize;

use crate::description::{
    Activation, AttentionConfig, FeedForwardConfig, GgufConfig, KeysAndValues, LayerConfig, MatrixSpec,
    MixerConfig, MlpConfig, NormConfig, ResidualConfig, Rope, Transform, VectorSpec,
};
use crate::json::Settings;
use crate::{Error, ModelConfig};

const MAX_LAYERS: usize = 1024;
/// What transformers takes for a `sliding_window` that is left out. A null one is none.
const DEFAULT_WINDOW: usize = 4096;
/// GGUF needs a context. transformers' default for Llama is the shortest of them all.
const DEFAULT_CONTEXT: usize = 2048;

/// The settings that every family has. A family may change them before it assembles its layers.
#[derive(Clone)]
pub(super) struct Decoder {
    pub hidden: usize,
    pub layers: usize,
    pub heads: Heads,
    pub rope: Arc<Rope>,
    pub mlp_width: usize,
    pub activation: Activation,
    pub epsilon: f32,
    /// How the norms' weights are stored.
    pub norm_transform: Transform,
    pub vocabulary: usize,
    pub context: Option<usize>,
    pub stop_tokens: Vec<u32>,
    pub padding_token: Option<u32>,
    pub tied_head: bool,
}

impl Decoder {
    /// A head is `head_size` wide, or has its share of the stream, unless the config says otherwise.
    pub fn read(settings: &Settings, head_size: Option<usize>) -> Result<Self, Error> {
        let decoder = Self::read_with_partial_rotary(settings, head_size)?;
        if decoder.rope.width() < decoder.heads.size {
            return Err(settings
                .invalid("partial_rotary_factor", "is below 1, which this architecture does not have"));
        }
        Ok(decoder)
    }

    /// The same for a family whose rotation may leave part of each head out.
    pub fn read_with_partial_rotary(settings: &Settings, head_size: Option<usize>) -> Result<Self, Error> {
        settings.only("hidden_act", "silu".to_owned())?;
        settings.only("attention_dropout", 0.0)?;
        let (hidden, layers) =
            (settings.size("hidden_size", None)?, settings.size("num_hidden_layers", None)?);
        if layers > MAX_LAYERS {
            return Err(
                settings.invalid("num_hidden_layers", format!("is {layers}; the limit is {MAX_LAYERS}"))
            );
        }
        let queries = settings.size("num_attention_heads", None)?;
        let keys = settings.size("num_key_value_heads", Some(queries))?;
        if !queries.is_multiple_of(keys) {
            return Err(
                settings.invalid("num_key_value_heads", format!("must divide the {queries} query heads"))
            );
        }
        let size = settings.size("head_dim", head_size.or(Some(hidden / queries)))?;
        if !size.is_multiple_of(2) {
            return Err(settings.invalid("head_dim", format!("is {size}; it must be even")));
        }
        settings.check_shape("head_dim", &[queries, size, hidden])?;
        Ok(Self {
            hidden,
            layers,
            heads: Heads::new(queries, keys, size),
            vocabulary: settings.size("vocab_size", None)?,
            context: settings.get("max_position_embeddings")?,
            stop_tokens: stop_tokens(settings)?,
            // Some configs give -1 for none.
            padding_token: settings.get("pad_token_id").unwrap_or_default(),
            rope: Rope::read(settings, size)?.into(),
            mlp_width: settings.size("intermediate_size", None)?,
            activation: Activation::Silu,
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))? as f32,
            norm_transform: Transform::Identity,
            tied_head: settings.flag("tie_word_embeddings")?,
        })
    }

    /// Whether its heads together are not as wide as the stream, which some of llama.cpp's architectures take for granted.
    pub fn has_own_head_size(&self) -> bool {
        self.heads.query_width() != self.hidden
    }

    /// Whether `layer_types`, if it is there, says `kind` for each layer. The rest must be full attention.
    pub fn layers_of_type(&self, settings: &Settings, kind: &str) -> Result<Option<Vec<bool>>, Error> {
        let Some(types) = settings.get::<Vec<String>>("layer_types")? else { return Ok(None) };
        if let Some(other) = types.iter().find(|own| *own != kind && *own != "full_attention") {
            return Err(
                settings.invalid("layer_types", format!("has {other:?}, which this architecture does not"))
            );
        }
        if types.len() != self.layers {
            return Err(settings
                .invalid("layer_types", format!("has {} entries for {} layers", types.len(), self.layers)));
        }
        Ok(Some(types.iter().map(|own| own == kind).collect()))
    }

    /// The settings that all of llama.cpp's architectures have.
    pub fn gguf(&self, architecture: &'static str) -> GgufConfig {
        let mut gguf = GgufConfig::new(architecture);
        gguf.add_sizes(&[
            ("block_count", self.layers),
            ("context_length", self.context.unwrap_or(DEFAULT_CONTEXT)),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.mlp_width),
            ("attention.head_count", self.heads.queries),
            ("attention.head_count_kv", self.heads.keys),
            ("attention.key_length", self.heads.size),
            ("attention.value_length", self.heads.size),
            ("rope.dimension_count", self.rope.width()),
            ("vocab_size", self.vocabulary),
        ]);
        gguf.add_float("attention.layer_norm_rms_epsilon", self.epsilon.into());
        gguf.add_rope(&self.rope);
        gguf
    }

    /// The model whose layers `describe` assembles.
    pub fn model(&self, mut gguf: GgufConfig, describe: impl Fn(Layer<'_>) -> LayerConfig) -> ModelConfig {
        let decoder: Vec<_> =
            (0..self.layers).map(|index| describe(Layer { decoder: self, index })).collect();
        let windows = decoder.iter().filter_map(|layer| layer.mixer.attention()?.heads.window);
        let windows = windows.filter(|_| !gguf.has("attention.sliding_window"));
        if let Some(window) = windows.min().filter(|own| *own < self.context.unwrap_or(DEFAULT_CONTEXT)) {
            let warning = format!(
                "llama.cpp has no sliding window for this architecture, so its answers match only up to \
                 {window} tokens"
            );
            gguf.warnings.insert(0, warning);
        }
        let table = |name: &str, gguf_name, kind| MatrixSpec {
            kind,
            ..MatrixSpec::new(name.into(), gguf_name, [self.vocabulary, self.hidden])
        };
        let norm = VectorSpec::new("model.norm.weight".into(), "output_norm.weight".into(), &[self.hidden]);
        ModelConfig {
            architecture: String::new(),
            vocabulary: self.vocabulary,
            hidden: self.hidden,
            layers: self.layers,
            context: self.context,
            stop_tokens: self.stop_tokens.clone(),
            padding_token: self.padding_token,
            is_merged: false,
            embedding: table("model.embed_tokens", "token_embd", LayerKind::Embedding),
            embedding_scale: 1.0,
            noise_scale: 1.0,
            layer_embeddings: None,
            decoder,
            norm: self.norm(norm),
            head: table("lm_head", "output", LayerKind::Head),
            tied_head: self.tied_head,
            logit_scale: 1.0,
            logit_cap: None,
            overflows_f16: false,
            f16_stream_scale: 1.0,
            ignored: Vec::new(),
            gguf,
            has_multimodal_class: false,
            packing: None,
        }
    }

    fn norm(&self, weight: VectorSpec) -> NormConfig {
        NormConfig::new(VectorSpec { transform: self.norm_transform, ..weight }, self.epsilon)
    }
}

/// Makes one layer's parts. A tensor is given by its names within the layer: transformers', and then GGUF's.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    pub decoder: &'a Decoder,
    pub index: usize,
}

impl Layer<'_> {
    pub fn full_name(self, name: &str) -> String {
        format!("model.layers.{}.{name}", self.index)
    }

    pub fn linear(self, name: &str, gguf_name: &'static str, dims: [usize; 2]) -> MatrixSpec {
        MatrixSpec { layer: Some(self.index), ..MatrixSpec::new(self.full_name(name), gguf_name, dims) }
    }

    pub fn vector(self, name: &str, gguf_name: &str, shape: &[usize]) -> VectorSpec {
        VectorSpec {
            layer: Some(self.index),
            ..VectorSpec::new(self.full_name(name), gguf_name.into(), shape)
        }
    }

    pub fn norm(self, name: &str, gguf_name: &str, width: usize) -> NormConfig {
        self.decoder.norm(self.vector(&format!("{name}.weight"), &format!("{gguf_name}.weight"), &[width]))
    }

    pub fn attention(self) -> AttentionConfig {
        let Decoder { hidden, heads, .. } = *self.decoder;
        AttentionConfig {
            heads,
            inputs: vec![
                self.linear("self_attn.q_proj", "attn_q", [heads.query_width(), hidden]),
                self.linear("self_attn.k_proj", "attn_k", [heads.key_width(), hidden]),
                self.linear("self_attn.v_proj", "attn_v", [heads.key_width(), hidden]),
            ],
            source: KeysAndValues::Own,
            is_gated: false,
            norms: None,
            value_norm_epsilon: None,
            rope: Some(self.decoder.rope.clone()),
            turns_neighbours: false,
            scale: None,
            query_gain: None,
            sinks: None,
            output: self.linear("self_attn.o_proj", "attn_output", [hidden, heads.query_width()]),
        }
    }

    pub fn mlp(self) -> MlpConfig {
        self.mlp_named("mlp", ["ffn_gate", "ffn_up", "ffn_down"], self.decoder.mlp_width)
    }

    /// One matrix has the gate and the up projection.
    pub fn fused_mlp(self) -> MlpConfig {
        let dims = [2 * self.decoder.mlp_width, self.decoder.hidden];
        MlpConfig { gate_up: vec![self.linear("mlp.gate_up_proj", "ffn_up", dims)], ..self.mlp() }
    }

    pub fn mlp_named(self, name: &str, [gate, up, down]: [&'static str; 3], width: usize) -> MlpConfig {
        let hidden = self.decoder.hidden;
        MlpConfig {
            gate_up: vec![
                self.linear(&format!("{name}.gate_proj"), gate, [width, hidden]),
                self.linear(&format!("{name}.up_proj"), up, [width, hidden]),
            ],
            activation: self.decoder.activation,
            down: self.linear(&format!("{name}.down_proj"), down, [hidden, width]),
        }
    }

    /// A norm as wide as the stream, for a residual connection.
    pub fn stream_norm(self, name: &str, gguf_name: &str) -> Option<NormConfig> {
        Some(self.norm(name, gguf_name, self.decoder.hidden))
    }

    /// A residual connection with a norm before its part.
    pub fn pre_norm(self, name: &str, gguf_name: &str) -> ResidualConfig {
        ResidualConfig { pre_norm: self.stream_norm(name, gguf_name), post_norm: None, scale: 1.0 }
    }

    /// The layer that has these two parts, each after a norm.
    pub fn assemble(self, mixer: impl Into<MixerConfig>, mlp: impl Into<FeedForwardConfig>) -> LayerConfig {
        LayerConfig {
            mixer: mixer.into(),
            mixer_residual: self.pre_norm("input_layernorm", "attn_norm"),
            mlp: mlp.into(),
            mlp_residual: self.pre_norm("post_attention_layernorm", "ffn_norm"),
            layer_input: None,
            output_scale: None,
        }
    }
}

pub(super) fn sliding_window(settings: &Settings) -> Result<Option<usize>, Error> {
    let settings = settings.with_defaults(serde_json::json!({"sliding_window": DEFAULT_WINDOW}));
    settings.get::<usize>("sliding_window")?.map(|_| settings.size("sliding_window", None)).transpose()
}

pub(super) fn stop_tokens(settings: &Settings) -> Result<Vec<u32>, Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token's number, or a list of them")]
    enum TokenIds {
        One(u32),
        Many(Vec<u32>),
    }
    Ok(match settings.get("eos_token_id")? {
        Some(TokenIds::One(token)) => vec![token],
        Some(TokenIds::Many(tokens)) => tokens,
        None => Vec::new(),
    })
}
