//! Read-only matrices in host memory.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData, TensorPrimitive};
use burn_flex::FlexTensor;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::math::prefetch_line;
use crate::rows::{RowSource, read_through_f32};
use crate::simd::{Isa, dispatch};
use crate::{Cpu, Dropout};

#[derive(Clone, Copy)]
pub(crate) enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

/// Rows of floats, `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub values: Floats<'a>,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values: Floats::F32(values), rows: values.len() / columns, columns, stride: columns }
    }

    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "a block lies inside its matrix");
        let start = rows.start * self.stride + columns.start;
        let values = match self.values {
            Floats::F32(values) => Floats::F32(&values[start..]),
            Floats::Bf16(values) => Floats::Bf16(&values[start..]),
            Floats::F16(values) => Floats::F16(&values[start..]),
        };
        Self { values, rows: rows.len(), columns: columns.len(), ..self }
    }

    pub fn with_columns(self, columns: Range<usize>) -> Self {
        self.block(0..self.rows, columns)
    }

    /// Reads one whole row.
    pub fn read_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        self.read(isa, row..row + 1, 0..self.columns, out, self.columns);
    }
}

/// Starts fetching as many values again after `range`. Those in f32 are mostly an adapter's, which has so few rows that
/// the next block lies beside this one.
#[inline(always)]
fn fetch_next(values: &[f32], range: &Range<usize>) {
    (range.end..range.end + range.len())
        .step_by(16)
        .for_each(|next| prefetch_line(values.as_ptr().wrapping_add(next)));
}

impl RowSource for Matrix<'_> {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "a block lies inside its matrix");
        isa.run(
            #[inline(always)]
            || {
                // The next block is usually the same columns of the rows below.
                let ahead = rows.len() * self.stride;
                for (index, row) in rows.enumerate() {
                    let from = row * self.stride + columns.start..row * self.stride + columns.end;
                    let out = &mut out[index * stride..][..columns.len()];
                    match self.values {
                        Floats::F32(values) => {
                            fetch_next(values, &from);
                            out.copy_from_slice(&values[from]);
                        }
                        Floats::F16(values) => values[from].convert_to_f32_slice(out),
                        Floats::Bf16(values) => {
                            isa.prefetch(values, from.start + ahead..from.end + ahead);
                            for (out, value) in out.iter_mut().zip(&values[from]) {
                                *out = f32::from_bits(u32::from(value.to_bits()) << 16);
                            }
                        }
                    }
                }
            },
        );
    }

    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "a block lies inside its matrix");
        let (ahead, width) = (2 * rows.len() * self.stride, columns.len());
        let starts = rows.clone().map(|row| row * self.stride + columns.start).zip((0..).step_by(stride));
        match self.values {
            Floats::F16(_) => read_through_f32(self, isa, rows, columns, out, stride),
            Floats::F32(values) => dispatch!(isa, |simd| for (from, to) in starts {
                fetch_next(values, &(from..from + width));
                simd.round(&values[from..][..width], &mut out[to..][..width]);
            }),
            Floats::Bf16(values) => isa.run(
                #[inline(always)]
                || {
                    for (from, to) in starts {
                        isa.prefetch(values, from + ahead..from + ahead + width);
                        // Whole cache lines are single moves, where any other length is a call.
                        let ((lines, rest), (out, out_rest)) = (
                            values[from..][..width].as_chunks::<32>(),
                            out[to..][..width].as_chunks_mut::<32>(),
                        );
                        out.iter_mut().zip(lines).for_each(|(out, line)| *out = *line);
                        out_rest.iter_mut().zip(rest).for_each(|(out, value)| *out = *value);
                    }
                },
            ),
        }
    }

    fn bf16s(&self) -> Option<(&[bf16], usize)> {
        if let Floats::Bf16(values) = self.values { Some((values, self.stride)) } else { None }
    }
}

/// A matrix seen through a dropout mask, if there is one.
pub(crate) struct Masked<'a>(pub Matrix<'a>, pub Option<Dropout>);

impl RowSource for Masked<'_> {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        self.0.read(isa, rows.clone(), columns.clone(), out, stride);
        if let Some(dropout) = &self.1 {
            mask_block(isa, dropout, rows, columns, out, stride);
        }
    }

    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        match self.1 {
            Some(_) => read_through_f32(self, isa, rows, columns, out, stride),
            None => self.0.read_bf16(isa, rows, columns, out, stride),
        }
    }
}

pub(crate) fn mask_block(
    isa: Isa,
    dropout: &Dropout,
    rows: Range<usize>,
    columns: Range<usize>,
    block: &mut [f32],
    stride: usize,
) {
    isa.run(
        #[inline(always)]
        || {
            for (row, values) in rows.zip(block.chunks_mut(stride)) {
                dropout.apply(row, columns.start, &mut values[..columns.len()]);
            }
        },
    );
}

/// A tensor whose values lie in one run, so that they can be borrowed.
pub(crate) struct Held(FlexTensor);

impl Held {
    pub fn new<const D: usize>(tensor: Tensor<Cpu, D>) -> Self {
        let tensor = tensor.into_primitive().tensor();
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    pub fn f32s(&self) -> &[f32] {
        self.0.as_slice().expect("this operand is f32")
    }

    /// The tensor, with its last axis as the columns.
    pub fn matrix(&self) -> Matrix<'_> {
        let values = match self.0.dtype() {
            DType::BF16 => self.0.as_slice().map(Floats::Bf16),
            DType::F16 => self.0.as_slice().map(Floats::F16),
            _ => self.0.as_slice().map(Floats::F32),
        };
        let layout = self.0.layout();
        let columns = layout.shape()[layout.num_dims() - 1];
        let values = values.expect("activations and weights are f32, bf16 or f16");
        Matrix { values, rows: layout.num_elements() / columns, columns, stride: columns }
    }
}

/// A tensor's values, to change in place. They are copied first if another tensor shares them.
pub(crate) struct Borrowed<'a, const D: usize> {
    home: &'a mut Tensor<Cpu, D>,
    tensor: FlexTensor,
}

impl<'a, const D: usize> Borrowed<'a, D> {
    pub fn new(home: &'a mut Tensor<Cpu, D>) -> Self {
        let placeholder = FlexTensor::from_data(TensorData::new(vec![0f32], [1; D]));
        let taken = std::mem::replace(home, Tensor::from_primitive(TensorPrimitive::Float(placeholder)));
        Self { home, tensor: taken.into_primitive().tensor().to_contiguous() }
    }

    pub fn values<E: burn::tensor::Element + bytemuck::Pod>(&mut self) -> &mut [E] {
        self.tensor.storage_mut()
    }
}

impl<const D: usize> Drop for Borrowed<'_, D> {
    fn drop(&mut self) {
        *self.home = Tensor::from_primitive(TensorPrimitive::Float(self.tensor.clone()));
    }
}
