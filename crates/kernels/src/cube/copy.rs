//! Kernels that only move rows, or add them up.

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
            source.argument_using(vector, rows * source.columns()),
            target.argument_using(vector, rows * source.columns()),
            source_row,
            target_row,
            rows,
            vectors,
            scale,
            [source.dtype().into(), target.dtype().into()],
        );
    }
}

/// An f32 row, and its first column in a wider matrix.
pub(super) type Bias<R> = (Matrix<R>, usize);

/// A [`Bias`] in a kernel, where both count vectors.
#[derive(CubeType, CubeLaunch)]
struct PlacedRow<N: Size> {
    values: Array<Vector<f32, N>>,
    start: usize,
}

#[cube(launch_unchecked)]
fn add_up_kernel<E: Float, N: Size>(
    sums: &Rows<Vector<f32, N>>,
    biases: Sequence<PlacedRow<N>>,
    target: &mut Rows<Vector<E, N>>,
    rows: usize,
    vectors: usize,
    #[comptime] has_sums: bool,
    #[comptime] keeps: bool,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let mut value = Vector::<f32, N>::new(0f32);
        if has_sums {
            value += sums.get(row, column);
        }
        #[unroll]
        for index in 0..biases.len() {
            let bias = biases.index(index);
            if bias.start <= column && column < bias.start + bias.values.len() {
                value += bias.values[column - bias.start];
            }
        }
        if keeps {
            value += widen(target.get(row, column));
        }
        target.set(row, column, Vector::cast_from(value));
    }
}

/// Sets `target` to the f32 `sums` plus `biases`, plus what it holds if it `keeps` that, and rounds only then.
pub(super) fn add_up<R: CubeRuntime>(
    sums: Option<&Matrix<R>>,
    biases: &[Bias<R>],
    keeps: bool,
    target: &Matrix<R>,
) {
    let fitting = |(bias, start): &Bias<R>| {
        assert!(bias.dtype() == DType::F32 && start + bias.columns() <= target.columns());
        Matrix::vector_size(&[target, bias], &[*start])
    };
    let given = sums.map(|sums| sums.clone().expect([target.rows(), target.columns()], DType::F32));
    let stand_in = biases.first().map(|(bias, _)| bias);
    let first = given.as_ref().or(stand_in).expect("there is something to add");
    let vector = biases.iter().map(fitting).fold(Matrix::vector_size(&[target, first], &[]), usize::min);
    let mut arguments = SequenceArg::new();
    for (bias, start) in biases {
        arguments.push(PlacedRowLaunch::new(bias.array(), start / vector));
    }
    let vectors = target.columns() / vector;
    let (count, dim) = units(target.rows() * vectors);
    // SAFETY: the shapes were just checked, and a stand-in for the sums is not read.
    unsafe {
        add_up_kernel::launch_unchecked(
            target.client(),
            count,
            dim,
            vector,
            first.argument(vector),
            arguments,
            target.argument(vector),
            target.rows(),
            vectors,
            sums.is_some(),
            keeps,
            target.dtype().into(),
        );
    }
}
