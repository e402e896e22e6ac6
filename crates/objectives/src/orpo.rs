//! Odds ratio preference optimisation.

use crate::dpo::record_pair;
use crate::logistic::{sigmoid, softplus};
use crate::{Loss, Objective, total_log_prob};

/// The odds of an answer that is certain would be infinite. f32 tells no mean nearer to 0 than this from certainty.
const NEAREST_TO_CERTAIN: f64 = -1e-8;

/// Cross-entropy on prompts and chosen answers, and a loss on the ratio of the two answers' odds.
///
/// Each pair is three sequences: its prompt, its chosen answer and its rejected one. TRL's cross-entropy covers
/// the prompt; give an empty one to leave it out.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Orpo {
    /// The weight of the odds ratio's loss.
    pub beta: f64,
    /// For a micro-batch: how many tokens a pair has in the cross-entropy, as a mean over its whole batch.
    pub tokens_per_pair: Option<f64>,
}

impl Orpo {
    /// The objective for a whole batch.
    pub fn new(beta: f64) -> Self {
        Self { beta, tokens_per_pair: None }
    }
}

impl Objective for Orpo {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let (pairs, rest) = log_probs.as_chunks::<3>();
        assert!(rest.is_empty(), "three sequences for each pair");
        let tokens: usize = pairs.iter().map(|[prompt, chosen, _]| prompt.len() + chosen.len()).sum();
        let sft_gradient = -1.0 / self.tokens_per_pair.unwrap_or(tokens.max(1) as f64 / pairs.len() as f64);

        let mut result = Loss::new(0.0, pairs.len() as f64, Vec::new());
        for &[prompt, chosen, rejected] in pairs {
            let lengths = [chosen, rejected].map(|side| side.len().max(1) as f64);
            let means = [total_log_prob(chosen) / lengths[0], total_log_prob(rejected) / lengths[1]];
            let complements = means.map(|mean| -mean.min(NEAREST_TO_CERTAIN).exp_m1());
            let log_odds = means[0] - means[1] - (complements[0] / complements[1]).ln();
            let nll = sft_gradient * (total_log_prob(prompt) + total_log_prob(chosen));
            result.sum += nll + self.beta * softplus(-log_odds);

            let [up, down] =
                [0, 1].map(|side| self.beta * sigmoid(-log_odds) / complements[side] / lengths[side]);
            for (part, gradient) in [(prompt, sft_gradient), (chosen, sft_gradient - up), (rejected, down)] {
                result.gradient.extend(std::iter::repeat_n(gradient as f32, part.len()));
            }

            record_pair(&mut result.metrics, means.map(|mean| self.beta * mean), means);
            result.metrics.record("nll_loss", nll);
            result.metrics.record("log_odds_ratio", -softplus(-log_odds));
            result.metrics.record("log_odds_chosen", log_odds);
        }
        result
    }
}
