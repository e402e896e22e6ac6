//! Matrices that many threads write at once, each into a block of its own.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice::from_raw_parts_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::tensor::{DType, Tensor, TensorData, TensorPrimitive};
use burn_flex::FlexTensor;
use half::{bf16, f16};
use rayon::prelude::*;

use super::math::prefetch_bytes;
use crate::Cpu;
use crate::simd::{Isa, dispatch};

/// A new tensor. Its memory is not cleared first, which would cost as much as a cheap kernel does.
pub(crate) struct Output {
    buffer: Buffer,
    shape: [usize; 2],
    written: AtomicUsize,
}

enum Buffer {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

impl Output {
    pub fn new(shape: [usize; 2], dtype: DType) -> Self {
        let count = shape[0].checked_mul(shape[1]).expect("a matrix fits in memory");
        let buffer = match dtype {
            DType::F32 => Buffer::F32(Vec::with_capacity(count)),
            DType::BF16 => Buffer::Bf16(Vec::with_capacity(count)),
            DType::F16 => Buffer::F16(Vec::with_capacity(count)),
            other => panic!("activations are f32, bf16 or f16, not {other:?}"),
        };
        Self { buffer, shape, written: AtomicUsize::new(0) }
    }

    /// The whole matrix as one block. Whatever an earlier call wrote no longer counts as written.
    pub fn block(&mut self) -> Block<'_> {
        *self.written.get_mut() = 0;
        let base = match &mut self.buffer {
            Buffer::F32(values) => Base::F32(values.as_mut_ptr()),
            Buffer::Bf16(values) => Base::Bf16(values.as_mut_ptr()),
            Buffer::F16(values) => Base::F16(values.as_mut_ptr()),
        };
        Block::whole(base, self.shape, Some(&self.written))
    }

    /// Panics unless every element has been written.
    fn filled(mut self) -> Buffer {
        let count = self.shape[0] * self.shape[1];
        assert_eq!(self.written.into_inner(), count, "a kernel left part of its output unwritten");
        // SAFETY: the capacity is `count`. Blocks are disjoint and write each element at most
        // once, so `count` writes have initialised all of them.
        unsafe {
            match &mut self.buffer {
                Buffer::F32(values) => values.set_len(count),
                Buffer::Bf16(values) => values.set_len(count),
                Buffer::F16(values) => values.set_len(count),
            }
        }
        self.buffer
    }

    /// Panics unless every element has been written.
    pub fn finish(self) -> Tensor<Cpu, 2> {
        let shape = self.shape;
        let data = match self.filled() {
            Buffer::F32(values) => TensorData::new(values, shape),
            Buffer::Bf16(values) => TensorData::new(values, shape),
            Buffer::F16(values) => TensorData::new(values, shape),
        };
        Tensor::from_primitive(TensorPrimitive::Float(FlexTensor::from_data(data)))
    }
}

#[derive(Clone, Copy)]
enum Base {
    F32(*mut f32),
    Bf16(*mut bf16),
    F16(*mut f16),
    /// Initialised values that rows are added to.
    Sums(*mut f32),
}

/// Sole access to a rectangle of a matrix, which is written from the top, a row at a time.
pub(crate) struct Block<'a> {
    base: Base,
    /// The index of the next row's first element.
    next: usize,
    stride: usize,
    /// The rows still to write.
    rows: usize,
    columns: usize,
    written: usize,
    tally: Option<&'a AtomicUsize>,
    matrix: PhantomData<&'a mut [f32]>,
}

// SAFETY: a block is an exclusive borrow of plain numbers, like `&mut [f32]`.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    fn whole(base: Base, [rows, columns]: [usize; 2], tally: Option<&'a AtomicUsize>) -> Self {
        Self { base, next: 0, stride: columns, rows, columns, written: 0, tally, matrix: PhantomData }
    }

    /// A block whose rows replace those of `values`.
    pub fn replacing(values: &'a mut [f32], columns: usize) -> Self {
        Self::whole(Base::F32(values.as_mut_ptr()), [values.len() / columns, columns], None)
    }

    /// A block whose rows are added to those of `sums`.
    pub fn adding_to(sums: &'a mut [f32], columns: usize) -> Self {
        Self::whole(Base::Sums(sums.as_mut_ptr()), [sums.len() / columns, columns], None)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Splits off the first `count` rows, or as many as are left.
    pub fn take_rows(&mut self, count: usize) -> Self {
        let taken = Self { rows: count.min(self.rows), written: 0, ..*self };
        self.next += taken.rows * self.stride;
        self.rows -= taken.rows;
        taken
    }

    /// Splits off the first `count` columns, or as many as are left.
    pub fn take_columns(&mut self, count: usize) -> Self {
        let taken = Self { columns: count.min(self.columns), written: 0, ..*self };
        self.next += taken.columns;
        self.columns -= taken.columns;
        taken
    }

    /// Starts fetching the next `count` rows, so that writing them does not wait for memory.
    pub fn prefetch_rows(&self, count: usize) {
        let (base, size) = match self.base {
            Base::F32(base) | Base::Sums(base) => (base.cast::<u8>(), size_of::<f32>()),
            Base::Bf16(base) => (base.cast(), size_of::<bf16>()),
            Base::F16(base) => (base.cast(), size_of::<f16>()),
        };
        for row in 0..count.min(self.rows) {
            let start = base.wrapping_add((self.next + row * self.stride) * size);
            prefetch_bytes(start, self.columns * size);
        }
    }

    /// Writes the next `count` rows, which lie `stride` apart in `values`.
    pub fn push_rows(&mut self, isa: Isa, values: &[f32], count: usize, stride: usize) {
        assert!(count <= self.rows, "more rows than the block has");
        dispatch!(isa, |simd| for row in 0..count {
            let values = &values[row * stride..][..self.columns];
            let (start, length) = (self.next + row * self.stride, self.columns);
            // SAFETY: this row lies in the block, which lies in its matrix and overlaps no other
            // block. Only `Sums` is read, and it came from an initialised slice.
            unsafe {
                match self.base {
                    Base::Bf16(base) => {
                        simd.narrow(values, from_raw_parts_mut(base.add(start).cast(), length))
                    }
                    Base::F32(base) => base.add(start).copy_from_nonoverlapping(values.as_ptr(), length),
                    Base::F16(base) => {
                        let out = from_raw_parts_mut(base.add(start).cast::<MaybeUninit<f16>>(), length);
                        for (out, value) in out.iter_mut().zip(values) {
                            out.write(f16::from_f32(*value));
                        }
                    }
                    Base::Sums(base) => {
                        for (sum, value) in from_raw_parts_mut(base.add(start), length).iter_mut().zip(values)
                        {
                            *sum += value;
                        }
                    }
                }
            }
        });
        self.next += count * self.stride;
        self.rows -= count;
        self.written += count * self.columns;
    }

    pub fn push_row(&mut self, isa: Isa, values: &[f32]) {
        self.push_rows(isa, values, 1, 0);
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        if let Some(tally) = self.tally {
            // Relaxed: the borrow ends, and threads join, before `finish` reads the tally.
            tally.fetch_add(self.written, Ordering::Relaxed);
        }
    }
}

/// Elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 15;

/// Builds a matrix in parallel. `compute` gets a row's number, the row to fill, and `spare` values
/// to work in.
pub(crate) fn map_rows(
    isa: Isa,
    shape: [usize; 2],
    dtype: DType,
    spare: usize,
    compute: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> Tensor<Cpu, 2> {
    write_rows(isa, shape, dtype, spare, compute).finish()
}

/// [`map_rows`], for plain f32s.
pub(crate) fn collect_rows(
    isa: Isa,
    shape: [usize; 2],
    spare: usize,
    compute: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> Vec<f32> {
    let Buffer::F32(values) = write_rows(isa, shape, DType::F32, spare, compute).filled() else {
        unreachable!("the output was made as f32")
    };
    values
}

fn write_rows(
    isa: Isa,
    shape: [usize; 2],
    dtype: DType,
    spare: usize,
    compute: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> Output {
    let mut output = Output::new(shape, dtype);
    let mut rest = output.block();
    let step = TASK_ELEMENTS.div_ceil(shape[1]);
    let tasks: Vec<_> = (0..shape[0]).step_by(step).map(|first| (first, rest.take_rows(step))).collect();
    let scratch = || vec![0.0; shape[1] + spare];
    tasks.into_par_iter().for_each_init(scratch, |scratch, (first, mut block)| {
        let (result, spare) = scratch.split_at_mut(shape[1]);
        for row in first..first + block.rows() {
            compute(row, result, spare);
            block.push_row(isa, result);
        }
    });
    drop(rest);
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "unwritten")]
    fn a_partly_written_output_is_never_read() {
        let mut output = Output::new([2, 2], DType::F32);
        output.block().take_columns(1).push_rows(Isa::current(), &[1.0, 2.0], 2, 1);
        output.finish();
    }

    #[test]
    fn bf16_rounds_to_nearest_even_and_keeps_nan() {
        let mut values: Vec<f32> = (0..67).map(|step| f32::from_bits(0x3f80_0000 + step * 0x4000)).collect();
        values.extend([
            f32::MAX,
            f32::NEG_INFINITY,
            f32::from_bits(0x7fff_ffff),
            f32::from_bits(0x7f80_0001),
        ]);
        for isa in Isa::available() {
            let mut output = Output::new([1, values.len()], DType::BF16);
            output.block().push_row(isa, &values);
            for (found, value) in crate::to_floats(output.finish()).into_iter().zip(&values) {
                assert!(
                    found == bf16::from_f32(*value).to_f32() || found.is_nan() && value.is_nan(),
                    "{isa}"
                );
            }
        }
    }
}
