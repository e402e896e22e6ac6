//! REINFORCE leave-one-out.

use crate::{Loss, Objective, Scored};

/// RLOO's loss. A whole completion is one action, whose ratio is the product of its tokens'.
///
/// It has no KL term: that is taken off the rewards, before
/// [`leave_one_out_advantages`](crate::leave_one_out_advantages).
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Rloo {
    /// How far below 1 a ratio may fall, and how far above 1 it may rise, before it is clipped.
    pub epsilon: [f64; 2],
}

impl Default for Rloo {
    fn default() -> Self {
        Self { epsilon: [0.2, 0.2] }
    }
}

impl Rloo {
    /// The objective for a batch of these completions, each with a [`weight`](Scored::weight) of 1 over the step's
    /// completions. It panics on a batch of other lengths.
    pub fn over(self, completions: &[Scored]) -> impl Objective {
        Actions { rloo: self, completions }
    }
}

struct Actions<'a> {
    rloo: Rloo,
    completions: &'a [Scored],
}

impl Objective for Actions<'_> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        assert_eq!(log_probs.len(), self.completions.len(), "a sequence for each completion");
        let (lowest, highest) = (1.0 - self.rloo.epsilon[0], 1.0 + self.rloo.epsilon[1]);
        // The weights have already divided it.
        let mut loss = Loss::new(0.0, 0.0, Vec::new());
        for (new, Scored { advantage, weight, old, .. }) in log_probs.iter().zip(self.completions) {
            let old = old.as_deref().unwrap_or(new);
            assert_eq!(old.len(), new.len(), "an old log-probability for each token");
            let ratio = (crate::total_log_prob(new) - crate::total_log_prob(old)).exp();
            let (low, high) = (*advantage < 0.0 && ratio < lowest, *advantage > 0.0 && ratio > highest);
            let value = -advantage * weight * if low || high { ratio.clamp(lowest, highest) } else { ratio };
            loss.sum += value;
            loss.gradient
                .extend(std::iter::repeat_n(if low || high { 0.0 } else { value as f32 }, new.len()));
            for (kind, is_clipped) in [("low", low), ("high", high), ("region", low || high)] {
                loss.metrics.record(&format!("clip_ratio/{kind}_mean"), f64::from(is_clipped));
            }
        }
        loss
    }
}
