//! Rows by panels, a register tile at a time.

use std::ops::Range;

use super::columns::COLUMNS;
use super::{IntegerPanels, IntegerRows};
use crate::cpu::gemm::tile::TILE_ROWS;
use crate::simd::{IntegerSimd, Simd, dispatch_integers};

impl IntegerPanels {
    /// Writes or adds their product with `rows` of the same `piece` of `left`. Rows of `out` lie 64 apart.
    pub fn multiply(
        &self,
        left: &IntegerRows,
        rows: Range<usize>,
        piece: usize,
        out: &mut [f32],
        adds: bool,
    ) {
        dispatch_integers!(left.set, |simd| self.tiles(simd, (left, rows, piece), out, adds));
    }

    #[inline(always)]
    fn tiles<S: IntegerSimd>(
        &self,
        simd: S,
        (left, rows, piece): (&IntegerRows, Range<usize>, usize),
        out: &mut [f32],
        adds: bool,
    ) {
        let (lanes, most) = (S::Floats::LANES, S::Floats::TILE_VECTORS);
        for (first, out) in rows.clone().step_by(TILE_ROWS).zip(out.chunks_mut(TILE_ROWS * COLUMNS)) {
            // A short tile repeats its last row.
            let (height, mut pieces) = (TILE_ROWS.min(rows.end - first), [(&[][..], 0.0); TILE_ROWS]);
            for (row, own) in pieces.iter_mut().enumerate() {
                *own = left.piece(first + row.min(height - 1), piece);
            }
            let out = &mut out[..height * COLUMNS];
            for column in (0..self.columns).step_by(most * lanes) {
                match (self.columns - column).div_ceil(lanes).min(most) {
                    1 => self.tile::<S, 1>(simd, &pieces, column, out, adds),
                    2 => self.tile::<S, 2>(simd, &pieces, column, out, adds),
                    3 => self.tile::<S, 3>(simd, &pieces, column, out, adds),
                    _ => self.tile::<S, 4>(simd, &pieces, column, out, adds),
                }
            }
        }
    }

    #[inline(always)]
    fn tile<S: IntegerSimd, const VECTORS: usize>(
        &self,
        simd: S,
        pieces: &[(&[f32], f32); TILE_ROWS],
        column: usize,
        out: &mut [f32],
        adds: bool,
    ) {
        let (lanes, width) = (S::Floats::LANES, S::Floats::TILE_VECTORS * S::Floats::LANES);
        assert!(pieces.iter().all(|(words, _)| words.len() == self.depth), "the operands' shapes differ");
        let panel = &self.words()[column * self.depth..][..self.depth * width];
        let mut sums = [[simd.splat(0.0); VECTORS]; TILE_ROWS];
        for (step, words) in panel.chunks_exact(width).enumerate() {
            let mut right = [simd.splat(0.0); VECTORS];
            for (index, right) in right.iter_mut().enumerate() {
                *right = simd.load(&words[index * lanes..]);
            }
            for (sums, (row, _)) in sums.iter_mut().zip(pieces) {
                // SAFETY: the panel has `self.depth` steps, which is every row's length.
                let word = simd.splat(unsafe { *row.get_unchecked(step) });
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = simd.dot(*sum, word, right);
                }
            }
        }
        let units = &self.units[column..][..VECTORS * lanes];
        for (row, sums) in sums.into_iter().enumerate() {
            if row * COLUMNS < out.len() {
                let out = &mut out[row * COLUMNS + column..][..VECTORS * lanes];
                for (index, sum) in sums.into_iter().enumerate() {
                    simd.write(sum, pieces[row].1, &units[index * lanes..], &mut out[index * lanes..], adds);
                }
            }
        }
    }
}
