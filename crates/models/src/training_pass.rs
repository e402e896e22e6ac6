//! The settings of one pass in training.

use burn::tensor::backend::Backend;
use kernels::Dropout;
use lora::Adapter;

/// How one micro-batch is trained on.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct TrainingPass {
    /// The run's seed. With `step` and `first_token`, it fixes the dropout masks.
    pub seed: u64,
    /// The optimiser step that the batch belongs to.
    pub step: u64,
    /// The tokens of that step that came before this batch.
    pub first_token: usize,
    /// Whether the adapter's dropout applies.
    pub dropout: bool,
    /// This many layers, from the first on, keep only their inputs, and compute the rest again in the
    /// backward pass. It may exceed the model's layers.
    pub recomputed_layers: usize,
    /// Whether those inputs wait in host memory.
    pub offload_inputs: bool,
    /// What the logits are divided by.
    pub temperature: f32,
    /// NEFTune's alpha: how much noise the embeddings get. It is seeded as dropout is.
    pub noise_alpha: f32,
}

impl TrainingPass {
    /// The first batch of a step, with dropout and without recomputation.
    pub fn new(seed: u64, step: u64) -> Self {
        Self {
            seed,
            step,
            first_token: 0,
            dropout: true,
            recomputed_layers: 0,
            offload_inputs: false,
            temperature: 1.0,
            noise_alpha: 0.0,
        }
    }

    pub(crate) fn mask<A: Backend>(&self, adapter: &Adapter<A>, layer: usize) -> Option<Dropout> {
        let mask = adapter.dropout(layer, self.seed, self.step).filter(|_| self.dropout)?;
        Some(mask.from_row(self.first_token))
    }
}
