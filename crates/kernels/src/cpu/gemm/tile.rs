//! The innermost loop: one thread's product of words and panels, a register tile at a time.

use super::{Panels, Words};
use crate::simd::{Isa, Simd, dispatch};

/// With the widest tile this takes 24 of AVX-512's 32 registers, and 12 of AVX2's 16.
pub(super) const TILE_ROWS: usize = 6;

/// What happens to the values that are already in the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// Multiplies `left` by the first `columns` of `right`, and as much of its depth as `left` has.
///
/// Rows of `out` lie `stride` apart, and are written up to a whole number of vectors.
pub(crate) fn multiply(
    isa: Isa,
    left: Words<'_>,
    right: &Panels,
    columns: usize,
    out: &mut [f32],
    stride: usize,
    write: Write,
) {
    assert!(left.depth <= right.depth && columns <= right.columns, "the operands' shapes differ");
    dispatch!(isa, |simd| multiply_tiles(simd, left, right, columns, out, stride, write));
}

#[inline(always)]
fn multiply_tiles<S: Simd>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    columns: usize,
    out: &mut [f32],
    stride: usize,
    write: Write,
) {
    for row in (0..left.rows).step_by(TILE_ROWS) {
        let left = left.block(row..left.rows.min(row + TILE_ROWS), 0..left.depth);
        // Generation has only a few rows, and would otherwise pay for a whole tile.
        match left.rows {
            1 | 2 => tile_row::<S, 2>(simd, left, right, columns, &mut out[row * stride..], stride, write),
            _ => {
                tile_row::<S, TILE_ROWS>(simd, left, right, columns, &mut out[row * stride..], stride, write)
            }
        }
    }
}

#[inline(always)]
fn tile_row<S: Simd, const ROWS: usize>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    columns: usize,
    out: &mut [f32],
    stride: usize,
    write: Write,
) {
    let width = S::TILE_VECTORS * S::LANES;
    for column in (0..columns).step_by(width) {
        let panel = &right.words()[column * right.depth..][..left.depth * width];
        let out = &mut out[column..];
        match (columns - column).div_ceil(S::LANES).min(S::TILE_VECTORS) {
            1 => tile::<S, ROWS, 1>(simd, left, panel, out, stride, write),
            2 => tile::<S, ROWS, 2>(simd, left, panel, out, stride, write),
            3 => tile::<S, ROWS, 3>(simd, left, panel, out, stride, write),
            _ => tile::<S, ROWS, 4>(simd, left, panel, out, stride, write),
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: Words<'_>,
    panel: &[f32],
    out: &mut [f32],
    stride: usize,
    write: Write,
) {
    let width = S::TILE_VECTORS * S::LANES;
    assert!(left.depth > 0 && panel.len() == left.depth * width);
    let reach = (left.depth - 1) * left.depth_step + 1;
    // A short tile repeats its last row, so that a loop serves several heights.
    let mut rows = [left.words; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &left.words[index.min(left.rows - 1) * left.row_step..][..reach];
    }

    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    for (step, words) in panel.chunks_exact(width).enumerate() {
        let mut right = [simd.splat(0.0); VECTORS];
        for (index, right) in right.iter_mut().enumerate() {
            *right = simd.load(&words[index * S::LANES..]);
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: `step` is below `left.depth`, so the index is below `reach`, the row's length.
            let word = simd.splat(unsafe { *row.get_unchecked(step * left.depth_step) });
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = simd.dot_words(*sum, word, right);
            }
        }
    }

    for (row, sums) in sums.into_iter().enumerate() {
        if row < left.rows {
            let out = &mut out[row * stride..][..VECTORS * S::LANES];
            for (out, sum) in out.chunks_exact_mut(S::LANES).zip(sums) {
                simd.store(if write == Write::Add { sum + simd.load(out) } else { sum }, out);
            }
        }
    }
}
