//! What an objective is, and what it returns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A loss on the log-probabilities of a batch's supervised tokens.
pub trait Objective {
    /// `log_probs` has an entry for each sequence of the batch.
    fn loss(&self, log_probs: &[&[f32]]) -> Loss;

    /// `Some(factor)` if the loss is `factor` times the mean log-probability and nothing more. The
    /// backward pass then starts without waiting for the values, and `loss` is not called.
    fn constant_gradient(&self) -> Option<f32> {
        None
    }
}

/// One micro-batch's share of a step's loss.
///
/// A step adds up its sums and divides once by its counts, so how it is split changes nothing.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The loss, not yet divided.
    pub sum: f64,
    /// The tokens, pairs or sequences that it covers. If all of a step's counts are 0, its sums are
    /// taken as they are.
    pub count: f64,
    /// The derivative of `sum` for each log-probability, in order.
    pub gradient: Vec<f32>,
    /// What else to log.
    pub metrics: Metrics,
}

impl Loss {
    /// A loss with nothing else to log.
    pub fn new(sum: f64, count: f64, gradient: Vec<f32>) -> Self {
        Self { sum, count, gradient, metrics: Metrics::default() }
    }
}

/// Named means, which merge across micro-batches and steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics(BTreeMap<String, (f64, f64)>);

impl Metrics {
    /// Adds one value to a mean.
    pub fn record(&mut self, name: &str, value: f64) {
        self.add(name, value, 1.0);
    }

    /// Adds `count` values, whose total is `sum`, to a mean.
    pub fn add(&mut self, name: &str, sum: f64, count: f64) {
        let totals = self.0.entry(name.to_owned()).or_default();
        *totals = (totals.0 + sum, totals.1 + count);
    }

    /// Adds all of `other`'s values.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, (sum, count))| self.add(name, *sum, *count));
    }

    /// Each mean that has any values.
    pub fn means(&self) -> BTreeMap<String, f64> {
        let filled = self.0.iter().filter(|(_, (_, count))| *count > 0.0);
        filled.map(|(name, (sum, count))| (name.clone(), sum / count)).collect()
    }
}

/// A sequence's log-probability: the sum of its tokens', in f64.
pub fn total_log_prob(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}
