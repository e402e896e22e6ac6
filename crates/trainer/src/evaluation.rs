//! How well a model does on held-out data.

use std::collections::BTreeMap;
use std::fmt;

use chat_data::Dataset;
use serde::{Deserialize, Serialize};

use crate::text::grouped;

/// How well a model does on a dataset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// SFT's mean over all supervised tokens, DPO's mean over pairs, or minus GRPO's mean reward.
    pub loss: f64,
    /// The supervised or sampled tokens.
    pub num_tokens: u64,
    /// The examples.
    pub num_examples: u64,
    /// The mean of each reward that `--score` names, over greedy answers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, f64>,
    /// The share of those answers that ended by themselves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<f64>,
    /// The same for the model without its adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<Scores>,
    /// The method's own metrics, such as `perplexity`, `rewards/accuracies` or `reward`.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl Evaluation {
    /// A method's `loss` over `tokens` of `dataset`, with its other figures.
    pub fn new(loss: f64, tokens: usize, dataset: &Dataset, mut metrics: BTreeMap<String, f64>) -> Self {
        // JSON has no infinity, and a perplexity can reach it.
        metrics.values_mut().for_each(|value| *value = value.clamp(f64::MIN, f64::MAX));
        let (num_tokens, num_examples) = (tokens as u64, dataset.len() as u64);
        Self { loss, num_tokens, num_examples, scores: BTreeMap::new(), stopped: None, base: None, metrics }
    }

    pub(crate) fn with_scores(self, own: Scores, base: Option<Scores>) -> Self {
        Self { scores: own.scores, stopped: Some(own.stopped), base, ..self }
    }

    pub(crate) fn own_scores(&self) -> Option<Scores> {
        self.stopped.map(|stopped| Scores { scores: self.scores.clone(), stopped })
    }

    /// The loss, a metric or a score, by name.
    pub fn get(&self, name: &str) -> Option<f64> {
        match name {
            "loss" => Some(self.loss),
            "stopped" => self.stopped,
            _ => self.metrics.get(name).or(self.scores.get(name)).copied(),
        }
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, value)| write!(formatter, ", {name} {value:.4}"))?;
        write!(
            formatter,
            " ({} tokens of {} examples)",
            grouped(self.num_tokens),
            grouped(self.num_examples)
        )?;
        self.own_scores().iter().try_for_each(|own| write!(formatter, "\nscore: {own}"))?;
        self.base.iter().try_for_each(|base| write!(formatter, "\nwithout the adapter: {base}"))
    }
}

/// How good a model's generated answers are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// Each reward's mean, by its name.
    pub scores: BTreeMap<String, f64>,
    /// The share of answers that ended by themselves.
    pub stopped: f64,
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scores.iter().try_for_each(|(name, mean)| write!(formatter, "{name} {mean:.3}, "))?;
        write!(formatter, "{:.0}% of answers stop", 100.0 * self.stopped)
    }
}
