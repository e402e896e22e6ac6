//! A gated MLP's nonlinearity: a unit for each vector of the output.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::{fast_exp, units, widen};
use super::matrix::{Matrix, Rows};
use crate::Activation;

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

/// An [`Activation`], with its numbers as bits so that it can tell kernels apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    coefficients: [u32; 2],
    limit: Option<u32>,
}

impl Form {
    fn of(activation: Activation) -> Self {
        Self {
            coefficients: activation.coefficients().map(f32::to_bits),
            limit: activation.limit().map(f32::to_bits),
        }
    }

    fn coefficient(self, index: usize) -> f32 {
        f32::from_bits(self.coefficients[index])
    }

    fn bound(self) -> f32 {
        self.limit.map_or(0.0, f32::from_bits)
    }
}

/// A vector of gates if `half` is 0, and of values if it is 1, as they are stored.
#[cube]
fn read<E: Float, N: Size>(
    gate_up: &Rows<Vector<E, N>>,
    row: usize,
    column: usize,
    #[comptime] half: usize,
    #[comptime] vectors: usize,
    #[comptime] form: Form,
) -> Vector<f32, N> {
    let size = N::value();
    let pairs = comptime!(size / 2);
    let mut values = Vector::<f32, N>::new(0f32);
    if comptime!(form.limit.is_none()) {
        values = widen(gate_up.get(row, half * vectors + column));
    } else if comptime!(size == 1) {
        values = widen(gate_up.get(row, 2 * column + half));
    } else {
        let first = widen(gate_up.get(row, 2 * column));
        let second = widen(gate_up.get(row, 2 * column + 1));
        #[unroll]
        for index in 0..pairs {
            values[index] = first[2 * index + half];
            values[pairs + index] = second[2 * index + half];
        }
    }
    values
}

/// The gates if `half` is 0, and the values if it is 1, as they are multiplied.
#[cube]
fn clamped<N: Size>(
    stored: Vector<f32, N>,
    #[comptime] half: usize,
    #[comptime] form: Form,
) -> Vector<f32, N> {
    let mut values = stored;
    if comptime!(form.limit.is_some()) {
        let limit = f32::new(comptime!(form.bound()));
        #[unroll]
        for index in 0..stored.size() {
            // Unlike `min`, this keeps a NaN.
            let below = select(stored[index] > limit, limit, stored[index]);
            if comptime!(half == 0) {
                values[index] = below;
            } else {
                values[index] = select(below < -limit, -limit, below) + 1.0;
            }
        }
    }
    values
}

/// `a + times·b·gate²`. Once, and times the gate, it is what the sigmoid takes; three times, the derivative of that.
#[cube]
fn steepness<N: Size>(
    gate: Vector<f32, N>,
    #[comptime] times: u32,
    #[comptime] form: Form,
) -> Vector<f32, N> {
    let mut result = Vector::<f32, N>::new(f32::new(comptime!(form.coefficient(0))));
    if comptime!(form.coefficients[1] != 0) {
        result += gate * gate * Vector::new(f32::new(comptime!(times as f32 * form.coefficient(1))));
    }
    result
}

#[cube(launch_unchecked)]
fn glu_kernel<E: Float, N: Size>(
    gate_up: &Rows<Vector<E, N>>,
    output: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] form: Form,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < rows {
        let gate = clamped(read::<E, N>(gate_up, row, column, 0usize, vectors, form), 0usize, form);
        let up = clamped(read::<E, N>(gate_up, row, column, 1usize, vectors, form), 1usize, form);
        output.set(row, column, Vector::cast_from(gate * sigmoid(gate * steepness(gate, 1u32, form)) * up));
    }
}

/// `d_input` may be `gate_up`, which is marked as written so that NVRTC does not take them to differ.
#[cube(launch_unchecked)]
fn glu_backward_kernel<E: Float, N: Size>(
    gate_up: &mut Rows<Vector<E, N>>,
    d_output: &Rows<Vector<E, N>>,
    d_input: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] vectors: usize,
    #[comptime] form: Form,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    let size = N::value();
    let pairs = comptime!(size / 2);
    if row < rows {
        let stored_gate = read::<E, N>(gate_up, row, column, 0usize, vectors, form);
        let stored_up = read::<E, N>(gate_up, row, column, 1usize, vectors, form);
        let gate = clamped(stored_gate, 0usize, form);
        let upstream = widen(d_output.get(row, column));
        let open = sigmoid(gate * steepness(gate, 1u32, form));
        let passed = gate * open;
        let derivative = open + passed * (Vector::new(1f32) - open) * steepness(gate, 3u32, form);
        let mut d_gate = upstream * clamped(stored_up, 1usize, form) * derivative;
        let mut d_up = upstream * passed;
        if comptime!(form.limit.is_none()) {
            d_input.set(row, column, Vector::cast_from(d_gate));
            d_input.set(row, vectors + column, Vector::cast_from(d_up));
        } else {
            let limit = f32::new(comptime!(form.bound()));
            #[unroll]
            for index in 0..size {
                d_gate[index] = select(stored_gate[index] > limit, 0f32, d_gate[index]);
                d_up[index] = select(max(stored_up[index], -stored_up[index]) > limit, 0f32, d_up[index]);
            }
            let mut first = d_gate;
            let mut second = d_up;
            #[unroll]
            for index in 0..pairs {
                first[2 * index] = d_gate[index];
                first[2 * index + 1] = d_up[index];
                second[2 * index] = d_gate[pairs + index];
                second[2 * index + 1] = d_up[pairs + index];
            }
            d_input.set(row, 2 * column, Vector::cast_from(first));
            d_input.set(row, 2 * column + 1, Vector::cast_from(second));
        }
    }
}

pub(super) fn forward<R: CubeRuntime>(gate_up: &Matrix<R>, activation: Activation) -> Matrix<R> {
    let output = gate_up.empty_rows(gate_up.columns() / 2);
    let vector = Matrix::vector_size(&[gate_up, &output], &[]);
    let vectors = output.columns() / vector;
    let (count, dim) = units(output.rows() * vectors);
    // SAFETY: the output was made half as wide as the input.
    unsafe {
        glu_kernel::launch_unchecked(
            output.client(),
            count,
            dim,
            vector,
            gate_up.argument(vector),
            output.argument(vector),
            output.rows(),
            vectors,
            Form::of(activation),
            output.dtype().into(),
        );
    }
    output
}

/// The gradient takes the place of `gate_up`, a layer's largest matrix, if nothing else holds that.
pub(super) fn backward<R: CubeRuntime>(
    gate_up: Matrix<R>,
    activation: Activation,
    d_output: Matrix<R>,
) -> Matrix<R> {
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
        glu_backward_kernel::launch_unchecked(
            d_input.client(),
            count,
            dim,
            vector,
            input,
            d_output.argument(vector),
            d_input.argument(vector),
            d_input.rows(),
            vectors,
            Form::of(activation),
            d_input.dtype().into(),
        );
    }
    d_input
}
