//! The right operand, in panels.

use std::ops::Range;

use super::{IntegerRows, LEAST_SIZE, Line, factor, larger};
use crate::cpu::gemm::nibbles::{BLOCK, Blocks};
use crate::cpu::gemm::{Panels, Right};
use crate::simd::{IntegerSimd, Isa, MAX_LANES, Simd, dispatch_integers, nearest};

/// The most columns at a time.
pub(super) const COLUMNS: usize = 4 * MAX_LANES;

/// The factor of a piece of a weight's row, from its blocks' scales alone. Its length then stays under 2¹⁶, and each value
/// under 2¹³.
#[inline(always)]
pub(super) fn nibbles_factor(scales: &[f32], largest_level: f32) -> f32 {
    let squares: f32 = scales.iter().map(|scale| scale * scale).sum();
    let length = (squares * BLOCK as f32).sqrt() * largest_level;
    65_000.0 / if length < 1e-15 { 1e-15 } else { length }
}

/// One piece of some columns, as panels of words.
#[derive(Default)]
pub(crate) struct IntegerPanels {
    lines: Vec<Line>,
    scales: Vec<f32>,
    /// What 1 stands for in each column.
    pub(super) units: Vec<f32>,
    /// In words.
    pub(super) depth: usize,
    pub(super) columns: usize,
}

impl IntegerPanels {
    pub(super) fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.lines)
    }

    /// Replaces the contents with the block of `right` that meets `depth` of `left`. It passes through `floats`.
    pub fn pack(
        &mut self,
        isa: Isa,
        (left, right): (&IntegerRows, Right<'_>),
        [depth, columns]: [Range<usize>; 2],
        floats: &mut Panels,
    ) {
        floats.pack(isa, right, depth.clone(), columns.clone());
        (self.depth, self.columns) = (depth.len().next_multiple_of(BLOCK) / 2, columns.len());
        self.lines.resize(self.lines.len().max(self.depth * COLUMNS / MAX_LANES), Line([0.0; MAX_LANES]));
        let mut factors = [1.0; COLUMNS];
        // They must be those that a few rows get, which never see the decoded values.
        let blocks = Blocks::of_columns(isa, right, &depth);
        if let Some(blocks) = &blocks {
            blocks.read_rows_scales(columns, &mut self.scales);
            let level = blocks.largest_level();
            for (factor, scales) in
                factors[..self.columns].iter_mut().zip(self.scales.chunks(depth.len() / BLOCK))
            {
                *factor = nibbles_factor(scales, level);
            }
        }
        dispatch_integers!(left.set, |simd| self.convert(simd, floats, &mut factors, blocks.is_none()));
        self.units.clear();
        self.units.extend(factors.map(f32::recip));
    }

    #[inline(always)]
    fn convert<S: IntegerSimd>(
        &mut self,
        _: S,
        floats: &Panels,
        factors: &mut [f32; COLUMNS],
        measures: bool,
    ) {
        let width = S::Floats::TILE_VECTORS * S::Floats::LANES;
        let (words, used) = (bytemuck::cast_slice_mut(&mut self.lines), self.columns.next_multiple_of(width));
        for (panel, factors) in factors[..used].chunks_exact_mut(width).enumerate() {
            let floats = &floats.words()[panel * floats.depth * width..][..floats.depth * width];
            let words = &mut words[panel * self.depth * width..][..self.depth * width];
            // Constant widths keep the loops in registers. An adapter's few columns need only a part of the widest.
            match width.min((self.columns - panel * width).next_multiple_of(MAX_LANES)) {
                COLUMNS => convert::<COLUMNS>(floats, width, factors, measures, words),
                own if width >= MAX_LANES => {
                    for first in (0..own).step_by(MAX_LANES) {
                        let (floats, factors) = (&floats[first..], &mut factors[first..]);
                        convert::<MAX_LANES>(floats, width, factors, measures, &mut words[first..]);
                    }
                }
                _ => (0..width).for_each(|first| {
                    convert::<1>(
                        &floats[first..],
                        width,
                        &mut factors[first..],
                        measures,
                        &mut words[first..],
                    );
                }),
            }
        }
    }
}

/// Converts the first `N` columns of rows that lie `stride` apart. If it `measures`, it sets their factors first.
#[inline(always)]
fn convert<const N: usize>(
    floats: &[f32],
    stride: usize,
    factors: &mut [f32],
    measures: bool,
    words: &mut [u32],
) {
    let (depth, zeros) = (floats.len().div_ceil(stride), [0.0; N]);
    let row = |row: usize| if row < depth { &floats[row * stride..][..N] } else { &zeros[..] };
    if measures {
        let (mut largest, mut squares) = ([LEAST_SIZE; N], [0.0; N]);
        for index in 0..depth {
            for (largest, value) in largest.iter_mut().zip(row(index)) {
                *largest = larger(*largest, value.abs());
            }
        }
        largest.iter_mut().for_each(|largest| *largest = largest.recip());
        for index in 0..depth {
            for ((square, inverse), value) in squares.iter_mut().zip(&largest).zip(row(index)) {
                *square += (value * inverse) * (value * inverse);
            }
        }
        (0..N).for_each(|column| factors[column] = factor(largest[column], squares[column]));
    }
    let factors: [f32; N] = *factors.first_chunk().expect("a factor for each column");
    for (word, out) in words.chunks_mut(stride).enumerate() {
        // A block's first 16 words have its even values, and the others its odd ones.
        let first = word / 32 * BLOCK + word % 16 * 4 + word % 32 / 16;
        let (low, high, out) = (row(first), row(first + 2), &mut out[..N]);
        for column in 0..N {
            let (low, high) =
                (nearest(low[column] * factors[column]), nearest(high[column] * factors[column]));
            out[column] = u32::from(low.cast_unsigned()) | u32::from(high.cast_unsigned()) << 16;
        }
    }
}
