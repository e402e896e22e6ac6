//! The adapter to train.

use clap::{ArgAction, Args, ValueEnum};
use lora::{KeyStyle, LoraConfig, Targets};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const DEFAULT_RANK: usize = 16;
const DEFAULT_ALPHA: f64 = 32.0;

/// The adapter's settings. A run that starts from an adapter keeps that one's, all but the dropout.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Adapter")]
#[serde(default)]
#[non_exhaustive]
pub struct LoraOptions {
    /// The rank [default: 16]
    #[arg(long, value_name = "RANK")]
    pub lora_r: Option<usize>,

    /// The adapter's output is multiplied by alpha / rank [default: 32]
    #[arg(long, value_name = "ALPHA")]
    pub lora_alpha: Option<f64>,

    /// The share of the adapter's input that is dropped [default: 0]
    #[arg(long, value_name = "SHARE")]
    pub lora_dropout: Option<f64>,

    /// The layers to adapt: all-linear, names (embed_tokens and lm_head too), or one regular expression [default: all-linear]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub lora_target_modules: Vec<String>,

    /// Layers to leave alone although they are among those: names, or one regular expression
    #[arg(long, alias = "exclude-modules", value_name = "NAME", num_args = 1..)]
    pub lora_exclude_modules: Vec<String>,

    /// The only decoder layers to adapt, counted from 0 [default: all]
    #[arg(long, alias = "layers-to-transform", value_name = "LAYER", num_args = 1.., value_delimiter = ',')]
    pub lora_layers_to_transform: Vec<usize>,

    /// Modules to train whole: embed_tokens, lm_head, a layer's or the last norm, or linear layers
    #[arg(long, alias = "modules-to-save", value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub lora_modules_to_save: Vec<String>,

    /// Have a tied head and the embedding share what is trained in either [default: false]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub ensure_weight_tying: Option<bool>,

    /// Multiply by alpha / √rank instead (rsLoRA) [default: false]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub use_rslora: Option<bool>,

    /// Train the length of each weight's rows apart from their direction (DoRA) [default: false]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub use_dora: Option<bool>,

    /// A mixture's parameters to adapt too: experts.gate_up_proj, experts.down_proj or gate.weight
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub lora_target_parameters: Vec<String>,

    /// Other ranks for the layers whose names end with a regular expression; the first match wins
    #[arg(long, value_name = "PATTERN=RANK", num_args = 1..)]
    pub lora_rank_pattern: Vec<String>,

    /// The same for alpha
    #[arg(long, value_name = "PATTERN=ALPHA", num_args = 1..)]
    pub lora_alpha_pattern: Vec<String>,

    /// How a new adapter starts [default: zero]
    #[arg(long, value_enum)]
    pub init_lora_weights: Option<LoraInit>,

    /// Tokens, as text or by number, whose rows of the embedding and the head are trained too
    #[arg(long, alias = "trainable-token-indices", value_name = "TOKEN", num_args = 1..)]
    pub trainable_tokens: Vec<String>,

    /// Texts to add to the tokenizer as one token each. Their rows start from their old pieces', and are trained
    #[arg(long, value_name = "TOKEN", num_args = 1..)]
    pub add_tokens: Vec<String>,

    /// The class that the saved adapter names a multimodal model's layers for [default: both, for such a model]
    #[arg(long, value_enum)]
    pub adapter_keys: Option<AdapterKeys>,
}

/// How a new adapter starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LoraInit {
    /// It changes nothing at first
    #[value(alias = "true")]
    Zero,
    /// It makes up for part of the quantisation's error
    Loftq,
}

/// How a saved adapter names the layers of a model that has a vision tower beside them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AdapterKeys {
    /// model.layers, for AutoModelForCausalLM
    Text,
    /// model.language_model.layers, for AutoModelForImageTextToText and vLLM
    Multimodal,
    /// Each tensor under both names, for either class and for vLLM, in a file of twice the size
    Both,
}

/// `PATTERN=NUMBER` words, or `base` if there are none.
fn patterns<T: std::str::FromStr>(
    option: &'static str,
    words: &[String],
    base: Vec<(String, T)>,
) -> Result<Vec<(String, T)>> {
    let read = |word: &String| {
        let pair =
            word.rsplit_once('=').and_then(|(pattern, number)| Some((pattern.into(), number.parse().ok()?)));
        pair.ok_or_else(|| {
            Error::option(option, format!("{word:?} is not a pattern and a number, as in q_proj=8"))
        })
    };
    if words.is_empty() { Ok(base) } else { words.iter().map(read).collect() }
}

fn pattern_words<T: std::fmt::Display>(patterns: &[(String, T)]) -> Vec<String> {
    patterns.iter().map(|(pattern, number)| format!("{pattern}={number}")).collect()
}

fn target_words(targets: Targets) -> Vec<String> {
    match targets {
        Targets::Names(names) => names,
        // In brackets, so that it cannot be taken for a name.
        Targets::Pattern(pattern) => vec![format!("({pattern})")],
        other => vec![other.to_string()],
    }
}

impl LoraOptions {
    /// These options over the settings of `base`, all but the tokens, which need a tokenizer.
    pub(crate) fn over(&self, mut base: LoraConfig) -> Result<LoraConfig> {
        base.rank = self.lora_r.unwrap_or(base.rank);
        base.alpha = self.lora_alpha.unwrap_or(base.alpha);
        base.dropout = self.lora_dropout.unwrap_or(base.dropout);
        base.rank_stabilized = self.use_rslora.unwrap_or(base.rank_stabilized);
        base.decomposed = self.use_dora.unwrap_or(base.decomposed);
        base.rank_patterns = patterns("lora-rank-pattern", &self.lora_rank_pattern, base.rank_patterns)?;
        base.alpha_patterns = patterns("lora-alpha-pattern", &self.lora_alpha_pattern, base.alpha_patterns)?;
        if !self.lora_target_modules.is_empty() {
            base.targets = Targets::from_words(&self.lora_target_modules);
        }
        if !self.lora_target_parameters.is_empty() {
            base.target_parameters.clone_from(&self.lora_target_parameters);
        }
        if !self.lora_exclude_modules.is_empty() {
            base.exclude_modules = Some(Targets::from_words(&self.lora_exclude_modules));
        }
        if !self.lora_layers_to_transform.is_empty() {
            base.layers_to_transform.clone_from(&self.lora_layers_to_transform);
        }
        if !self.lora_modules_to_save.is_empty() {
            base.modules_to_save.clone_from(&self.lora_modules_to_save);
        }
        base.ensure_weight_tying = self.ensure_weight_tying.unwrap_or(base.ensure_weight_tying);
        base.key_style = match self.adapter_keys {
            Some(AdapterKeys::Text) => KeyStyle::Text,
            Some(AdapterKeys::Multimodal) => KeyStyle::Multimodal,
            Some(AdapterKeys::Both) => KeyStyle::Both,
            None => base.key_style,
        };
        Ok(base)
    }

    /// The settings of a new adapter.
    pub(crate) fn config(&self) -> Result<LoraConfig> {
        self.over(LoraConfig::new(DEFAULT_RANK).with_alpha(DEFAULT_ALPHA))
    }

    /// Whether a new adapter computes what the bare model does.
    pub(crate) fn starts_as_base(&self) -> bool {
        self.init_lora_weights != Some(LoraInit::Loftq) && self.add_tokens.is_empty()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.init_lora_weights == Some(LoraInit::Loftq) && self.use_dora == Some(true) {
            return Err(Error::option(
                "init-lora-weights",
                "LoftQ does not combine with --use-dora; choose one",
            ));
        }
        self.config()?.validate().map_err(|error| {
            let option = match &error {
                lora::Error::Setting { setting: "rank", .. } => "lora-r",
                lora::Error::Setting { setting: "alpha", .. } => "lora-alpha",
                lora::Error::Setting { setting: "dropout", .. } => "lora-dropout",
                _ => return error.into(),
            };
            Error::option(option, error.to_string())
        })
    }
}

impl From<LoraConfig> for LoraOptions {
    fn from(config: LoraConfig) -> Self {
        Self {
            lora_r: Some(config.rank),
            lora_alpha: Some(config.alpha),
            lora_dropout: Some(config.dropout),
            lora_target_modules: target_words(config.targets),
            lora_exclude_modules: config.exclude_modules.map(target_words).unwrap_or_default(),
            lora_layers_to_transform: config.layers_to_transform,
            lora_modules_to_save: config.modules_to_save,
            ensure_weight_tying: config.ensure_weight_tying.then_some(true),
            add_tokens: Vec::new(),
            use_rslora: Some(config.rank_stabilized),
            use_dora: Some(config.decomposed),
            lora_target_parameters: config.target_parameters,
            lora_rank_pattern: pattern_words(&config.rank_patterns),
            lora_alpha_pattern: pattern_words(&config.alpha_patterns),
            init_lora_weights: None,
            trainable_tokens: config
                .embedding_tokens
                .iter()
                .chain(&config.head_tokens)
                .map(u32::to_string)
                .collect(),
            adapter_keys: match config.key_style {
                KeyStyle::Multimodal => Some(AdapterKeys::Multimodal),
                KeyStyle::Both => Some(AdapterKeys::Both),
                _ => None,
            },
        }
    }
}
