//! The operands of an AdamW update.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// AdamW's running means of the gradient and of its square: flat, f32.
#[derive(Debug, Clone)]
pub struct Moments<B: Backend> {
    /// The mean gradient.
    pub first: Tensor<B, 1>,
    /// The mean squared gradient.
    pub second: Tensor<B, 1>,
}

/// The settings of one AdamW update, as PyTorch defines them.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// The update's number, from 1.
    pub step: u64,
    /// The learning rate.
    pub learning_rate: f64,
    /// The decay of each moment.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// What gradients are multiplied by first: the mean over tokens and the clipping, in one.
    pub gradient_scale: f64,
}

impl AdamW {
    /// PyTorch's betas and epsilon, no weight decay, and gradients as they are.
    pub fn new(step: u64, learning_rate: f64) -> Self {
        let betas = [0.9, 0.999];
        Self { step, learning_rate, betas, epsilon: 1e-8, weight_decay: 0.0, gradient_scale: 1.0 }
    }

    /// What each moment is divided by to undo its start at zero.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.step as f64))
    }
}
