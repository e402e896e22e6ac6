//! A step's losses, counts and metrics, over its micro-batches and its processes.

use objectives::Metrics;
use serde::{Deserialize, Serialize};

/// What the host has added up since the last step.
#[derive(Default)]
pub(crate) struct Pending {
    pub batches: Vec<PendingBatch>,
    pub count: f64,
    pub tokens: usize,
    pub metrics: Metrics,
}

pub(crate) struct PendingBatch {
    /// The part of its loss that the host worked out.
    pub loss: f64,
    pub count: f64,
    pub router_loss_weight: f64,
}

/// One process's part of a step.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sums {
    /// The loss that the host worked out, and the device's, which is still scaled.
    pub losses: [f64; 2],
    pub count: f64,
    pub tokens: usize,
    pub metrics: Metrics,
}

impl Pending {
    pub fn sums(self, device_loss: f64, router_losses: &[f64]) -> Sums {
        let (Self { batches, count, tokens, mut metrics }, mut loss) = (self, 0.0);
        for (index, batch) in batches.iter().enumerate() {
            loss += batch.loss;
            if let Some(router_loss) = router_losses.get(index) {
                loss += batch.router_loss_weight * router_loss * batch.count;
                metrics.record("aux_loss", *router_loss);
            }
        }
        Sums { losses: [loss, device_loss], count, tokens, metrics }
    }
}

impl Sums {
    pub fn plus(mut self, other: Self) -> Self {
        self.losses = [0, 1].map(|kind| self.losses[kind] + other.losses[kind]);
        (self.count, self.tokens) = (self.count + other.count, self.tokens + other.tokens);
        self.metrics.merge(&other.metrics);
        self
    }
}
