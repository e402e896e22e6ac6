//! The adapter to train.

use clap::{ArgAction, Args};
use lora::{LoraConfig, Targets};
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

    /// The layers to adapt: names, one regular expression, or all-linear [default: all-linear]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub lora_target_modules: Vec<String>,

    /// Multiply by alpha / √rank instead (rsLoRA) [default: false]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub use_rslora: Option<bool>,
}

impl LoraOptions {
    /// These options over the settings of `base`.
    pub(crate) fn over(&self, mut base: LoraConfig) -> LoraConfig {
        base.rank = self.lora_r.unwrap_or(base.rank);
        base.alpha = self.lora_alpha.unwrap_or(base.alpha);
        base.dropout = self.lora_dropout.unwrap_or(base.dropout);
        base.rank_stabilized = self.use_rslora.unwrap_or(base.rank_stabilized);
        if !self.lora_target_modules.is_empty() {
            base.targets = Targets::from_words(&self.lora_target_modules);
        }
        base
    }

    /// The settings of a new adapter.
    pub(crate) fn config(&self) -> LoraConfig {
        self.over(LoraConfig::new(DEFAULT_RANK).with_alpha(DEFAULT_ALPHA))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.config().validate().map_err(|error| {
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
            lora_target_modules: match config.targets {
                Targets::Names(names) => names,
                // In brackets, so that it cannot be taken for a name.
                Targets::Pattern(pattern) => vec![format!("({pattern})")],
                other => vec![other.to_string()],
            },
            use_rslora: Some(config.rank_stabilized),
        }
    }
}
