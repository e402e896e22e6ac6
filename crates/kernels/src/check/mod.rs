//! One suite that holds any backend's [`Kernels`] to the reference, at tile edges too.
//!
//! Each case runs twice on the same numbers: on the device in the type under test, and through the
//! [`reference`](mod@crate::reference) on the CPU in f32.

#[macro_use]
mod cases;
mod families;
mod generation;
mod hybrid;
mod inputs;
mod mixture;
mod packed_moments;
mod rowwise;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::DType;

use crate::{Cpu, Kernels};
use inputs::Inputs;
pub use mixture::{ExpertWork, packed_experts};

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

/// What a model and its run will ask of a backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// Some of its layers have the delta rule.
    pub has_delta_rule: bool,
    /// Some are mixtures of experts.
    pub has_experts: bool,
    /// It has something that only a few families have: GELU, sinks, a soft cap or a short convolution.
    pub has_rare_parts: bool,
    /// It is trained.
    pub trains: bool,
    /// It generates, with a cache.
    pub generates: bool,
}

/// A few kernels on one set of operands. Cases do not depend on each other.
#[derive(Debug)]
pub struct Case {
    seed: usize,
    kind: cases::Case,
}

impl Case {
    /// The suite. Its quick cases come first, so a case has the same place at either depth.
    pub fn all(depth: Depth) -> Vec<Self> {
        let hybrid = hybrid::Case::typical().into_iter().map(cases::Case::Hybrid);
        let mixture = mixture::Case::typical().into_iter().map(cases::Case::Mixture);
        let families = families::Case::typical().into_iter().map(cases::Case::Family);
        let edges = if depth == Depth::Full { cases::Case::edges() } else { Vec::new() };
        let kinds =
            cases::Case::typical().into_iter().chain(hybrid).chain(mixture).chain(families).chain(edges);
        kinds.enumerate().map(|(seed, kind)| Self { seed, kind }).collect()
    }

    /// Whether its kernels are among those that `usage` calls.
    pub fn bears_on(&self, usage: Usage) -> bool {
        use cases::Case::{AdamW, CachedAttention, Family, Generation, Hybrid, Mixture};
        match self.kind {
            AdamW { .. } => usage.trains,
            CachedAttention { .. } | Generation(_) => usage.generates,
            Hybrid(hybrid::Case::Delta { .. }) => usage.has_delta_rule,
            Hybrid(hybrid::Case::CachedDelta { .. }) => usage.has_delta_rule && usage.generates,
            // The families that have the delta rule gate their attention.
            Mixture(mixture::Case::Gate { per_row: false, .. }) => usage.has_delta_rule,
            Hybrid(hybrid::Case::Blend { .. }) | Mixture(_) => usage.has_experts,
            Family(_) => usage.has_rare_parts,
            _ => true,
        }
    }

    /// Runs it on `device`, with activations of `dtype`. It fails if it panics, as burn does when a GPU refuses a
    /// kernel.
    pub fn run<B: Kernels>(&self, device: &B::Device, dtype: DType) -> Vec<Outcome> {
        let run = || self.kind.run::<B, false>(&mut Inputs::new(self.seed, device.clone(), dtype));
        let found = catch_unwind(AssertUnwindSafe(run)).unwrap_or_default();
        let expected = self.kind.run::<Cpu, true>(&mut Inputs::new(self.seed, Default::default(), dtype));
        // The optimiser works in f32 whatever the activations are.
        let dtype = if matches!(self.kind, cases::Case::AdamW { .. }) { DType::F32 } else { dtype };
        let compare = |(index, (kernel, expected)): (usize, &(&'static str, Vec<f32>))| {
            let found = found.get(index).map_or(&[f32::NAN][..], |(_, found)| found);
            Outcome::compare(kernel, self.to_string(), found, expected, dtype)
        };
        expected.iter().enumerate().map(compare).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.kind)
    }
}

/// Runs every kernel of `B` on `device`, with activations of `dtype`.
pub fn kernels<B: Kernels>(device: &B::Device, dtype: DType) -> Vec<Outcome> {
    Case::all(Depth::Full).iter().flat_map(|case| case.run::<B>(device, dtype)).collect()
}

/// What `find` reads back from the device, or nothing if it panics.
///
/// This is for a `kernel` that has no `tracing` span of its own name. It gets one whose field `kernel` names it, so
/// that it is blamed for any fault in there.
pub fn attempt(kernel: &'static str, find: impl FnOnce() -> Vec<f32>) -> Vec<f32> {
    tracing::trace_span!("check", kernel)
        .in_scope(|| catch_unwind(AssertUnwindSafe(find)).unwrap_or_default())
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    if found.len() != expected.len() || found.iter().chain(expected).any(|value| !value.is_finite()) {
        return f32::INFINITY;
    }
    // The floor keeps a result that should be zero from being held to its own rounding.
    let scale = expected.iter().fold(0.25f32, |largest, value| largest.max(value.abs()));
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / scale).fold(0.0, f32::max)
}
