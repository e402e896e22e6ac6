//! Attention sinks: a unit for each vector of the output.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::cube::grid::{fast_exp, units, widen};
use crate::cube::matrix::{Matrix, Rows};

#[cube(launch_unchecked)]
fn add_sinks_kernel<E: Float, N: Size>(
    mixed: &Rows<Vector<E, N>>,
    totals: &Rows<f32>,
    sinks: &Array<f32>,
    output: &mut Rows<Vector<E, N>>,
    new_totals: &mut Rows<f32>,
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] head_vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let head = column / head_vectors;
        let total = totals.get(row, head);
        let largest = max(total, sinks[head]);
        let own = fast_exp(total - largest);
        let both = own + fast_exp(sinks[head] - largest);
        output.set(row, column, Vector::cast_from(widen(mixed.get(row, column)) * Vector::new(own / both)));
        if column == head * head_vectors {
            new_totals.set(row, head, largest + f32::ln(both));
        }
    }
}

/// The output and its log-denominators, with the sinks counted.
pub(in crate::cube) fn add_sinks<R: CubeRuntime>(
    [mixed, totals]: [Matrix<R>; 2],
    sinks: Matrix<R>,
) -> [Matrix<R>; 2] {
    let (rows, heads) = (mixed.rows(), sinks.columns());
    let (totals, sinks) = (totals.expect([rows, heads], DType::F32), sinks.expect([1, heads], DType::F32));
    assert!(mixed.columns().is_multiple_of(heads), "each head has a sink");
    let (output, new_totals) = (mixed.empty_rows(mixed.columns()), mixed.empty([rows, heads], DType::F32));
    let size = mixed.columns() / heads;
    let vector = Matrix::vector_size(&[&mixed, &output], &[size]);
    let (count, dim) = units(rows * mixed.columns() / vector);
    // SAFETY: the shapes were just checked, and each result has its input's.
    unsafe {
        add_sinks_kernel::launch_unchecked(
            mixed.client(),
            count,
            dim,
            vector,
            mixed.argument(vector),
            totals.argument(1),
            sinks.array(),
            output.argument(vector),
            new_totals.argument(1),
            rows,
            mixed.columns() / vector,
            size / vector,
            mixed.dtype().into(),
        );
    }
    [output, new_totals]
}
