//! Small f32 matrices that one thread works on, and their products.

use std::ops::Range;

use crate::cpu::gemm::{Panels, Right, WordsBuffer, Write, multiply};
use crate::cpu::matrix::Matrix;
use crate::cpu::output::Block;
use crate::rows::RowSource;
use crate::simd::{Isa, MAX_LANES};

/// Rows that are padded to whole vectors, as products write them.
#[derive(Clone)]
pub(super) struct Sheet {
    values: Vec<f32>,
    pub rows: usize,
    pub columns: usize,
    stride: usize,
}

/// Some rows of a sheet as a product's operand.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    stride: usize,
    is_transposed: bool,
}

impl Sheet {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let stride = columns.next_multiple_of(MAX_LANES);
        Self { values: vec![0.0; rows * stride], rows, columns, stride }
    }

    /// A block of `source`, below `margin` rows of zeros.
    pub fn read(
        isa: Isa,
        source: Matrix<'_>,
        rows: Range<usize>,
        columns: Range<usize>,
        margin: usize,
    ) -> Self {
        let mut sheet = Self::zeros(margin + rows.len(), columns.len());
        source.read(isa, rows, columns, &mut sheet.values[margin * sheet.stride..], sheet.stride);
        sheet
    }

    pub fn write(&self, isa: Isa, rows: Range<usize>, block: &mut Block<'_>) {
        block.push_rows(isa, &self.values[rows.start * self.stride..], rows.len(), self.stride);
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.columns]
    }

    /// All its values, and the padding, which is zero.
    pub fn flat(&self) -> &[f32] {
        &self.values
    }

    pub fn flat_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    pub fn view(&self, rows: Range<usize>) -> View<'_> {
        let values = &self.values[rows.start * self.stride..rows.end * self.stride];
        View { values, shape: [rows.len(), self.columns], stride: self.stride, is_transposed: false }
    }

    pub fn all(&self) -> View<'_> {
        self.view(0..self.rows)
    }
}

impl View<'_> {
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    fn dims(&self) -> [usize; 2] {
        if self.is_transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }
}

/// One thread's f32 products.
pub(super) struct Multiplier {
    pub isa: Isa,
    panels: Panels,
    words: WordsBuffer,
}

impl Multiplier {
    pub fn new(isa: Isa) -> Self {
        Self { isa, panels: Panels::default(), words: WordsBuffer::default() }
    }

    pub fn product(&mut self, left: View<'_>, right: View<'_>) -> Sheet {
        let mut out = Sheet::zeros(left.dims()[0], right.dims()[1]);
        self.add_product(&mut out, 0, left, right);
        out
    }

    /// Adds `left·right` to the rows of `out` from `first_row` on.
    pub fn add_product(&mut self, out: &mut Sheet, first_row: usize, left: View<'_>, right: View<'_>) {
        let (isa, [depth, columns]) = (self.isa, right.dims());
        assert_eq!((left.dims()[1], out.columns), (depth, columns), "a product's shapes");
        let source = Matrix::new(right.values, right.stride);
        let source = if right.is_transposed { Right::Transposed(&source) } else { Right::Plain(&source) };
        self.panels.pack(isa, source, 0..depth, 0..columns);
        let words = if left.is_transposed {
            self.words.columns(isa, left.values, left.shape, left.stride)
        } else {
            self.words.rows(isa, left.values, left.shape, left.stride)
        };
        let sums = &mut out.values[first_row * out.stride..];
        multiply(isa, words, &self.panels, columns, sums, out.stride, Write::Add);
    }
}
