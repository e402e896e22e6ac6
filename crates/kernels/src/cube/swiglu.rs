//! SwiGLU: a unit for each vector of the output.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::{fast_exp, units, widen};
use super::matrix::{Matrix, Rows};

#[cube]
pub(super) fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let mut result = x;
    #[unroll]
    for index in 0..x.size() {
        // The bound keeps the exponential finite.
        result[index] = 1.0 / (1.0 + fast_exp(min(-x[index], 80.0f32)));
    }
    result
}

#[cube(launch_unchecked)]
fn swiglu_kernel<E: Float, N: Size>(
    gate_up: &Rows<Vector<E, N>>,
    output: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let gate = widen(gate_up.get(row, column));
        let up = widen(gate_up.get(row, vectors + column));
        output.set(row, column, Vector::cast_from(gate * sigmoid(gate) * up));
    }
}

/// `d_input` may be `gate_up`, which is marked as written so that NVRTC does not take them to differ.
#[cube(launch_unchecked)]
fn swiglu_backward_kernel<E: Float, N: Size>(
    gate_up: &mut Rows<Vector<E, N>>,
    d_output: &Rows<Vector<E, N>>,
    d_input: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let gate = widen(gate_up.get(row, column));
        let up = widen(gate_up.get(row, vectors + column));
        let upstream = widen(d_output.get(row, column));
        let open = sigmoid(gate);
        let silu = gate * open;
        let derivative = open + silu * (Vector::new(1f32) - open);
        d_input.set(row, column, Vector::cast_from(upstream * up * derivative));
        d_input.set(row, vectors + column, Vector::cast_from(upstream * silu));
    }
}

pub(super) fn forward<R: CubeRuntime>(gate_up: &Matrix<R>) -> Matrix<R> {
    let output = gate_up.empty_rows(gate_up.columns() / 2);
    let vector = Matrix::vector_size(&[gate_up, &output], &[]);
    let vectors = output.columns() / vector;
    let (count, dim) = units(output.rows() * vectors);
    // SAFETY: the output was made half as wide as the input.
    unsafe {
        swiglu_kernel::launch_unchecked(
            output.client(),
            count,
            dim,
            vector,
            gate_up.argument(vector),
            output.argument(vector),
            output.rows(),
            vectors,
            output.dtype().into(),
        );
    }
    output
}

/// The gradient takes the place of `gate_up`, a layer's largest matrix, if nothing else holds that.
pub(super) fn backward<R: CubeRuntime>(gate_up: Matrix<R>, d_output: Matrix<R>) -> Matrix<R> {
    let columns = gate_up.columns();
    let d_output = d_output.expect([gate_up.rows(), columns / 2], gate_up.dtype());
    let vector = Matrix::vector_size(&[&gate_up, &d_output], &[]);
    let input = gate_up.argument(vector);
    // Letting go of it lets the pool hand out its buffer. That is sound only in the same layout, and
    // only in CUDA: Vulkan's and Metal's compilers take a kernel's buffers to be distinct.
    let may_overwrite = gate_up.is_plain() && R::name(gate_up.client()) == "cuda";
    let _held = (!may_overwrite).then_some(gate_up);
    let d_input = d_output.empty_rows(columns);
    let vectors = d_output.columns() / vector;
    let (count, dim) = units(d_output.rows() * vectors);
    // SAFETY: the shapes were just checked, and each unit reads its two vectors before it writes them.
    unsafe {
        swiglu_backward_kernel::launch_unchecked(
            d_input.client(),
            count,
            dim,
            vector,
            input,
            d_output.argument(vector),
            d_input.argument(vector),
            d_input.rows(),
            vectors,
            d_input.dtype().into(),
        );
    }
    d_input
}
