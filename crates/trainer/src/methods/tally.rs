//! An evaluation's sums.

use objectives::{Loss, Metrics, Objective};
use serde::{Deserialize, Serialize};

use super::HeldOut;
use crate::{Evaluation, Events, Result, Trainer};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    sum: f64,
    count: f64,
    tokens: usize,
    pub metrics: Metrics,
}

impl Tally {
    /// The mean loss and metrics, once `measure` has added every batch. Several devices share the batches.
    pub fn evaluate(
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
        mut measure: impl FnMut(&[usize], &mut Self) -> Result<()>,
    ) -> Result<Evaluation> {
        let batches = held_out.map_batches(trainer, events, |examples| {
            let mut own = Self::default();
            measure(examples, &mut own).map(|()| own)
        })?;
        let mut all = Self::default();
        for Self { sum, count, tokens, metrics } in batches {
            (all.sum, all.count, all.tokens) = (all.sum + sum, all.count + count, all.tokens + tokens);
            all.metrics.merge(&metrics);
        }
        Ok(Evaluation::new(all.sum / all.count, all.tokens, held_out.dataset, all.metrics.means()))
    }

    /// Adds `objective` on one pass's `log_probs`.
    pub fn add(&mut self, objective: &dyn Objective, log_probs: &[Vec<f32>]) {
        let Loss { sum, count, gradient, metrics, .. } =
            objective.loss(&Vec::from_iter(log_probs.iter().map(Vec::as_slice)));
        (self.sum, self.count, self.tokens) =
            (self.sum + sum, self.count + count, self.tokens + gradient.len());
        self.metrics.merge(&metrics);
    }
}
