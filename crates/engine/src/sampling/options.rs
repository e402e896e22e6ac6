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
    repetition_penalty: 1.0,
    stop_strings: Vec::new(),
    cache_memory: None,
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

    /// Above 1, makes the tokens of the prompt and of the completion so far less likely, before any filter
    #[arg(long, value_name = "FACTOR", default_value_t = DEFAULT.repetition_penalty)]
    pub repetition_penalty: f32,

    /// End a completion with the token that completes one of these texts
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    pub stop_strings: Vec<String>,

    /// The most memory for the KV cache; prompts wait their turn beyond it [default: what a GPU has free, less a
    /// pass's activations; on the CPU a quarter of what is free]
    #[arg(long, value_name = "MIB")]
    pub cache_memory: Option<usize>,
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

    pub(super) fn sampler(&self) -> kernels::Sampler {
        let Self { temperature, top_k, top_p, min_p, .. } = *self;
        kernels::Sampler { temperature: temperature.unwrap_or(0.0), top_k, top_p, min_p }
    }

    pub(super) fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0
    }

    /// `logits` with the penalty on each token of `seen`, once however often it is there.
    pub(super) fn penalized<'a>(&self, logits: &[f32], seen: impl Iterator<Item = &'a u32>) -> Vec<f32> {
        let (mut penalized, factor) = (logits.to_vec(), self.repetition_penalty);
        for token in seen.map(|token| *token as usize) {
            penalized[token] =
                if logits[token] < 0.0 { logits[token] * factor } else { logits[token] / factor };
        }
        penalized
    }

    /// Refuses values that make no sense.
    pub fn validate(&self) -> Result<()> {
        require_count("max-completion-length", self.max_completion_length)?;
        self.cache_memory.map_or(Ok(()), |mebibytes| require_count("cache-memory", mebibytes))?;
        let temperature = self.temperature.unwrap_or(0.0);
        require(
            temperature == 0.0 || (1e-4..=1e4).contains(&temperature),
            "temperature",
            temperature,
            "0, or from 0.0001 to 10000",
        )?;
        require(self.top_p > 0.0 && self.top_p <= 1.0, "top-p", self.top_p, "above 0 and at most 1")?;
        require((0.0..=1.0).contains(&self.min_p), "min-p", self.min_p, "from 0 to 1")?;
        let penalty = self.repetition_penalty;
        require((0.01..=100.0).contains(&penalty), "repetition-penalty", penalty, "from 0.01 to 100")?;
        require(!self.stop_strings.iter().any(String::is_empty), "stop-strings", "empty", "some text")?;
        let filters = self.top_k > 1 || self.top_p < 1.0 || self.min_p > 0.0;
        require(
            temperature > 0.0 || !filters,
            "temperature",
            temperature,
            "positive for --top-k, --top-p or --min-p to act",
        )
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn token(logits: &[f32], sampling: &Sampling, rng: &mut ChaCha8Rng) -> Option<u32> {
        sampling.sampler().draw(logits, rng.random())
    }

    fn assert_shares(sampling: Sampling, weights: [f64; 4]) {
        let (logits, mut rng) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), ChaCha8Rng::seed_from_u64(0));
        let mut counts = [0.0; 4];
        (0..20_000).for_each(|_| counts[token(&logits, &sampling, &mut rng).unwrap() as usize] += 1.0);
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            let deviation = (20_000.0 * share * (1.0 - share)).sqrt();
            assert!((count - 20_000.0 * share).abs() <= 4.0 * deviation, "{sampling:?}: {counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let at = |temperature| Sampling { temperature: Some(temperature), ..Sampling::default() };
        assert_shares(at(0.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(at(1.0), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(at(0.5), [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Sampling { top_k: 2, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, ..at(1.0) }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, top_k: 3, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 1e-9, ..at(1.0) }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn a_penalty_lowers_each_seen_token_once_whatever_its_sign() {
        let sampling = Sampling { repetition_penalty: 2.0, ..Sampling::default() };
        assert_eq!(sampling.penalized(&[3.0, -3.0, 1.0], [0, 1, 0].iter()), [1.5, -6.0, 1.0]);
    }

    #[test]
    fn a_nan_gives_no_token() {
        assert_eq!(token(&[0.0, f32::NAN], &Sampling::default(), &mut ChaCha8Rng::seed_from_u64(0)), None);
    }
}
