//! The left operand.

use super::{LEAST_SIZE, PIECE, factor, larger};
use crate::cpu::gemm::nibbles::BLOCK;
use crate::cpu::matrix::Matrix;
use crate::cpu::output::collect_rows;
use crate::simd::{IntegerSet, Isa, MAX_LANES, nearest};

/// Each row holds its words, padded with zeros to whole blocks, and then what 1 stands for in each piece.
pub(crate) struct IntegerRows {
    pub(super) set: IntegerSet,
    words: Vec<f32>,
    pub rows: usize,
    /// The length of the summed axis.
    pub values: usize,
    depth: usize,
    stride: usize,
}

impl IntegerRows {
    /// `set` must be `isa`'s.
    pub fn new(isa: Isa, set: IntegerSet, matrix: Matrix<'_>) -> Self {
        let (rows, values) = (matrix.rows, matrix.columns);
        let depth = values.next_multiple_of(BLOCK) / 2;
        // An odd number of cache lines, so that a tile's rows do not fight over one cache set.
        let stride = ((depth + values.div_ceil(PIECE)).div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let words = collect_rows(isa, [rows, stride], 2 * depth, |row, out, floats| {
            matrix.read_row(isa, row, floats);
            floats[values..].fill(0.0);
            let (words, units) = out.split_at_mut(depth);
            for ((floats, words), unit) in floats.chunks(PIECE).zip(words.chunks_mut(PIECE / 2)).zip(units) {
                *unit = isa.run(
                    #[inline(always)]
                    || quantize(floats.as_chunks().0, bytemuck::cast_slice_mut(words)),
                );
            }
        });
        Self { set, words, rows, values, depth, stride }
    }

    /// The words of a row's piece, and their unit.
    #[inline(always)]
    pub(super) fn piece(&self, row: usize, piece: usize) -> (&[f32], f32) {
        let (row, start) = (&self.words[row * self.stride..], piece * PIECE / 2);
        (&row[start..self.depth.min(start + PIECE / 2)], row[self.depth + piece])
    }
}

/// Returns the unit.
#[inline(always)]
fn quantize(blocks: &[[f32; BLOCK]], out: &mut [i16]) -> f32 {
    // A total for each place in a block keeps the loops in vectors, and their order the same in every instruction set.
    let (mut largest, mut squares) = ([LEAST_SIZE; BLOCK], [0.0; BLOCK]);
    for block in blocks {
        for (largest, value) in largest.iter_mut().zip(block) {
            *largest = larger(*largest, value.abs());
        }
    }
    let inverse = halving(largest, larger).recip();
    for block in blocks {
        for (square, value) in squares.iter_mut().zip(block) {
            *square += (value * inverse) * (value * inverse);
        }
    }
    let factor = factor(inverse, halving(squares, |a, b| a + b));
    for (block, out) in blocks.iter().zip(out.as_chunks_mut::<BLOCK>().0) {
        for index in 0..BLOCK / 2 {
            out[index] = nearest(block[2 * index] * factor);
            out[BLOCK / 2 + index] = nearest(block[2 * index + 1] * factor);
        }
    }
    factor.recip()
}

#[inline(always)]
fn halving(mut values: [f32; BLOCK], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [32, 16, 8, 4, 2, 1] {
        for index in 0..half {
            values[index] = join(values[index], values[index + half]);
        }
    }
    values[0]
}
