//! The RMS norm with its residual: a cube for each row, which stays in registers between the passes.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::grid::{UNITS, cube_sum, cubes, lanes, total, widen};
use super::matrix::{Matrix, Rows};
use crate::Norm;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    width: usize,
    vectors: usize,
    /// Vectors for each unit.
    share: usize,
    lanes: usize,
    residual: bool,
}

impl Layout {
    fn new<R: CubeRuntime>(x: &Matrix<R>, vector: usize, residual: bool) -> Self {
        let (width, vectors) = (x.columns(), x.columns() / vector);
        Self { width, vectors, share: vectors.div_ceil(UNITS), lanes: lanes(x.client()), residual }
    }
}

#[cube(launch_unchecked)]
fn rms_norm_kernel<E: Float, N: Size>(
    x: &Rows<Vector<E, N>>,
    addend: &Rows<Vector<E, N>>,
    weight: &Array<Vector<f32, N>>,
    sum: &mut Rows<Vector<E, N>>,
    normed: &mut Rows<Vector<E, N>>,
    rows: usize,
    epsilon: f32,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let row = CUBE_POS;
    if row >= rows {
        terminate!();
    }
    let mut values = Array::<Vector<f32, N>>::new(layout.share);
    let mut squares = 0f32;
    #[unroll]
    for index in 0..layout.share {
        let column = index * UNITS + UNIT_POS as usize;
        if column < layout.vectors {
            let mut value = x.get(row, column);
            if layout.residual {
                value = Vector::cast_from(widen(value) + widen(addend.get(row, column)));
                sum.set(row, column, value);
            }
            let wide = widen(value);
            values[index] = wide;
            squares += total(wide * wide);
        }
    }
    let inverse = 1.0 / f32::sqrt(cube_sum(squares, layout.lanes) / comptime!(layout.width as f32) + epsilon);
    #[unroll]
    for index in 0..layout.share {
        let column = index * UNITS + UNIT_POS as usize;
        if column < layout.vectors {
            normed.set(row, column, Vector::cast_from(values[index] * Vector::new(inverse) * weight[column]));
        }
    }
}

#[cube(launch_unchecked)]
fn rms_norm_backward_kernel<E: Float, N: Size>(
    sum: &Rows<Vector<E, N>>,
    d_normed: &Rows<Vector<E, N>>,
    d_sum: &Rows<Vector<E, N>>,
    weight: &Array<Vector<f32, N>>,
    d_input: &mut Rows<Vector<E, N>>,
    rows: usize,
    epsilon: f32,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let row = CUBE_POS;
    if row >= rows {
        terminate!();
    }
    let mut values = Array::<Vector<f32, N>>::new(layout.share);
    let mut d_scaled = Array::<Vector<f32, N>>::new(layout.share);
    let mut squares = 0f32;
    let mut overlap = 0f32;
    #[unroll]
    for index in 0..layout.share {
        let column = index * UNITS + UNIT_POS as usize;
        if column < layout.vectors {
            let value = widen(sum.get(row, column));
            let upstream = widen(d_normed.get(row, column)) * weight[column];
            values[index] = value;
            d_scaled[index] = upstream;
            squares += total(value * value);
            overlap += total(value * upstream);
        }
    }
    let width = comptime!(layout.width as f32);
    let inverse = 1.0 / f32::sqrt(cube_sum(squares, layout.lanes) / width + epsilon);
    let along = cube_sum(overlap, layout.lanes) / width * inverse * inverse;
    #[unroll]
    for index in 0..layout.share {
        let column = index * UNITS + UNIT_POS as usize;
        if column < layout.vectors {
            let mut gradient = (d_scaled[index] - values[index] * Vector::new(along)) * Vector::new(inverse);
            if layout.residual {
                gradient += widen(d_sum.get(row, column));
            }
            d_input.set(row, column, Vector::cast_from(gradient));
        }
    }
}

pub(super) fn forward<R: CubeRuntime>(
    x: Matrix<R>,
    addend: Option<Matrix<R>>,
    norm: &Norm<Gpu<R>>,
) -> [Matrix<R>; 2] {
    let (shape, residual) = ([x.rows(), x.columns()], addend.is_some());
    let weight = Matrix::new(norm.weight.clone()).expect([1, shape[1]], DType::F32);
    // Without a residual, the kernel touches neither the addend nor the sum.
    let addend = addend.unwrap_or_else(|| x.clone()).expect(shape, x.dtype());
    let normed = x.empty_rows(shape[1]);
    let sum = if residual { x.empty_rows(shape[1]) } else { normed.clone() };
    let residual_values = if residual { x.values() } else { 0 };
    let vector = Matrix::vector_size(&[&x, &addend, &weight], &[]);
    // SAFETY: the shapes were just checked.
    unsafe {
        rms_norm_kernel::launch_unchecked(
            x.client(),
            cubes(shape[0]),
            CubeDim::new_1d(UNITS as u32),
            vector,
            x.argument(vector),
            addend.argument_using(vector, residual_values),
            weight.array(),
            sum.argument_using(vector, residual_values),
            normed.argument(vector),
            shape[0],
            norm.epsilon,
            Layout::new(&x, vector, residual),
            x.dtype().into(),
        );
    }
    [if residual { sum } else { x }, normed]
}

pub(super) fn backward<R: CubeRuntime>(
    sum: &Matrix<R>,
    norm: &Norm<Gpu<R>>,
    d_normed: Matrix<R>,
    d_sum: Option<Matrix<R>>,
) -> Matrix<R> {
    let (shape, residual) = ([sum.rows(), sum.columns()], d_sum.is_some());
    let weight = Matrix::new(norm.weight.clone()).expect([1, shape[1]], DType::F32);
    let d_normed = d_normed.expect(shape, sum.dtype());
    let d_sum = d_sum.unwrap_or_else(|| d_normed.clone()).expect(shape, sum.dtype());
    let d_input = sum.empty_rows(shape[1]);
    let vector = Matrix::vector_size(&[sum, &d_normed, &d_sum, &weight], &[]);
    // SAFETY: the shapes were just checked.
    unsafe {
        rms_norm_backward_kernel::launch_unchecked(
            sum.client(),
            cubes(shape[0]),
            CubeDim::new_1d(UNITS as u32),
            vector,
            sum.argument(vector),
            d_normed.argument(vector),
            d_sum.argument_using(vector, if residual { sum.values() } else { 0 }),
            weight.array(),
            d_input.argument(vector),
            shape[0],
            norm.epsilon,
            Layout::new(sum, vector, residual),
            sum.dtype().into(),
        );
    }
    d_input
}
