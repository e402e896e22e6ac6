//! Group relative policy optimisation.

use serde::{Deserialize, Serialize};

use crate::{Loss, Objective};

/// How tokens' losses are averaged, as TRL defines it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GrpoLoss {
    /// Over all tokens of the step.
    #[default]
    Dapo,
    /// Over each completion's tokens, then over completions.
    Grpo,
    /// Over as many tokens as the completions could have had.
    DrGrpo,
    /// Over each batch's tokens, then over batches.
    Bnpo,
}

impl GrpoLoss {
    /// The weight of each completion's tokens in its step's loss.
    ///
    /// `lengths` has the tokens in the loss of all the step's completions, `batch_size` at a time.
    /// Knowing the weights beforehand, a step can leave out completions whose gradient is zero.
    ///
    /// # Panics
    ///
    /// If `batch_size` is 0.
    pub fn weights(self, lengths: &[usize], batch_size: usize, max_length: usize) -> Vec<f64> {
        let (batches, all_tokens) = (lengths.len().div_ceil(batch_size), lengths.iter().sum::<usize>());
        let mut weights = Vec::new();
        for batch in lengths.chunks(batch_size) {
            let batch_tokens: usize = batch.iter().sum();
            weights.extend(batch.iter().map(|length| match self {
                Self::Dapo => 1.0 / all_tokens.max(1) as f64,
                Self::Grpo => 1.0 / (length.max(&1) * lengths.len()) as f64,
                Self::DrGrpo => 1.0 / (max_length * lengths.len()) as f64,
                Self::Bnpo => 1.0 / (batch_tokens.max(1) * batches) as f64,
            }));
        }
        weights
    }
}

/// GRPO's settings.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Grpo {
    /// The weight of the KL divergence from the reference policy.
    pub beta: f64,
    /// How far below 1 a ratio may fall, and how far above 1 it may rise, before it is clipped.
    pub epsilon: [f64; 2],
    /// One ratio for each completion, the geometric mean of its tokens' (GSPO).
    pub sequence_ratios: bool,
}

impl Default for Grpo {
    fn default() -> Self {
        Self { beta: 0.0, epsilon: [0.2, 0.2], sequence_ratios: false }
    }
}

/// What the loss needs to know about one completion.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    /// From [`advantages`](crate::advantages).
    pub advantage: f64,
    /// From [`GrpoLoss::weights`].
    pub weight: f64,
    /// Its tokens' log-probabilities when it was sampled, if the policy has changed since.
    pub old: Option<Vec<f32>>,
    /// The same under the reference policy. They are needed unless `beta` is 0.
    pub reference: Option<Vec<f32>>,
}

impl Scored {
    /// A completion of the present policy.
    pub fn new(advantage: f64, weight: f64) -> Self {
        Self { advantage, weight, old: None, reference: None }
    }
}

impl Grpo {
    /// The objective for a batch of these completions. It panics on a batch of other lengths, or if
    /// `beta` is not 0 and a completion has no [`reference`](Scored::reference).
    pub fn over(self, completions: &[Scored]) -> impl Objective {
        Completions { grpo: self, completions }
    }

    fn add(&self, log_probs: &[f32], scored: &Scored, loss: &mut Loss) {
        let Scored { advantage, weight, .. } = *scored;
        let old = scored.old.as_deref().unwrap_or(log_probs);
        assert_eq!(old.len(), log_probs.len(), "an old log-probability for each token");
        let log_ratios: Vec<f64> =
            log_probs.iter().zip(old).map(|(new, old)| f64::from(*new) - f64::from(*old)).collect();
        let mean_log_ratio = log_ratios.iter().sum::<f64>() / log_ratios.len() as f64;
        let (lowest, highest) = (1.0 - self.epsilon[0], 1.0 + self.epsilon[1]);

        let (mut clipped, mut divergence) = ([0.0; 2], 0.0);
        for (token, log_ratio) in log_ratios.iter().enumerate() {
            let ratio = if self.sequence_ratios { mean_log_ratio } else { *log_ratio }.exp();
            let (too_low, too_high) = (advantage < 0.0 && ratio < lowest, advantage > 0.0 && ratio > highest);
            clipped = [clipped[0] + f64::from(too_low), clipped[1] + f64::from(too_high)];
            // A shared ratio gives each token the same gradient: 1/n of the sum over n tokens.
            let (mut value, mut gradient) = match too_low || too_high {
                true => (-advantage * ratio.clamp(lowest, highest), 0.0),
                false => (-advantage * ratio, -advantage * ratio),
            };
            if self.beta != 0.0 {
                let reference = scored.reference.as_ref().expect("a KL term needs the reference");
                let gap = f64::from(reference[token]) - f64::from(log_probs[token]);
                // Weighted by the token's ratio, which makes the estimate's gradient unbiased.
                let estimate = (gap.exp_m1() - gap) * log_ratio.exp();
                divergence += estimate;
                value += self.beta * estimate;
                gradient -= self.beta * gap * log_ratio.exp();
            }
            loss.sum += weight * value;
            loss.gradient.push((weight * gradient) as f32);
        }

        let tokens = log_probs.len() as f64;
        let counted = if self.sequence_ratios { tokens.min(1.0) } else { tokens };
        let [low, high] = clipped.map(|count| count * counted / tokens.max(1.0));
        loss.metrics.add("clip_ratio/low_mean", low, counted);
        loss.metrics.add("clip_ratio/high_mean", high, counted);
        loss.metrics.add("clip_ratio/region_mean", low + high, counted);
        if self.beta != 0.0 {
            loss.metrics.add("kl", divergence, tokens);
        }
    }
}

struct Completions<'a> {
    grpo: Grpo,
    completions: &'a [Scored],
}

impl Objective for Completions<'_> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        assert_eq!(log_probs.len(), self.completions.len(), "a sequence for each completion");
        // The weights have already divided it.
        let mut loss = Loss::new(0.0, 0.0, Vec::new());
        log_probs
            .iter()
            .zip(self.completions)
            .for_each(|(log_probs, scored)| self.grpo.add(log_probs, scored, &mut loss));
        loss
    }
}
