//! What happens to logits before their softmax.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// A logit `z` becomes `cap·tanh(z / cap) / temperature`, or `z / temperature` if there is no cap.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Softening {
    /// What logits are divided by, last of all.
    pub temperature: f32,
    /// The soft cap, which no logit exceeds.
    pub cap: Option<f32>,
}

impl From<f32> for Softening {
    fn from(temperature: f32) -> Self {
        Self { temperature, cap: None }
    }
}

impl Softening {
    /// f32 `logits` under the cap, before the temperature.
    pub fn capped<B: Backend>(self, logits: Tensor<B, 2>) -> Tensor<B, 2> {
        match self.cap {
            Some(cap) => (logits / cap).tanh() * cap,
            None => logits,
        }
    }

    /// The gradient of the logits that gave `capped`, from that of `capped`.
    pub fn capped_backward<B: Backend>(self, capped: Tensor<B, 2>, gradient: Tensor<B, 2>) -> Tensor<B, 2> {
        match self.cap {
            Some(cap) => gradient * ((capped / cap).square().neg() + 1.0),
            None => gradient,
        }
    }
}
