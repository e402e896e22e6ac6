//! The nonlinearities of gated MLPs.

use std::f32::consts::FRAC_2_PI;

/// What [`Kernels::glu`](crate::Kernels::glu) makes of a gate `g` and a value `u`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `g·sigmoid(g)·u`: SwiGLU.
    Silu,
    /// `gelu(g)·u`, with GELU's approximation by `tanh`: GeGLU.
    GeluTanh,
    /// `g·sigmoid(slope·g)·(u + 1)`, as gpt-oss has it. In a row, gates and values take turns.
    ClampedSilu {
        /// 1.702 makes it close to GELU.
        slope: f32,
        /// `g` is first clamped to at most this, and `u` to within this of zero.
        limit: f32,
    },
}

impl Activation {
    /// Each is `g·sigmoid(a·g + b·g³)`, since `1 + tanh(x)` is `2·sigmoid(2x)`. These are `a` and `b`.
    pub(crate) fn coefficients(self) -> [f32; 2] {
        match self {
            Self::Silu => [1.0, 0.0],
            Self::GeluTanh => [1.0, 0.044_715].map(|own| own * 2.0 * FRAC_2_PI.sqrt()),
            Self::ClampedSilu { slope, .. } => [slope, 0.0],
        }
    }

    pub(crate) fn limit(self) -> Option<f32> {
        if let Self::ClampedSilu { limit, .. } = self { Some(limit) } else { None }
    }
}
