//! A sigmoid gate: a cube for each row. Logits come in vectors of `M`, which is 1 if a row has only one.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::glu::sigmoid;
use super::grid::{UNITS, cube_sum, cubes, lanes, total, widen};
use super::matrix::{Matrix, Rows};

#[cube]
fn opening<E: Float, N: Size, M: Size>(
    logits: &Rows<Vector<E, M>>,
    column: usize,
    #[comptime] per_row: bool,
) -> Vector<f32, N> {
    if per_row {
        let open = sigmoid(widen(logits.get(CUBE_POS, 0usize)));
        Vector::<f32, N>::new(open[0usize])
    } else {
        Vector::<f32, N>::cast_from(sigmoid(widen(logits.get(CUBE_POS, column))))
    }
}

#[cube(launch_unchecked)]
fn gate_kernel<E: Float, N: Size, M: Size>(
    x: &Rows<Vector<E, N>>,
    logits: &Rows<Vector<E, M>>,
    output: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] per_row: bool,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    for column in range_stepped(UNIT_POS as usize, vectors, UNITS) {
        let gated = widen(x.get(CUBE_POS, column)) * opening::<E, N, M>(logits, column, per_row);
        output.set(CUBE_POS, column, Vector::cast_from(gated));
    }
}

#[cube(launch_unchecked)]
fn gate_backward_kernel<E: Float, N: Size, M: Size>(
    x: &Rows<Vector<E, N>>,
    logits: &Rows<Vector<E, M>>,
    d_output: &Rows<Vector<E, N>>,
    dx: &mut Rows<Vector<E, N>>,
    d_logits: &mut Rows<Vector<E, M>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] per_row: bool,
    #[comptime] lanes: usize,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let mut sum = 0f32;
    for column in range_stepped(UNIT_POS as usize, vectors, UNITS) {
        let open = opening::<E, N, M>(logits, column, per_row);
        let passed = widen(d_output.get(CUBE_POS, column)) * open;
        let along = passed * widen(x.get(CUBE_POS, column)) * (Vector::new(1f32) - open);
        dx.set(CUBE_POS, column, Vector::cast_from(passed));
        if per_row {
            sum += total(along);
        } else {
            d_logits.set(CUBE_POS, column, Vector::cast_from(along));
        }
    }
    if per_row {
        let whole = cube_sum(sum, lanes);
        if UNIT_POS == 0 {
            d_logits.set(CUBE_POS, 0usize, Vector::cast_from(whole));
        }
    }
}

/// The vector sizes of `wide` matrices and of `logits`, and whether a row has one logit.
fn layout<R: CubeRuntime>(wide: &[&Matrix<R>], logits: &Matrix<R>) -> ([usize; 2], bool) {
    let (x, per_row) = (wide[0], logits.columns() == 1);
    logits.clone().expect([x.rows(), if per_row { 1 } else { x.columns() }], x.dtype());
    let sizes = [Matrix::vector_size(wide, &[]), Matrix::vector_size(&[logits], &[])];
    (if per_row { sizes } else { [sizes[0].min(sizes[1]); 2] }, per_row)
}

pub(super) fn forward<R: CubeRuntime>(x: &Matrix<R>, logits: &Matrix<R>) -> Matrix<R> {
    let (([vector, logit_vector], per_row), output) = (layout(&[x], logits), x.empty_rows(x.columns()));
    // SAFETY: the logits were just checked, and the output has the input's shape.
    unsafe {
        gate_kernel::launch_unchecked(
            x.client(),
            cubes(x.rows()),
            CubeDim::new_1d(UNITS as u32),
            vector,
            logit_vector,
            x.argument(vector),
            logits.argument(logit_vector),
            output.argument(vector),
            x.rows(),
            x.columns() / vector,
            per_row,
            x.dtype().into(),
        );
    }
    output
}

pub(super) fn backward<R: CubeRuntime>(
    x: &Matrix<R>,
    logits: &Matrix<R>,
    d_output: Matrix<R>,
) -> [Matrix<R>; 2] {
    let d_output = d_output.expect([x.rows(), x.columns()], x.dtype());
    let ([vector, logit_vector], per_row) = layout(&[x, &d_output], logits);
    let [dx, d_logits] = [x, logits].map(|input| input.empty_rows(input.columns()));
    // SAFETY: the inputs were just checked, and each gradient has its input's shape.
    unsafe {
        gate_backward_kernel::launch_unchecked(
            x.client(),
            cubes(x.rows()),
            CubeDim::new_1d(UNITS as u32),
            vector,
            logit_vector,
            x.argument(vector),
            logits.argument(logit_vector),
            d_output.argument(vector),
            dx.argument(vector),
            d_logits.argument(logit_vector),
            x.rows(),
            x.columns() / vector,
            per_row,
            lanes(x.client()),
            x.dtype().into(),
        );
    }
    [dx, d_logits]
}
