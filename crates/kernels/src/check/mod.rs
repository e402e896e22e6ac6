//! One suite that holds any backend's [`Kernels`] to the reference, at tile edges too.
//!
//! Each case runs twice on the same numbers: on the device in the type under test, and through the
//! [`reference`](mod@crate::reference) on the CPU in f32.

mod cases;
mod inputs;

use burn::tensor::DType;

use crate::{Cpu, Kernels};
use cases::Case;
use inputs::Inputs;

/// How one case went.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The method of [`Kernels`].
    pub kernel: &'static str,
    /// The case's shapes and options.
    pub case: String,
    /// The largest difference, as a share of the largest expected value. Infinite for a NaN.
    pub error: f32,
    /// The largest error that rounding explains.
    pub tolerance: f32,
}

impl Outcome {
    /// Whether the kernel agreed with the reference.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Runs every kernel of `B` on `device`, with activations of `dtype`.
pub fn kernels<B: Kernels>(device: &B::Device, dtype: DType) -> Vec<Outcome> {
    // A few roundings to the type's precision, or in f32 a different order of summation.
    let tolerance = match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 1e-5,
    };
    let mut outcomes = Vec::new();
    for (seed, case) in Case::all().into_iter().enumerate() {
        let found = case.run::<B>(&mut Inputs::new(seed, device.clone(), dtype, false));
        let expected = case.run::<Cpu>(&mut Inputs::new(seed, Default::default(), dtype, true));
        outcomes.extend(found.into_iter().zip(expected).map(|((kernel, found), (_, expected))| Outcome {
            kernel,
            case: format!("{case:?}"),
            error: relative_error(&found, &expected),
            tolerance,
        }));
    }
    outcomes
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    if found.len() != expected.len() || found.iter().chain(expected).any(|value| !value.is_finite()) {
        return f32::INFINITY;
    }
    // The floor keeps a result that should be zero from being held to its own rounding.
    let scale = expected.iter().fold(0.25f32, |largest, value| largest.max(value.abs()));
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / scale).fold(0.0, f32::max)
}
