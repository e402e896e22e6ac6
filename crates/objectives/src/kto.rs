//! Kahneman-Tversky optimisation: learning from answers that are each labelled good or bad.

use std::ops::Range;

use crate::logistic::sigmoid;
use crate::{Loss, Objective, total_log_prob};

/// KTO's settings.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Kto {
    /// What log-ratios are multiplied by. It must be positive.
    pub beta: f64,
    /// The weight of a desirable answer's loss.
    pub desirable_weight: f64,
    /// That of an undesirable one's.
    pub undesirable_weight: f64,
}

/// What the loss needs to know of an answer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Labelled {
    /// Its label.
    pub is_desirable: bool,
    /// Its [`total_log_prob`] under the reference policy. `None` says that the policy still equals that.
    pub reference: Option<f64>,
}

/// KTO's objective for a batch, or for a part of one.
#[derive(Debug, Clone, Copy)]
pub struct KtoBatch<'a> {
    kto: Kto,
    answers: &'a [Labelled],
    kl: f64,
    /// The whole batch's undesirable and desirable answers.
    counts: [usize; 2],
}

impl Kto {
    /// Both weights are 1.
    pub fn new(beta: f64) -> Self {
        Self { beta, desirable_weight: 1.0, undesirable_weight: 1.0 }
    }

    /// The objective for a batch with a sequence for each of `answers`. It panics on any other.
    ///
    /// `kl` estimates the policy's divergence from the reference: it is the mean log-ratio of each prompt with
    /// another one's answer, and counts as 0 if it is less. With 0 this is TRL's `apo_zero_unpaired`.
    pub fn against(self, answers: &[Labelled], kl: f64) -> KtoBatch<'_> {
        let count = |label| answers.iter().filter(|answer| answer.is_desirable == label).count();
        KtoBatch { kto: self, answers, kl: kl.max(0.0), counts: [false, true].map(count) }
    }
}

impl KtoBatch<'_> {
    /// The objective for a micro-batch with only these of the answers.
    pub fn part(self, answers: Range<usize>) -> Self {
        Self { answers: &self.answers[answers], ..self }
    }
}

impl Objective for KtoBatch<'_> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        assert_eq!(log_probs.len(), self.answers.len(), "a sequence for each answer");
        let (beta, mut result) = (self.kto.beta, Loss::new(0.0, log_probs.len() as f64, Vec::new()));
        for (sequence, answer) in log_probs.iter().zip(self.answers) {
            let total = total_log_prob(sequence);
            let ratio = total - answer.reference.unwrap_or(total);
            let (sign, weight, [reward_name, log_prob_name]) = match answer.is_desirable {
                true => (1.0, self.kto.desirable_weight, ["rewards/chosen", "logps/chosen"]),
                false => (-1.0, self.kto.undesirable_weight, ["rewards/rejected", "logps/rejected"]),
            };
            let gain = sign * beta * (ratio - self.kl);
            result.sum += weight * sigmoid(-gain);
            let gradient = -weight * sign * beta * sigmoid(gain) * sigmoid(-gain);
            result.gradient.extend(std::iter::repeat_n(gradient as f32, sequence.len()));

            result.metrics.record(reward_name, beta * ratio);
            result.metrics.record(log_prob_name, total);
            result.metrics.record("kl", self.kl);
            if !self.counts.contains(&0) {
                // Over the whole batch these add up to the difference of the two labels' means, and to 1.
                let share = 1.0 / self.counts[usize::from(answer.is_desirable)] as f64;
                result.metrics.add("rewards/margins", sign * beta * ratio * share, 0.5 * share);
            }
        }
        result
    }
}
