//! The algorithms on offer. They differ in what they need, as the real ones do.

use super::problem::{Preference, Problem, Refusal, supported, valid};
use super::sys::*;
use crate::ptx::Type;

#[derive(Clone, Copy)]
pub struct Algorithm {
    /// Of every address and every column, in bytes. Never less than an element.
    alignment: usize,
    /// How two halves of the depth are joined, if it is split.
    pub reduction: u32,
}

/// The one that rounds twice comes first, so that a caller who does not mask it out gets it.
const ALGORITHMS: [Algorithm; 4] = [
    Algorithm { alignment: 16, reduction: CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE },
    Algorithm { alignment: 16, reduction: CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE },
    Algorithm { alignment: 16, reduction: CUBLASLT_REDUCTION_SCHEME_NONE },
    Algorithm { alignment: 1, reduction: CUBLASLT_REDUCTION_SCHEME_NONE },
];

/// What an algorithm is made for, and is no use without.
fn signature(problem: &Problem) -> u64 {
    let kinds =
        problem.matrices.map(|matrix| u64::from(matrix.kind.bits()) + u64::from(matrix.kind == Type::Bf16));
    let flags = [problem.transposed[0], problem.transposed[1], problem.bias.is_some()].map(u64::from);
    kinds.into_iter().chain(flags).fold(1, |signature, part| signature << 8 | part)
}

/// What the heuristic finds. `is_wrong` says by their places in its list which of them are faulty.
pub fn offers(
    problem: &Problem,
    preference: &Preference,
    is_wrong: impl Fn(usize) -> bool,
) -> Vec<cublasLtMatmulHeuristicResult_t> {
    let suits = |(_, algorithm): &(u64, Algorithm)| {
        algorithm.reduction & !preference.reductions == 0
            && algorithm
                .check(problem, preference.alignments.map(u64::from), preference.workspace_bytes)
                .is_ok()
    };
    let offer = |(place, (number, algorithm)): (usize, (u64, Algorithm))| cublasLtMatmulHeuristicResult_t {
        algo: cublasLtMatmulAlgo_t {
            data: [signature(problem), number, is_wrong(place).into(), 0, 0, 0, 0, 0],
        },
        workspaceSize: algorithm.workspace_bytes(problem),
        wavesCount: 1.0,
        ..Default::default()
    };
    (0..).zip(ALGORITHMS).filter(suits).enumerate().map(offer).collect()
}

impl Algorithm {
    /// An offered algorithm, and whether it is faulty.
    pub fn read(offer: &cublasLtMatmulAlgo_t, problem: &Problem) -> Result<(Self, bool), Refusal> {
        let [made_for, number, wrong, ..] = offer.data;
        supported(
            made_for == signature(problem),
            "the algorithm is for other types, operations or epilogues",
        )?;
        Ok((ALGORITHMS[number as usize % ALGORITHMS.len()], wrong == 1))
    }

    pub fn workspace_bytes(self, problem: &Problem) -> usize {
        let output = problem.matrices[3];
        if self.reduction == CUBLASLT_REDUCTION_SCHEME_NONE { 0 } else { 8 * output.rows * output.columns }
    }

    pub fn check(self, problem: &Problem, addresses: [u64; 4], workspace_bytes: u64) -> Result<(), Refusal> {
        let matrices = problem.matrices.into_iter().zip(addresses);
        for (matrix, address) in matrices.chain(problem.bias.map(|bias| (problem.matrices[3], bias))) {
            let starts = address as usize | (matrix.leading * matrix.element_bytes());
            let aligned = starts.is_multiple_of(self.alignment.max(matrix.element_bytes()));
            supported(aligned, "an address or a leading dimension is less aligned than the algorithm needs")?;
        }
        valid(workspace_bytes >= self.workspace_bytes(problem) as u64, "the workspace is too small")
    }
}
