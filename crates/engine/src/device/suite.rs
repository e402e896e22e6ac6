//! The cases that hold a device's kernels to their references, in a form that another process can be sent.

use std::fmt;

use burn::tensor::DType;
use kernels::check::{self, Depth, Outcome};
use nf4_quant::Nf4Backend;
use serde::{Deserialize, Serialize};

use super::OnBackend;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Subject {
    /// By its place in the kernels' own suite.
    Kernels(usize),
    Nf4Encoder {
        has_edges: bool,
    },
    Nf4Weights {
        has_edges: bool,
    },
    Nf4Experts {
        has_edges: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Case {
    pub subject: Subject,
    pub dtype: DType,
}

/// An [`Outcome`] that JSON can hold.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Comparison {
    pub kernel: String,
    pub case: String,
    /// There is none if a result was missing or not a number.
    pub error: Option<f32>,
    pub tolerance: f32,
}

impl Comparison {
    pub fn passed(&self) -> bool {
        self.error.is_some_and(|error| error <= self.tolerance)
    }
}

impl From<Outcome> for Comparison {
    fn from(Outcome { kernel, case, error, tolerance, .. }: Outcome) -> Self {
        Self { kernel: kernel.into(), case, error: error.is_finite().then_some(error), tolerance }
    }
}

impl Case {
    /// NF4's cases, after those of the kernels' own that are `wanted`. NF4's go through the latter.
    pub fn all(depth: Depth, dtype: DType, wanted: impl Fn(&check::Case) -> bool) -> Vec<Self> {
        let (cases, has_edges) = (check::Case::all(depth), depth == Depth::Full);
        let own = (0..cases.len()).filter(|index| wanted(&cases[*index])).map(Subject::Kernels);
        let nf4 = [
            Subject::Nf4Encoder { has_edges },
            Subject::Nf4Weights { has_edges },
            Subject::Nf4Experts { has_edges },
        ];
        own.chain(nf4).map(|subject| Self { subject, dtype }).collect()
    }
}

impl OnBackend for Case {
    type Output = Vec<Comparison>;

    fn run<B: Nf4Backend>(self, device: &B::Device) -> Vec<Comparison> {
        let depth = |has_edges| if has_edges { Depth::Full } else { Depth::Quick };
        let outcomes = match self.subject {
            Subject::Kernels(index) => check::Case::all(Depth::Full)[index].run::<B>(device, self.dtype),
            Subject::Nf4Encoder { has_edges } => nf4_quant::check_encoder::<B>(depth(has_edges), device),
            Subject::Nf4Weights { has_edges } => nf4_quant::check::<B>(depth(has_edges), device, self.dtype),
            Subject::Nf4Experts { has_edges } => {
                nf4_quant::check_experts::<B>(depth(has_edges), device, self.dtype)
            }
        };
        outcomes.into_iter().map(Comparison::from).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subject {
            Subject::Kernels(index) => check::Case::all(Depth::Full)[index].fmt(formatter),
            Subject::Nf4Encoder { .. } => formatter.write_str("NF4's encoder"),
            Subject::Nf4Weights { .. } => formatter.write_str("NF4's weights"),
            Subject::Nf4Experts { .. } => formatter.write_str("NF4's experts"),
        }
    }
}
