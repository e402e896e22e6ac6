//! Kernels that only move rows, or add a constant to them.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::{units, widen};
use super::matrix::{Matrix, Rows};

#[cube(launch_unchecked)]
fn copy_rows_kernel<I: Float, O: Float, N: Size>(
    source: &Rows<Vector<I, N>>,
    target: &mut Rows<Vector<O, N>>,
    source_row: usize,
    target_row: usize,
    rows: usize,
    vectors: usize,
    scale: f32,
    #[define(I, O)] _dtypes: [StorageType; 2],
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let value = widen(source.get(source_row + row, column)) * Vector::new(scale);
        target.set(target_row + row, column, Vector::cast_from(value));
    }
}

/// Copies `rows` rows, times `scale`, between matrices of any float types. Each comes with its first row.
pub(super) fn copy_rows<R: CubeRuntime>(
    (source, source_row): (&Matrix<R>, usize),
    (target, target_row): (&Matrix<R>, usize),
    rows: usize,
    scale: f32,
) {
    assert!(source_row + rows <= source.rows() && target_row + rows <= target.rows());
    assert_eq!(source.columns(), target.columns());
    let vector = Matrix::vector_size(&[source, target], &[]);
    let vectors = source.columns() / vector;
    let (count, dim) = units(rows * vectors);
    // SAFETY: both ranges of rows were just checked.
    unsafe {
        copy_rows_kernel::launch_unchecked(
            source.client(),
            count,
            dim,
            vector,
            source.argument(vector),
            target.argument(vector),
            source_row,
            target_row,
            rows,
            vectors,
            scale,
            [source.dtype().into(), target.dtype().into()],
        );
    }
}

#[cube(launch_unchecked)]
fn add_bias_kernel<E: Float, N: Size>(
    bias: &Array<Vector<f32, N>>,
    target: &mut Rows<Vector<E, N>>,
    first_column: usize,
    rows: usize,
    vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let value = widen(target.get(row, first_column + column)) + bias[column];
        target.set(row, first_column + column, Vector::cast_from(value));
    }
}

/// Adds an f32 row to every row of `target`, from `first_column` on.
pub(super) fn add_bias<R: CubeRuntime>(bias: &Matrix<R>, target: &Matrix<R>, first_column: usize) {
    assert!(bias.dtype() == DType::F32 && first_column + bias.columns() <= target.columns());
    let vector = Matrix::vector_size(&[target, bias], &[first_column]);
    let vectors = bias.columns() / vector;
    let (count, dim) = units(target.rows() * vectors);
    // SAFETY: the range of columns was just checked.
    unsafe {
        add_bias_kernel::launch_unchecked(
            target.client(),
            count,
            dim,
            vector,
            bias.array(),
            target.argument(vector),
            first_column / vector,
            target.rows(),
            vectors,
            target.dtype().into(),
        );
    }
}
