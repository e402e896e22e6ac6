//! Tokens drawn on the card, so that eight bytes for each leave it and no logits do.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;

use super::{Card, Grid};
use crate::cube::matrix::Matrix;
use crate::{Draw, Drawn, Sampler};

/// The kernel's sums have room for this many tokens.
const LARGEST_VOCABULARY: usize = 1 << 23;

const NO_TOKEN: u32 = u32::MAX;

/// Nothing, unless the card can do it. This waits for the card.
pub(in crate::cube) fn draw<R: CubeRuntime>(
    logits: &Matrix<R>,
    draws: &[Draw],
) -> Option<Vec<Option<Drawn>>> {
    let is_taken =
        logits.dtype() == DType::F32 && logits.columns() <= LARGEST_VOCABULARY && !draws.is_empty();
    let (card, logits) = (Card::any(logits).filter(|_| is_taken)?, logits.clone().into_dense());
    let words = |&Draw { row, sampler: Sampler { temperature, top_k, top_p, min_p }, uniform }: &Draw| {
        assert!(row < logits.rows(), "a draw's row is missing");
        let (uniform, top_k) = ((uniform * 2f64.powi(64)) as u64, top_k.min(logits.columns()) as u32);
        [
            row as u32,
            temperature.to_bits(),
            top_k,
            top_p.to_bits(),
            min_p.to_bits(),
            uniform as u32,
            (uniform >> 32) as u32,
        ]
    };
    let list = logits.words(&draws.iter().flat_map(words).collect::<Vec<_>>());
    let drawn = logits.empty([draws.len(), 2], DType::U32);
    let grid = Grid { blocks: [draws.len(), 1, 1], threads: 1024, shared_bytes: 2048 };
    let arguments = vec![logits.pointer(), list.pointer(), drawn.pointer(), logits.columns().into()];
    // SAFETY: each draw's row was just checked, and there is a result for each.
    unsafe { card.module("draw", &[include_str!("draw.cu")], &[]).launch("draw", grid, arguments) };
    let bytes = logits.client().read_one(drawn.0.handle).expect("the device ran its kernels");
    let read = |pair: &[u8]| {
        let [token, log_prob]: [u32; 2] = bytemuck::pod_read_unaligned(pair);
        (token != NO_TOKEN).then(|| Drawn { token, log_prob: f32::from_bits(log_prob) })
    };
    Some(bytes.chunks_exact(8).map(read).collect())
}
