//! What `config.json` says, in one form for every architecture.

use std::path::Path;

use kernels::{DeltaHeads, Heads};
use serde::Deserialize;

use crate::json::Settings;
use crate::rope::Rope;
use crate::{Error, architectures};

const MAX_LAYERS: usize = 1024;
const MAX_ACTIVE_EXPERTS: usize = 256;
/// What transformers takes for a `sliding_window` that is left out. A null one is none.
const DEFAULT_WINDOW: usize = 4096;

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
    /// Whether temper merged an adapter into these weights.
    pub is_merged: bool,
    pub(crate) plan: Vec<LayerConfig>,
    pub(crate) attention: AttentionConfig,
    pub(crate) mlp: MlpConfig,
    pub(crate) epsilon: f32,
    /// Added to the stored weights of the norms.
    pub(crate) norm_offset: f32,
    pub(crate) tied_head: bool,
}

/// What sets one decoder layer apart from the others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct LayerConfig {
    pub mixer: MixerConfig,
    /// In place of the MLP.
    pub mixture: Option<MixtureConfig>,
}

/// How a layer's tokens learn of those before them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum MixerConfig {
    Attention { window: Option<usize> },
    Delta(DeltaHeads),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct MixtureConfig {
    pub experts: usize,
    /// The experts that each token goes to.
    pub active: usize,
    pub width: usize,
    /// Whether their weights are scaled to add up to 1.
    pub renormalised: bool,
    pub shared_width: Option<usize>,
    pub balance_weight: f64,
    /// Whether PEFT takes `gate`, `gate_proj` and the like to mean the router and the experts too.
    pub keeps_former_names: bool,
}

impl MixtureConfig {
    pub fn read(settings: &Settings) -> Result<Self, Error> {
        let experts = settings.size("num_experts", settings.get("num_local_experts")?)?;
        let active = settings.size("num_experts_per_tok", None)?;
        if active > experts {
            return Err(
                settings.invalid("num_experts_per_tok", format!("is more than the {experts} experts"))
            );
        }
        if active > MAX_ACTIVE_EXPERTS {
            let cause = format!("is {active}; the limit is {MAX_ACTIVE_EXPERTS}");
            return Err(settings.invalid("num_experts_per_tok", cause));
        }
        let balance_weight = settings.get("router_aux_loss_coef")?.unwrap_or(0.001);
        if balance_weight < 0.0 {
            return Err(settings.invalid("router_aux_loss_coef", "is negative"));
        }
        let width = settings.size("moe_intermediate_size", None)?;
        settings
            .check_shape("moe_intermediate_size", &[experts, width, settings.size("hidden_size", None)?])?;
        Ok(Self {
            experts,
            active,
            width,
            renormalised: false,
            shared_width: None,
            balance_weight,
            keeps_former_names: false,
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct AttentionConfig {
    pub heads: Heads,
    pub rope: Rope,
    /// Whether the rotation may leave part of each head out.
    pub partial_rotary: bool,
    pub input_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key head has an RMS norm.
    pub head_norms: bool,
    /// Whether each query head comes with a gate for its output.
    pub gated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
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
        }
        Ok(Self { is_merged: settings.flag("temper_merged")?, ..architectures::describe(&settings)? })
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
        settings.check_shape("head_dim", &[queries, size, hidden])?;
        Ok(Self {
            architecture: String::new(),
            vocabulary: settings.size("vocab_size", None)?,
            hidden,
            layers,
            context: settings.get("max_position_embeddings")?,
            stop_tokens: stop_tokens(settings)?,
            is_merged: false,
            plan: vec![LayerConfig { mixer: MixerConfig::Attention { window: None }, mixture: None }; layers],
            attention: AttentionConfig {
                heads: Heads::new(queries, keys, size),
                rope: Rope::read(settings, size)?,
                partial_rotary: false,
                input_bias: false,
                output_bias: false,
                head_norms: false,
                gated: false,
            },
            mlp: MlpConfig { width: settings.size("intermediate_size", None)?, bias: false },
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))? as f32,
            norm_offset: 0.0,
            tied_head: settings.flag("tie_word_embeddings")?,
        })
    }

    /// Gives the config's sliding window, if it has one, to the layers that `slides` picks.
    pub(crate) fn slide(&mut self, settings: &Settings, slides: impl Fn(usize) -> bool) -> Result<(), Error> {
        let settings = settings.clone().with_default("sliding_window", DEFAULT_WINDOW.into());
        let window = settings
            .get::<usize>("sliding_window")?
            .map(|_| settings.size("sliding_window", None))
            .transpose()?;
        for (_, layer) in self.plan.iter_mut().enumerate().filter(|(index, _)| slides(*index)) {
            layer.mixer = MixerConfig::Attention { window };
        }
        Ok(())
    }

    /// Whether `layer_types`, if it is there, says `kind` for each layer. The rest must be full attention.
    pub(crate) fn layers_of_type(&self, settings: &Settings, kind: &str) -> Result<Option<Vec<bool>>, Error> {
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

    /// The weight that a mixture's config gives its routers' auxiliary loss. Other models have none.
    pub fn router_loss_weight(&self) -> Option<f64> {
        self.mixture().map(|mixture| mixture.balance_weight)
    }

    /// Whether transformers also loads it inside a model with a vision tower, under other names.
    pub fn has_multimodal_class(&self) -> bool {
        self.architecture.starts_with("qwen3_5")
    }

    pub(crate) fn mixture(&self) -> Option<MixtureConfig> {
        self.plan.iter().find_map(|layer| layer.mixture)
    }
}
