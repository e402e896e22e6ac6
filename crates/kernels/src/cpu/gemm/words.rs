//! A product's left operand, as the words that the instruction set multiplies.

use std::borrow::Cow;
use std::ops::Range;

use crate::cpu::matrix::{Floats, Matrix};
use crate::cpu::output::collect_rows;
use crate::rows::RowSource;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// A view of `rows` by `depth` words.
#[derive(Clone, Copy)]
pub(crate) struct Words<'a> {
    pub(super) words: &'a [f32],
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) row_step: usize,
    pub(super) depth_step: usize,
}

impl Words<'_> {
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.depth)
    }

    pub(super) fn block(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && depth.end <= self.depth, "a block lies inside its matrix");
        let words = &self.words[rows.start * self.row_step + depth.start * self.depth_step..];
        Self { words, rows: rows.len(), depth: depth.len(), ..self }
    }
}

/// Writes one row of f32 `values` as words that hold pairs.
#[inline(always)]
fn write_row<S: Simd>(simd: S, values: &[f32], words: &mut [f32]) {
    for (values, words) in values.chunks(2 * S::LANES).zip(words.chunks_mut(S::LANES)) {
        let mut padded = [0.0; 2 * MAX_LANES];
        let values = if values.len() == 2 * S::LANES {
            values
        } else {
            padded[..values.len()].copy_from_slice(values);
            &padded
        };
        simd.store(simd.pair_neighbours(simd.load(values), simd.load(&values[S::LANES..])), words);
    }
}

/// Room for a left operand that is made from f32 values, and made again without allocating.
#[derive(Default)]
pub(crate) struct WordsBuffer(Vec<f32>);

impl WordsBuffer {
    fn room(&mut self, count: usize) -> &mut [f32] {
        if self.0.len() < count {
            self.0.resize(count, 0.0);
        }
        &mut self.0[..count]
    }

    /// `rows` by `depth` values, whose rows lie `stride` apart.
    pub fn rows<'a>(
        &'a mut self,
        isa: Isa,
        values: &'a [f32],
        [rows, depth]: [usize; 2],
        stride: usize,
    ) -> Words<'a> {
        if isa.word_values() == 1 {
            return Words { words: values, rows, depth, row_step: stride, depth_step: 1 };
        }
        let row_step = depth.div_ceil(2).next_multiple_of(MAX_LANES);
        let words = self.room(rows * row_step);
        dispatch!(isa, |simd| for (row, words) in words.chunks_mut(row_step).enumerate() {
            write_row(simd, &values[row * stride..][..depth], words);
        });
        Words { words, rows, depth: depth.div_ceil(2), row_step, depth_step: 1 }
    }

    /// The transpose of `depth` by `rows` values, whose `stride` is a whole number of vectors.
    pub fn columns<'a>(
        &'a mut self,
        isa: Isa,
        values: &'a [f32],
        [depth, rows]: [usize; 2],
        stride: usize,
    ) -> Words<'a> {
        #[inline(always)]
        fn interleave<S: Simd>(simd: S, low: &[f32], high: Option<&[f32]>, words: &mut [f32]) {
            for start in (0..words.len()).step_by(S::LANES) {
                let high = match high {
                    Some(high) => simd.load(&high[start..]),
                    None => simd.splat(0.0),
                };
                simd.store(simd.pair_lanes(simd.load(&low[start..]), high), &mut words[start..]);
            }
        }
        if isa.word_values() == 1 {
            return Words { words: values, rows, depth, row_step: 1, depth_step: stride };
        }
        let depth_step = rows.next_multiple_of(MAX_LANES);
        let words = self.room(depth.div_ceil(2) * depth_step);
        dispatch!(isa, |simd| for (pair, words) in words.chunks_mut(depth_step).enumerate() {
            let high = (2 * pair + 1 < depth).then(|| &values[(2 * pair + 1) * stride..]);
            interleave(simd, &values[2 * pair * stride..], high, words);
        });
        Words { words, rows, depth: depth.div_ceil(2), row_step: 1, depth_step }
    }
}

/// A left operand that borrows its matrix where that already holds the right words.
pub(crate) struct Left<'a> {
    words: Cow<'a, [f32]>,
    rows: usize,
    /// The length of the summed axis in values, and in words.
    pub(super) values: usize,
    depth: usize,
    row_step: usize,
    depth_step: usize,
}

impl<'a> Left<'a> {
    pub fn new(isa: Isa, matrix: Matrix<'a>) -> Self {
        let Matrix { rows, columns, stride, .. } = matrix;
        let per_word = isa.word_values();
        let in_place = match (matrix.values, per_word) {
            (Floats::F32(values), 1) => Some(values),
            (Floats::Bf16(values), 2) if columns.is_multiple_of(2) && stride.is_multiple_of(2) => {
                bytemuck::try_cast_slice(&values[..values.len() / 2 * 2]).ok()
            }
            _ => None,
        };
        let Some(words) = in_place else { return Self::read(isa, &matrix, [rows, columns]) };
        let (depth, row_step) = (columns / per_word, stride / per_word);
        Self { words: words.into(), rows, values: columns, depth, row_step, depth_step: 1 }
    }

    /// Converts `rows` by `columns` values of `source`, in parallel.
    pub fn read(isa: Isa, source: &dyn RowSource, [rows, columns]: [usize; 2]) -> Self {
        let depth = columns.div_ceil(isa.word_values());
        // An odd number of cache lines, so that a tile's rows do not fight over one cache set.
        let row_step = (depth.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let words = collect_rows(isa, [rows, row_step], columns, |row, words, values| {
            if isa.word_values() == 1 {
                return source.read(isa, row..row + 1, 0..columns, words, row_step);
            }
            source.read(isa, row..row + 1, 0..columns, values, columns);
            dispatch!(isa, |simd| write_row(simd, values, words));
        });
        Self { words: words.into(), rows, values: columns, depth, row_step, depth_step: 1 }
    }

    /// The transpose of a narrow matrix.
    pub fn transposed(isa: Isa, matrix: Matrix<'_>) -> Self {
        let stride = matrix.columns.next_multiple_of(MAX_LANES);
        let mut values = vec![0.0; matrix.rows * stride];
        matrix.read(isa, 0..matrix.rows, 0..matrix.columns, &mut values, stride);
        let mut buffer = WordsBuffer::default();
        let Words { words, rows, depth, row_step, depth_step } =
            buffer.columns(isa, &values, [matrix.rows, matrix.columns], stride);
        Self { words: words.to_vec().into(), rows, values: matrix.rows, depth, row_step, depth_step }
    }

    pub fn words(&self) -> Words<'_> {
        let Self { rows, depth, row_step, depth_step, .. } = *self;
        Words { words: &self.words, rows, depth, row_step, depth_step }
    }
}
