//! Weighted sums of rows: a unit for each vector of the output, and a cube for each row's gradient.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::grid::{UNITS, cube_sum, cubes, lanes, total, units, widen};
use super::matrix::{Matrix, Rows};
use crate::Blend;

#[cube(launch_unchecked)]
fn blend_kernel<E: Float, N: Size>(
    rows: &Rows<Vector<E, N>>,
    sources: &Array<u32>,
    weights: &Array<f32>,
    output: &mut Rows<Vector<E, N>>,
    tokens: usize,
    #[comptime] vectors: usize,
    #[comptime] per_token: usize,
    #[comptime] weighted: bool,
    #[define(E)] _dtype: StorageType,
) {
    let token = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if token < tokens {
        let mut sum = Vector::<f32, N>::new(0f32);
        #[unroll]
        for choice in 0..per_token {
            let entry = token * per_token + choice;
            let row = widen(rows.get(sources[entry] as usize, column));
            if weighted {
                sum += row * Vector::new(weights[entry]);
            } else {
                sum += row;
            }
        }
        output.set(token, column, Vector::cast_from(sum));
    }
}

#[cube(launch_unchecked)]
fn blend_backward_kernel<E: Float, N: Size>(
    rows: &Rows<Vector<E, N>>,
    sources: &Array<u32>,
    weights: &Array<f32>,
    d_output: &Rows<Vector<E, N>>,
    d_rows: &mut Rows<Vector<E, N>>,
    d_weights: &mut Array<f32>,
    entries: usize,
    #[comptime] vectors: usize,
    #[comptime] per_token: usize,
    #[comptime] lanes: usize,
    #[define(E)] _dtype: StorageType,
) {
    let entry = CUBE_POS;
    if entry >= entries {
        terminate!();
    }
    let row = sources[entry] as usize;
    let mut overlap = 0f32;
    for column in range_stepped(UNIT_POS as usize, vectors, UNITS) {
        let upstream = widen(d_output.get(entry / per_token, column));
        overlap += total(upstream * widen(rows.get(row, column)));
        d_rows.set(row, column, Vector::cast_from(upstream * Vector::new(weights[entry])));
    }
    let whole = cube_sum(overlap, lanes);
    if UNIT_POS == 0 {
        d_weights[entry] = whole;
    }
}

pub(super) fn forward<R: CubeRuntime>(rows: &Matrix<R>, blend: &Blend<Gpu<R>>) -> Matrix<R> {
    assert_eq!(rows.rows(), blend.count(), "the rows to blend");
    let output = rows.empty_bucket([blend.tokens(), rows.columns()], rows.dtype());
    let vector = Matrix::vector_size(&[rows, &output], &[]);
    let (count, dim) = units(output.rows() * output.columns() / vector);
    let sources = Matrix::from_primitive(blend.rows.clone().into_primitive());
    let weights = blend.weights.clone().map_or_else(|| sources.clone(), Matrix::new);
    // SAFETY: a blend names each of its rows once, and there are as many. A stand-in for the weights is not read.
    unsafe {
        blend_kernel::launch_unchecked(
            rows.client(),
            count,
            dim,
            vector,
            rows.argument(vector),
            sources.array(),
            weights.array(),
            output.argument(vector),
            output.rows(),
            output.columns() / vector,
            blend.per_token,
            blend.weights.is_some(),
            rows.dtype().into(),
        );
    }
    output
}

pub(super) fn backward<R: CubeRuntime>(
    rows: &Matrix<R>,
    blend: &Blend<Gpu<R>>,
    d_output: Matrix<R>,
) -> [Matrix<R>; 2] {
    assert_eq!(rows.rows(), blend.count(), "the rows to blend");
    let d_output = d_output.expect([blend.tokens(), rows.columns()], rows.dtype());
    let (d_rows, d_weights) =
        (rows.empty_rows(rows.columns()), rows.empty([blend.tokens(), blend.per_token], DType::F32));
    let vector = Matrix::vector_size(&[rows, &d_output, &d_rows], &[]);
    let (sources, weights) =
        (Matrix::from_primitive(blend.rows.clone().into_primitive()), Matrix::new(blend.all_weights()));
    // SAFETY: a blend names each of its rows once, and the shapes were just checked.
    unsafe {
        blend_backward_kernel::launch_unchecked(
            rows.client(),
            cubes(rows.rows()),
            CubeDim::new_1d(UNITS as u32),
            vector,
            rows.argument(vector),
            sources.array(),
            weights.array(),
            d_output.argument(vector),
            d_rows.argument(vector),
            d_weights.array(),
            rows.rows(),
            rows.columns() / vector,
            blend.per_token,
            lanes(rows.client()),
            rows.dtype().into(),
        );
    }
    [d_rows, d_weights]
}
