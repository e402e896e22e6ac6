//! What generation is asked for, and what it gives.

use serde::{Deserialize, Serialize};

use super::Sampling;
use crate::executor::AdapterChoice;
use crate::{Error, Result};

/// Tokens to continue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// Usually from [`ChatTokenizer::prompt`](chat_data::ChatTokenizer::prompt).
    pub tokens: Vec<u32>,
    /// The completions wanted.
    pub count: usize,
    /// Each completion's randomness comes from this and its own index, whatever else is in the batch.
    pub seed: u64,
}

impl Prompt {
    /// Asks for one completion.
    pub fn new(tokens: Vec<u32>, seed: u64) -> Self {
        Self { tokens, count: 1, seed }
    }

    /// Asks for `count` completions.
    pub fn with_count(self, count: usize) -> Self {
        Self { count, ..self }
    }
}

/// A prompt for a [`Scheduler`](super::Scheduler), with settings of its own.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What to continue, and how many times.
    pub prompt: Prompt,
    /// How. The scheduler has its cache already and knows no text, so it does not read `cache_memory` or
    /// `stop_strings`.
    pub sampling: Sampling,
    /// The tokens that end a completion.
    pub stop_tokens: Vec<u32>,
    /// The adapter that answers.
    pub adapter: AdapterChoice,
    /// How many of the likeliest tokens each [`Token`] lists. Any at all bring a row of logits to the host.
    pub top_log_probs: usize,
    /// Whether the prompt's own tokens are [scored](Progress::Scored).
    pub scores_prompt: bool,
    /// Whether a completion keeps its place in the cache after a stop token, until the caller
    /// [extends](super::Scheduler::extend) or [ends](super::Scheduler::end) it.
    pub pauses: bool,
}

impl Request {
    /// Asks the live adapter.
    pub fn new(prompt: Prompt, sampling: Sampling, stop_tokens: Vec<u32>) -> Self {
        Self {
            prompt,
            sampling,
            stop_tokens,
            adapter: AdapterChoice::Live,
            top_log_probs: 0,
            scores_prompt: false,
            pauses: false,
        }
    }

    /// Refuses what a model with this many tokens cannot do.
    pub fn validate(&self, vocabulary: usize) -> Result<()> {
        self.sampling.validate()?;
        match self.prompt.tokens.iter().max() {
            None => Err(Error::Misuse("a prompt has no tokens".into())),
            Some(&token) if token as usize >= vocabulary => Err(Error::UnknownToken { token, vocabulary }),
            Some(_) => Ok(()),
        }
    }
}

/// What a request gained in one step.
#[derive(Debug, Clone, PartialEq)]
pub enum Progress {
    /// Each of the prompt's tokens but the first, at a temperature of 1. This comes before any token is drawn.
    Scored(Vec<Token>),
    /// One more token.
    Drew {
        /// Which of the prompt's completions it belongs to.
        completion: usize,
        /// The token.
        token: Token,
        /// Why it is the completion's last, if it is.
        finish: Option<Finish>,
    },
    /// A logit was not finite, and the request has been dropped.
    NotFinite,
}

/// A token in its place. Log-probabilities are at the request's temperature (1 if that is 0), before any penalty
/// or filter.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability.
    pub log_prob: f32,
    /// The likeliest tokens there and their log-probabilities, in falling order.
    pub top: Vec<(u32, f32)>,
}

impl Token {
    /// The token `id` among `logits`, with the `top` likeliest. `None` if a logit is not finite.
    pub(super) fn among(id: u32, logits: &[f32], temperature: f32, top: usize) -> Option<Self> {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let scaled = |logit: f32| (logit - largest) / temperature;
        let log_total = logits.iter().map(|logit| f64::from(scaled(*logit).exp())).sum::<f64>().ln() as f32;
        let mut best = Vec::<(u32, f32)>::with_capacity(top + 1);
        for (token, &logit) in (0..).zip(logits) {
            if !logit.is_finite() {
                return None;
            }
            if best.len() < top || best.last().is_some_and(|least| least.1 < logit) {
                best.insert(best.partition_point(|other| other.1 >= logit), (token, logit));
                best.truncate(top);
            }
        }
        let log_prob = |logit| scaled(logit) - log_total;
        best.iter_mut().for_each(|(_, value)| *value = log_prob(*value));
        Some(Self { id, log_prob: log_prob(logits[id as usize]), top: best })
    }
}

/// What the model wrote.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Each one's log-probability as it was drawn: at the temperature (1 if that is 0), before any filter.
    pub log_probs: Vec<f32>,
    /// Why it ended.
    pub finish: Finish,
}

/// Why a completion ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote a stop token or a stop string.
    Stop,
    /// It reached the longest length allowed.
    Length,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_tokens_come_in_order_at_the_temperature() {
        let token = Token::among(0, &[0.1f32, 0.4, 0.2, 0.3].map(f32::ln), 0.5, 2).unwrap();
        let found = [(token.id, token.log_prob), token.top[0], token.top[1]];
        for ((id, log_prob), (expected, weight)) in found.into_iter().zip([(0, 1.0), (1, 16.0), (3, 9.0)]) {
            assert!(id == expected && (log_prob.exp() - weight / 30.0).abs() < 1e-6, "{token:?}");
        }
        assert_eq!((token.top.len(), Token::among(0, &[0.0, f32::NAN], 1.0, 0)), (2, None));
    }
}
