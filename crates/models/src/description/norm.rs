//! Norms, and how a part of a layer is joined to the residual stream.

use super::tensors::VectorSpec;

/// `x + scale·post_norm(f(pre_norm(x)))`, for a mixer or an MLP `f`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ResidualConfig {
    /// On the input of `f`.
    pub pre_norm: Option<NormConfig>,
    /// On its output.
    pub post_norm: Option<NormConfig>,
    /// What that is then multiplied by.
    pub scale: f32,
}

/// An RMS norm.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct NormConfig {
    /// Its gains.
    pub weight: VectorSpec,
    /// What all of those are multiplied by.
    pub scale: f32,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl NormConfig {
    pub(crate) fn new(weight: VectorSpec, epsilon: f32) -> Self {
        Self { weight, scale: 1.0, epsilon }
    }
}

impl ResidualConfig {
    pub(crate) fn norms(&self) -> impl Iterator<Item = &NormConfig> {
        self.pre_norm.iter().chain(&self.post_norm)
    }
}
