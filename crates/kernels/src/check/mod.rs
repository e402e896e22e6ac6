//! One suite that holds any backend's [`Kernels`] to the reference, at tile edges too.
//!
//! Each case runs twice on the same numbers: on the device in the type under test, and through the
//! [`reference`](mod@crate::reference) on the CPU in f32.

#[macro_use]
mod cases;
mod hybrid;
mod inputs;
mod packed_moments;

use std::panic::{AssertUnwindSafe, catch_unwind};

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
    /// Compares a kernel's result for activations of `dtype` with what was expected of it.
    pub fn compare(
        kernel: &'static str,
        case: String,
        found: &[f32],
        expected: &[f32],
        dtype: DType,
    ) -> Self {
        // A few roundings to the type's precision, or in f32 a different order of summation.
        let tolerance = match dtype {
            DType::BF16 => 2e-2,
            DType::F16 => 3e-3,
            _ => 1e-5,
        };
        Self { kernel, case, error: relative_error(found, expected), tolerance }
    }

    /// Whether the kernel agreed with the reference.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// How much of the suite to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Each kernel once or twice, at shapes like a model's.
    Quick,
    /// Those, and every edge.
    Full,
}

/// Runs every kernel of `B` on `device`, with activations of `dtype`.
pub fn kernels<B: Kernels>(device: &B::Device, dtype: DType) -> Vec<Outcome> {
    kernels_to::<B>(Depth::Full, device, dtype)
}

/// The same, to the chosen depth. A case that panics, as burn does when a GPU refuses a kernel, fails.
pub fn kernels_to<B: Kernels>(depth: Depth, device: &B::Device, dtype: DType) -> Vec<Outcome> {
    let edges = if depth == Depth::Full { Case::edges() } else { Vec::new() };
    let mut outcomes = Vec::new();
    for (seed, case) in Case::typical()
        .into_iter()
        .chain(hybrid::Case::typical().into_iter().map(Case::Hybrid))
        .chain(edges)
        .enumerate()
    {
        let run = || case.run::<B, false>(&mut Inputs::new(seed, device.clone(), dtype));
        let found = catch_unwind(AssertUnwindSafe(run)).unwrap_or_default();
        let expected = case.run::<Cpu, true>(&mut Inputs::new(seed, Default::default(), dtype));
        outcomes.extend(expected.iter().enumerate().map(|(index, (kernel, expected))| {
            let found = found.get(index).map_or(&[f32::NAN][..], |(_, found)| found);
            // The optimiser works in f32 whatever the activations are.
            let dtype = if matches!(case, Case::AdamW { .. }) { DType::F32 } else { dtype };
            Outcome::compare(kernel, format!("{case:?}"), found, expected, dtype)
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
