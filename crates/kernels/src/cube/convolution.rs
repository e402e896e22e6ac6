//! The gated short convolution: a unit for each vector of the output.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::grid::{units, widen};
use super::matrix::{Matrix, Rows};
use crate::ShortConv;

/// A vector of a tap, which lies `vectors` after the one before.
#[cube]
fn tap<N: Size>(taps: &Array<f32>, index: u32, column: usize, #[comptime] vectors: usize) -> Vector<f32, N> {
    let mut values = Vector::<f32, N>::new(0f32);
    #[unroll]
    for lane in 0..values.size() {
        values[lane] = taps[(index as usize * vectors + column) * values.size() + lane];
    }
    values
}

/// The convolution of `b·x`.
#[cube]
fn convolved<E: Float, N: Size>(
    input: &Rows<Vector<E, N>>,
    taps: &Array<f32>,
    sources: &Array<u32>,
    row: usize,
    column: usize,
    #[comptime] vectors: usize,
) -> Vector<f32, N> {
    let mut sum = Vector::<f32, N>::new(0f32);
    for at in range_stepped(sources[row] as usize, sources[row + 1] as usize, 2usize) {
        let source = sources[at] as usize;
        let product = widen(input.get(source, column)) * widen(input.get(source, 2 * vectors + column));
        sum += product * tap::<N>(taps, sources[at + 1], column, vectors);
    }
    sum
}

#[cube(launch_unchecked)]
fn short_conv_kernel<E: Float, N: Size>(
    input: &Rows<Vector<E, N>>,
    taps: &Array<f32>,
    sources: &Array<u32>,
    output: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let sum = convolved::<E, N>(input, taps, sources, row, column, vectors);
        output.set(row, column, Vector::cast_from(sum * widen(input.get(row, vectors + column))));
    }
}

#[cube(launch_unchecked)]
fn short_conv_backward_kernel<E: Float, N: Size>(
    input: &Rows<Vector<E, N>>,
    taps: &Array<f32>,
    sources: &Array<u32>,
    readers: &Array<u32>,
    d_output: &Rows<Vector<E, N>>,
    d_input: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let mut d_product = Vector::<f32, N>::new(0f32);
        for at in range_stepped(readers[row] as usize, readers[row + 1] as usize, 2usize) {
            let reader = readers[at] as usize;
            let d_sum = widen(d_output.get(reader, column)) * widen(input.get(reader, vectors + column));
            d_product += d_sum * tap::<N>(taps, readers[at + 1], column, vectors);
        }
        let sum = convolved::<E, N>(input, taps, sources, row, column, vectors);
        d_input.set(row, column, Vector::cast_from(d_product * widen(input.get(row, 2 * vectors + column))));
        d_input.set(row, vectors + column, Vector::cast_from(sum * widen(d_output.get(row, column))));
        d_input.set(row, 2 * vectors + column, Vector::cast_from(d_product * widen(input.get(row, column))));
    }
}

/// The checked input, and the taps as one row.
fn operands<R: CubeRuntime>(input: Matrix<R>, conv: &ShortConv<Gpu<R>>) -> [Matrix<R>; 2] {
    let ([rows, width], dtype, count) = (conv.dims(), input.dtype(), conv.taps.dims()[0]);
    let taps = Matrix::new(conv.taps.clone().flatten::<1>(0, 1));
    [input.expect([rows, 3 * width], dtype), taps.expect([1, count * width], DType::F32)]
}

pub(super) fn forward<R: CubeRuntime>(input: Matrix<R>, conv: &ShortConv<Gpu<R>>) -> Matrix<R> {
    let ([input, taps], [rows, width]) = (operands(input, conv), conv.dims());
    let output = input.empty_rows(width);
    let vector = Matrix::vector_size(&[&input, &output], &[]);
    let (count, dim) = units(rows * width / vector);
    // SAFETY: the shapes were just checked, and the links name only those rows and taps.
    unsafe {
        short_conv_kernel::launch_unchecked(
            input.client(),
            count,
            dim,
            vector,
            input.argument(vector),
            taps.array(),
            input.upload(conv.sources.words()),
            output.argument(vector),
            rows,
            width / vector,
            input.dtype().into(),
        );
    }
    output
}

pub(super) fn backward<R: CubeRuntime>(
    input: Matrix<R>,
    conv: &ShortConv<Gpu<R>>,
    d_output: Matrix<R>,
) -> Matrix<R> {
    let ([input, taps], [rows, width]) = (operands(input, conv), conv.dims());
    let (d_output, d_input) = (d_output.expect([rows, width], input.dtype()), input.empty_rows(3 * width));
    let vector = Matrix::vector_size(&[&input, &d_output], &[]);
    let (count, dim) = units(rows * width / vector);
    // SAFETY: as above.
    unsafe {
        short_conv_backward_kernel::launch_unchecked(
            input.client(),
            count,
            dim,
            vector,
            input.argument(vector),
            taps.array(),
            input.upload(conv.sources.words()),
            input.upload(conv.readers.words()),
            d_output.argument(vector),
            d_input.argument(vector),
            rows,
            width / vector,
            input.dtype().into(),
        );
    }
    d_input
}
