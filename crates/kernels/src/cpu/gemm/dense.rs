//! Rows of bf16s, such as the head's, transposed in registers on their way into panels, or into one row's sums.

use std::ops::Range;

use half::bf16;

use crate::cpu::math::prefetch_line;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// The bf16s in a cache line.
const LINE_VALUES: usize = 32;
/// The rows that [`Lines::multiply_row`] reads side by side: enough to hide the multiply-add's latency.
const BAND_ROWS: usize = 2 * MAX_LANES;

/// A block of a matrix, whose rows each fill cache lines. Reading it starts fetching a later block of its size.
pub(super) struct Lines<'a> {
    values: &'a [bf16],
    rows: usize,
    depth: usize,
    stride: usize,
    /// Where the later block starts in `values`, and the distance between its rows.
    ahead: [usize; 2],
}

impl<'a> Lines<'a> {
    /// `columns` of `rows`, in a matrix that is `width` wide.
    pub fn new(
        (matrix, stride): (&'a [bf16], usize),
        width: usize,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Option<Self> {
        let (values, rows, depth) =
            (&matrix[rows.start * stride + columns.start..], rows.len(), columns.len());
        assert!(
            rows > 0 && stride.saturating_mul(rows - 1).saturating_add(depth) <= values.len(),
            "a block lies inside its matrix"
        );
        // Memory is fastest when it is read in order, so the same share of the next rows is fetched as one run.
        let ahead = match stride == width {
            true => [rows * (stride + columns.start) - columns.start, depth],
            false => [rows * stride, stride],
        };
        depth.is_multiple_of(LINE_VALUES).then_some(Self { values, rows, depth, stride, ahead })
    }

    /// Gives `each` the words of one line in each of a vector of rows, in order, with their indices. Rows past the end
    /// repeat the last. `fetch` gets each row's number in the vector.
    #[inline(always)]
    fn transpose<S: Simd>(
        &self,
        simd: S,
        [first_row, line]: [usize; 2],
        mut fetch: impl FnMut(usize),
        mut each: impl FnMut(usize, S::Vector),
    ) {
        assert!(line < self.depth / LINE_VALUES);
        for first_pair in (0..LINE_VALUES / 2).step_by(S::LANES) {
            let mut square = simd.zero_square();
            for (row, pairs) in square.as_mut().iter_mut().enumerate() {
                if first_pair == 0 {
                    fetch(row);
                }
                let start =
                    (first_row + row).min(self.rows - 1) * self.stride + line * LINE_VALUES + 2 * first_pair;
                // SAFETY: these values end within `depth` of a row's start, and `new` checked that for the last row.
                let values = unsafe { self.values.get_unchecked(start..start + 2 * S::LANES) };
                *pairs = simd.load_bytes(bytemuck::cast_slice(values));
            }
            simd.transpose(&mut square);
            for (pair, pairs) in square.as_mut().iter().enumerate() {
                if S::PAIRS {
                    each(first_pair + pair, *pairs);
                } else {
                    let [first, second] = simd.split_pairs(*pairs);
                    each(2 * (first_pair + pair), first);
                    each(2 * (first_pair + pair) + 1, second);
                }
            }
        }
    }

    /// Writes its rows as the columns of panels.
    pub fn write_columns(&self, isa: Isa, words: &mut [f32]) {
        dispatch!(isa, |simd| self.write_panels(simd, words));
    }

    #[inline(always)]
    fn write_panels<S: Simd>(&self, simd: S, words: &mut [f32]) {
        let (width, per_line) =
            (S::TILE_VECTORS * S::LANES, if S::PAIRS { LINE_VALUES / 2 } else { LINE_VALUES });
        let (lines, [ahead, ahead_stride]) = (self.depth / LINE_VALUES, self.ahead);
        for first_row in (0..self.rows).step_by(S::LANES) {
            for line in 0..lines {
                let place = (first_row / width * lines + line) * per_line * width + first_row % width;
                let words = &mut words[place..][..(per_line - 1) * width + S::LANES];
                let ahead =
                    self.values.as_ptr().wrapping_add(ahead + first_row * ahead_stride + line * LINE_VALUES);
                self.transpose(
                    simd,
                    [first_row, line],
                    #[inline(always)]
                    |row| prefetch_line(ahead.wrapping_add(row * ahead_stride)),
                    #[inline(always)]
                    |index, found| simd.store(found, &mut words[index * width..]),
                );
            }
        }
    }

    /// The later block, if it is one run.
    pub fn later(&self) -> Option<&'a [bf16]> {
        let [start, stride] = self.ahead;
        self.values.get(start..start + self.rows * self.depth).filter(|_| stride == self.depth)
    }

    /// Whether [`Self::multiply_row`] suits it.
    pub fn has_whole_bands(&self) -> bool {
        self.rows.is_multiple_of(BAND_ROWS) && self.ahead[1] == self.depth
    }

    /// Goes on with `sums`, one for each of its rows, over the words of `left`.
    pub fn multiply_row(&self, isa: Isa, left: &[f32], sums: &mut [f32]) {
        dispatch!(isa, |simd| self.multiply_bands(simd, left, sums));
    }

    #[inline(always)]
    fn multiply_bands<S: Simd>(&self, simd: S, left: &[f32], sums: &mut [f32]) {
        let per_line = if S::PAIRS { LINE_VALUES / 2 } else { LINE_VALUES };
        // Whole rows are read in one run, so the next band is far enough.
        let start = if self.depth == self.stride { BAND_ROWS * self.stride } else { self.ahead[0] };
        let mut ahead = self.values.as_ptr().wrapping_add(start);
        for (band, sums) in sums.as_chunks_mut::<BAND_ROWS>().0.iter_mut().enumerate() {
            for (line, left) in left[..self.depth / LINE_VALUES * per_line].chunks_exact(per_line).enumerate()
            {
                for (vector, sums) in sums.chunks_exact_mut(S::LANES).enumerate() {
                    let mut sum = simd.load(sums);
                    self.transpose(
                        simd,
                        [band * BAND_ROWS + vector * S::LANES, line],
                        #[inline(always)]
                        |row| prefetch_line(ahead.wrapping_add(row * LINE_VALUES)),
                        #[inline(always)]
                        |index, words| sum = simd.dot_words(sum, simd.splat(left[index]), words),
                    );
                    simd.store(sum, sums);
                    ahead = ahead.wrapping_add(S::LANES * LINE_VALUES);
                }
            }
        }
    }
}
