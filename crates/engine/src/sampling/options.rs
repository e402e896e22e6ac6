//! How tokens are drawn.

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::option_checks::{require, require_count};

const DEFAULT: Sampling = Sampling {
    max_completion_length: 256,
    temperature: None,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    cache_memory: 1024,
};

/// How completions are drawn. The filters apply in the order of their fields, as in transformers.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Sampling")]
#[serde(default)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens in a completion
    #[arg(long, alias = "max-new-tokens", value_name = "TOKENS", default_value_t = DEFAULT.max_completion_length)]
    pub max_completion_length: usize,

    /// What logits are divided by; 0 always takes the likeliest token [default: 0, and 1 in GRPO]
    #[arg(long)]
    pub temperature: Option<f32>,

    /// Draw from only this many of the likeliest tokens; 0 turns that off
    #[arg(long, value_name = "TOKENS", default_value_t = DEFAULT.top_k)]
    pub top_k: usize,

    /// Draw from only the fewest tokens that reach this total probability
    #[arg(long, value_name = "SHARE", default_value_t = DEFAULT.top_p)]
    pub top_p: f32,

    /// Draw from only tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "SHARE", default_value_t = DEFAULT.min_p)]
    pub min_p: f32,

    /// The memory for cached keys and values; prompts wait their turn beyond it
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT.cache_memory)]
    pub cache_memory: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        DEFAULT
    }
}

impl Sampling {
    /// Always the likeliest token, up to this many.
    pub fn greedy(max_completion_length: usize) -> Self {
        Self { max_completion_length, ..DEFAULT }
    }

    /// Refuses values that make no sense.
    pub fn validate(&self) -> Result<()> {
        require_count("max-completion-length", self.max_completion_length)?;
        require_count("cache-memory", self.cache_memory)?;
        let temperature = self.temperature.unwrap_or(0.0);
        require(
            temperature == 0.0 || (1e-4..=1e4).contains(&temperature),
            "temperature",
            temperature,
            "0, or from 0.0001 to 10000",
        )?;
        require(self.top_p > 0.0 && self.top_p <= 1.0, "top-p", self.top_p, "above 0 and at most 1")?;
        require((0.0..=1.0).contains(&self.min_p), "min-p", self.min_p, "from 0 to 1")?;
        let filters = self.top_k > 1 || self.top_p < 1.0 || self.min_p > 0.0;
        require(
            temperature > 0.0 || !filters,
            "temperature",
            temperature,
            "positive for --top-k, --top-p or --min-p to act",
        )
    }
}
