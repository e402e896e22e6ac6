//! The innermost loop: one thread's product of words and panels, a register tile at a time.

use std::ops::Range;

use super::{Panels, Words};
use crate::cpu::math::prefetch_line;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// With the widest tile this takes 24 of AVX-512's 32 registers, and 12 of AVX2's 16.
pub(super) const TILE_ROWS: usize = 6;

/// What happens to the values that are already in the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Write {
    Replace,
    Add,
    /// They are where the sums start, so a product in several parts has the bits of the whole.
    Continue,
}

/// The result, the distance between its rows, and how to write it.
type Target<'a> = (&'a mut [f32], usize, Write);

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
    dispatch!(isa, |simd| multiply_tiles(simd, left, right, columns, (out, stride, write), &mut || ()));
}

/// The same, and starts fetching `later` at an even pace meanwhile.
pub(super) fn multiply_fetching<T>(
    isa: Isa,
    left: Words<'_>,
    right: &Panels,
    target: Target<'_>,
    later: &[T],
) {
    #[inline(always)]
    fn paced<S: Simd, T>(simd: S, left: Words<'_>, right: &Panels, target: Target<'_>, later: &[T]) {
        let tiles = left.rows.div_ceil(TILE_ROWS) * right.columns.div_ceil(S::TILE_VECTORS * S::LANES);
        let (mut next, pace) =
            (later.as_ptr().cast::<u8>(), size_of_val(later).div_ceil(tiles * left.depth).min(128));
        let mut fetch = || {
            prefetch_line(next);
            // Only the widest tile has steps too few for a line each.
            if S::LANES == MAX_LANES {
                prefetch_line(next.wrapping_add(pace / 2));
            }
            next = next.wrapping_add(pace);
        };
        multiply_tiles(simd, left, right, right.columns, target, &mut fetch);
    }
    dispatch!(isa, |simd| paced(simd, left, right, target, later));
}

#[inline(always)]
fn multiply_tiles<S: Simd>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    columns: usize,
    (out, stride, write): Target<'_>,
    between: &mut impl FnMut(),
) {
    let mut row = 0;
    while row < left.rows {
        // Two tiles of four rows have enough sums to hide the multiply-add's latency, and one of two has not.
        let height = if matches!(left.rows - row, 7 | 8) { 4 } else { TILE_ROWS.min(left.rows - row) };
        let (left, out) = (left.rows(row..row + height), &mut out[row * stride..]);
        // A short tile is wider, for the same reason.
        let done = match height {
            1 => whole_tiles::<S, 1, 8>(simd, left, right, columns, (out, stride, write), between),
            2 if S::TILE_VECTORS < 4 => {
                whole_tiles::<S, 2, 4>(simd, left, right, columns, (out, stride, write), between)
            }
            _ => 0,
        };
        match height {
            1 | 2 => tile_row::<S, 2>(simd, left, right, done..columns, (out, stride, write), between),
            3 | 4 => tile_row::<S, 4>(simd, left, right, done..columns, (out, stride, write), between),
            _ => tile_row::<S, TILE_ROWS>(simd, left, right, done..columns, (out, stride, write), between),
        }
        row += height;
    }
}

/// Does as many tiles as `columns` fill, each over several panels, and returns their columns.
#[inline(always)]
fn whole_tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    columns: usize,
    (out, stride, write): Target<'_>,
    between: &mut impl FnMut(),
) -> usize {
    let done = columns - columns % (VECTORS * S::LANES);
    for column in (0..done).step_by(VECTORS * S::LANES) {
        tile::<S, ROWS, VECTORS>(simd, left, right, column, (&mut out[column..], stride, write), between);
    }
    done
}

#[inline(always)]
fn tile_row<S: Simd, const ROWS: usize>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    columns: Range<usize>,
    (out, stride, write): Target<'_>,
    between: &mut impl FnMut(),
) {
    for column in columns.clone().step_by(S::TILE_VECTORS * S::LANES) {
        let out = &mut out[column..];
        match (columns.end - column).div_ceil(S::LANES).min(S::TILE_VECTORS) {
            1 => tile::<S, ROWS, 1>(simd, left, right, column, (out, stride, write), between),
            2 => tile::<S, ROWS, 2>(simd, left, right, column, (out, stride, write), between),
            3 => tile::<S, ROWS, 3>(simd, left, right, column, (out, stride, write), between),
            _ => tile::<S, ROWS, 4>(simd, left, right, column, (out, stride, write), between),
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: Words<'_>,
    right: &Panels,
    column: usize,
    (out, stride, write): Target<'_>,
    between: &mut impl FnMut(),
) {
    let width = S::TILE_VECTORS * S::LANES;
    assert!(left.depth > 0 && left.depth <= right.depth);
    let panel_length = right.depth * width;
    let panels = &right.words()[column * right.depth..][..VECTORS.div_ceil(S::TILE_VECTORS) * panel_length];
    let reach = (left.depth - 1) * left.depth_step + 1;
    // A short tile repeats its last row, so that a loop serves several heights.
    let mut rows = [left.words; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = &left.words[index.min(left.rows - 1) * left.row_step..][..reach];
    }

    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    if write == Write::Continue {
        for (row, sums) in sums.iter_mut().enumerate() {
            let out = &out[row.min(left.rows - 1) * stride..][..VECTORS * S::LANES];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&out[index * S::LANES..]);
            }
        }
    }
    for step in 0..left.depth {
        between();
        let mut right = [simd.splat(0.0); VECTORS];
        for (index, right) in right.iter_mut().enumerate() {
            let start =
                index / S::TILE_VECTORS * panel_length + step * width + index % S::TILE_VECTORS * S::LANES;
            // SAFETY: `step` is below the panels' depth, and `panels` holds a whole one for each `TILE_VECTORS`.
            *right = simd.load(unsafe { panels.get_unchecked(start..start + S::LANES) });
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
