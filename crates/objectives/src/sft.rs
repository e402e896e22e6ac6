//! Supervised fine-tuning.

use crate::{Loss, Objective, total_log_prob};

/// The mean of `-log p` over all supervised tokens.
#[derive(Debug, Clone, Copy, Default)]
pub struct CrossEntropy;

impl Objective for CrossEntropy {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let count = log_probs.iter().map(|sequence| sequence.len()).sum();
        Loss::new(
            -log_probs.iter().copied().map(total_log_prob).sum::<f64>(),
            count as f64,
            vec![-1.0; count],
        )
    }

    fn constant_gradient(&self) -> Option<f32> {
        Some(-1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_counts_the_same() {
        assert_eq!(CrossEntropy.loss(&[&[-1.0], &[], &[-2.0, -4.0]]), Loss::new(7.0, 3.0, vec![-1.0; 3]));
    }
}
