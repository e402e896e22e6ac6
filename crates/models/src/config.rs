//! What `config.json` says, in one form for every architecture.

use std::path::Path;

use kernels::Heads;
use serde::Deserialize;

use crate::json::Settings;
use crate::{Error, architectures, rope};

const MAX_LAYERS: usize = 1024;

/// A model's shape.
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
    pub(crate) attention: AttentionConfig,
    pub(crate) mlp: MlpConfig,
    pub(crate) epsilon: f32,
    pub(crate) tied_head: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct AttentionConfig {
    pub heads: Heads,
    pub frequencies: Vec<f32>,
    pub input_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key head has an RMS norm.
    pub head_norms: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct MlpConfig {
    pub width: usize,
    pub bias: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's number, or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

fn stop_tokens(settings: &Settings) -> Result<Vec<u32>, Error> {
    Ok(match settings.get("eos_token_id")? {
        Some(TokenIds::One(token)) => vec![token],
        Some(TokenIds::Many(tokens)) => tokens,
        None => Vec::new(),
    })
}

impl ModelConfig {
    /// The `[outputs, inputs]` of each product in a layer. Linear layers that share an input make one.
    pub fn product_shapes(&self) -> Vec<[usize; 2]> {
        let (hidden, heads, mlp) = (self.hidden, self.attention.heads, self.mlp.width);
        vec![[heads.width(), hidden], [hidden, heads.query_width()], [2 * mlp, hidden], [hidden, mlp]]
    }

    /// The width of all query heads together.
    pub fn attention_width(&self) -> usize {
        self.attention.heads.query_width()
    }

    /// Reads the config in a model's folder, or one that is named itself. It needs no weights.
    pub fn load(folder: &Path) -> Result<Self, Error> {
        if folder.is_file() {
            return Self::from_file(folder);
        }
        let (path, generation) = (folder.join("config.json"), folder.join("generation_config.json"));
        if !path.exists() {
            return Err(Error::NotAModel { folder: folder.into() });
        }
        let mut config = Self::from_file(&path)?;
        if generation.exists() {
            config.stop_tokens.extend(stop_tokens(&Settings::open(&generation)?)?);
            config.stop_tokens.sort_unstable();
            config.stop_tokens.dedup();
        }
        Ok(config)
    }

    /// Reads a `config.json` on its own, under any name.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let settings = Settings::open(path)?;
        if let Some(quantization) = settings.child("quantization_config")? {
            quantization.only("quant_method", "bitsandbytes".to_owned())?;
            quantization.only("load_in_8bit", false)?;
        }
        architectures::describe(&settings)
    }

    /// The decoder that all architectures vary: pre-norm layers of rotary attention and SwiGLU,
    /// with no biases. A head is `head_size` wide unless the config says otherwise.
    pub(crate) fn standard(settings: &Settings, head_size: Option<usize>) -> Result<Self, Error> {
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
        Ok(Self {
            architecture: settings.required("model_type")?,
            vocabulary: settings.size("vocab_size", None)?,
            hidden,
            layers,
            context: settings.get("max_position_embeddings")?,
            stop_tokens: stop_tokens(settings)?,
            attention: AttentionConfig {
                heads: Heads::new(queries, keys, size),
                frequencies: rope::frequencies(settings, size)?,
                input_bias: false,
                output_bias: false,
                head_norms: false,
            },
            mlp: MlpConfig { width: settings.size("intermediate_size", None)?, bias: false },
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))? as f32,
            tied_head: settings.flag("tie_word_embeddings")?,
        })
    }
}
