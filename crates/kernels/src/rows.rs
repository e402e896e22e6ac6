//! How the CPU kernels read a matrix, however it is stored.

use std::ops::Range;

use half::bf16;

use crate::simd::{Isa, dispatch};

/// A matrix in host memory, in any form, that can write a block of itself as f32.
pub trait RowSource: Sync {
    /// Writes `columns` of each of `rows` to `out`, with `stride` values from one row's start to the next.
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize);

    /// The same as bf16, rounded to nearest even. A source that can skip f32 on the way should.
    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        read_through_f32(self, isa, rows, columns, out, stride);
    }

    /// The same matrix as four-bit codes, if that is what it is. Products expand those by themselves.
    fn nibbles(&self) -> Option<&dyn NibbleSource> {
        None
    }

    /// The same matrix as bf16s, if that is what it is, and the distance between its rows.
    fn bf16s(&self) -> Option<(&[bf16], usize)> {
        None
    }
}

/// A matrix whose values are each one of 16 levels, times a scale for every 64 in row-major order.
pub trait NibbleSource: Sync {
    /// The matrix's columns.
    fn width(&self) -> usize;

    /// Two codes a byte, high nibble first.
    fn codes(&self) -> &[u8];

    /// What each code stands for.
    fn levels(&self) -> &[f32; 16];

    /// Fills `out` with the scales of every `step`th block from `first` on.
    fn scales(&self, isa: Isa, first: usize, step: usize, out: &mut [f32]);
}

/// [`RowSource::read_bf16`] by way of [`RowSource::read`].
pub(crate) fn read_through_f32(
    source: &(impl RowSource + ?Sized),
    isa: Isa,
    rows: Range<usize>,
    columns: Range<usize>,
    out: &mut [bf16],
    stride: usize,
) {
    const STAGE: usize = 1024;
    let mut stage = [0.0; STAGE];
    for (first_column, columns) in pieces(&columns, STAGE) {
        let width = columns.len();
        for (first_row, rows) in pieces(&rows, STAGE / width) {
            let staged = &mut stage[..rows.len() * width];
            source.read(isa, rows, columns.clone(), staged, width);
            let starts = (first_row * stride + first_column..).step_by(stride);
            dispatch!(isa, |simd| for (row, start) in staged.chunks(width).zip(starts) {
                simd.round(row, &mut out[start..][..width]);
            });
        }
    }
}

/// `range` in pieces of `step`, each with its distance from the start.
pub(crate) fn pieces(
    range: &Range<usize>,
    step: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let Range { start, end } = *range;
    (start..end).step_by(step).map(move |first| (first - start, first..end.min(first + step)))
}
