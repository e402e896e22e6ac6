//! A few rows by four-bit weights, as in generation. Each weight's row is expanded as it lies, with no transposing.

use std::ops::Range;

use super::columns::{COLUMNS, nibbles_factor};
use super::{IntegerRows, Line, PIECE};
use crate::cpu::gemm::nibbles::{BLOCK, Blocks};
use crate::cpu::math::prefetch_line;
use crate::simd::{IntegerSimd, MAX_LANES, Simd, dispatch_integers};

/// The weight's rows that are expanded together: 8 KiB.
const BAND: usize = 4;
const PIECE_WORDS: usize = PIECE / 2;
const PIECE_BLOCKS: usize = PIECE / BLOCK;

/// Room for such a product, to use again without allocating.
#[derive(Default)]
pub(crate) struct FewRows {
    lines: Vec<Line>,
    scales: Vec<f32>,
    /// For each column, and within it for each piece.
    factors: Vec<f32>,
}

impl FewRows {
    /// Writes or adds the product of `rows` of `left` with `columns` of the whole weight. Rows of `out` lie 64 apart.
    pub(in crate::cpu::gemm) fn multiply(
        &mut self,
        (left, weight): (&IntegerRows, &Blocks<'_>),
        [rows, columns]: [Range<usize>; 2],
        out: &mut [f32],
        adds: bool,
    ) {
        weight.read_rows_scales(columns.clone(), &mut self.scales);
        let (level, by_column) = (weight.largest_level(), self.scales.chunks(left.values / BLOCK));
        let pieces = by_column.take(columns.len()).flat_map(|scales| scales.chunks(PIECE_BLOCKS));
        self.factors.clear();
        pieces.for_each(|scales| self.factors.push(nibbles_factor(scales, level)));
        self.lines.resize(BAND * PIECE_WORDS / MAX_LANES, Line([0.0; MAX_LANES]));
        dispatch_integers!(left.set, |simd| self.bands(simd, (left, weight), [rows, columns], out, adds));
    }

    #[inline(always)]
    fn bands<S: IntegerSimd>(
        &mut self,
        simd: S,
        (left, weight): (&IntegerRows, &Blocks<'_>),
        [rows, columns]: [Range<usize>; 2],
        out: &mut [f32],
        adds: bool,
    ) {
        let (per_row, pieces) = (left.values / BLOCK, left.values.div_ceil(PIECE));
        let (codes, levels) = (&weight.codes()[columns.start * per_row..], *weight.levels());
        let band: &mut [f32] = bytemuck::cast_slice_mut(&mut self.lines);
        for first in (0..columns.len()).step_by(BAND) {
            for piece in 0..pieces {
                let (count, mut units) = (PIECE_BLOCKS.min(per_row - piece * PIECE_BLOCKS), [0.0; BAND]);
                for (place, words) in band.chunks_exact_mut(PIECE_WORDS).enumerate() {
                    // A short band repeats its last column.
                    let column = (first + place).min(columns.len() - 1);
                    let (start, factor) =
                        (column * per_row + piece * PIECE_BLOCKS, self.factors[column * pieces + piece]);
                    let blocks = codes[start..][..count].iter().zip(&self.scales[start..]);
                    for ((codes, scale), words) in blocks.zip(words.as_chunks_mut().0) {
                        prefetch_line(std::ptr::from_ref(codes).wrapping_add(2 * BAND * per_row));
                        simd.expand(codes, &levels, *scale, factor, words);
                    }
                    units[place] = factor.recip();
                }
                let (mut row, adds) = (rows.start, adds || piece > 0);
                while row < rows.end {
                    let (place, out) = ((left, row, piece), &mut out[(row - rows.start) * COLUMNS + first..]);
                    row += match rows.end - row {
                        4.. if S::Floats::LANES == MAX_LANES => {
                            dots::<S, 4>(simd, place, band, units, out, adds)
                        }
                        2.. => dots::<S, 2>(simd, place, band, units, out, adds),
                        _ => dots::<S, 1>(simd, place, band, units, out, adds),
                    };
                }
            }
        }
    }
}

/// Multiplies `ROWS` rows by a band, and returns their number.
#[inline(always)]
fn dots<S: IntegerSimd, const ROWS: usize>(
    simd: S,
    (left, first, piece): (&IntegerRows, usize, usize),
    band: &[f32],
    units: [f32; BAND],
    out: &mut [f32],
    adds: bool,
) -> usize {
    let (lanes, mut pieces) = (S::Floats::LANES, [(&[][..], 0.0); ROWS]);
    for (row, own) in pieces.iter_mut().enumerate() {
        *own = left.piece(first + row, piece);
    }
    let (depth, band) = (pieces[0].0.len(), &band[..BAND * PIECE_WORDS]);
    assert!(depth <= PIECE_WORDS && pieces.iter().all(|(words, _)| words.len() == depth));
    let mut sums = [[simd.splat(0.0); BAND]; ROWS];
    for start in (0..depth / lanes).map(|step| step * lanes) {
        let mut right = [simd.splat(0.0); BAND];
        for (column, right) in right.iter_mut().enumerate() {
            let start = column * PIECE_WORDS + start;
            // SAFETY: the vector ends within `depth`, and each column has at least that many words.
            *right = simd.load(unsafe { band.get_unchecked(start..start + lanes) });
        }
        for (sums, (row, _)) in sums.iter_mut().zip(pieces) {
            // SAFETY: the vector ends within `depth`, the row's length.
            let words = simd.load(unsafe { row.get_unchecked(start..start + lanes) });
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = simd.dot(*sum, words, right);
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let (totals, out) = (simd.totals(sums), &mut out[row * COLUMNS..][..BAND]);
        for column in 0..BAND {
            let value = totals[column] as f32 * pieces[row].1 * units[column];
            out[column] = if adds { out[column] + value } else { value };
        }
    }
    ROWS
}
