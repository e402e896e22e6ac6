//! The gradient's norm and the AdamW update, over flat f32 buffers.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::{UNITS, cube_sum, cubes, lanes, total, units};
use super::matrix::Matrix;
use crate::AdamW;

/// The most cubes that share a sum. A second launch adds up their results in a fixed order.
const PARTIAL_SUMS: usize = 1024;

#[cube(launch_unchecked)]
fn sum_kernel<N: Size>(
    values: &Array<Vector<f32, N>>,
    sums: &mut Array<f32>,
    #[comptime] squared: bool,
    #[comptime] lanes: usize,
) {
    let mut sum = Vector::<f32, N>::new(0f32);
    for index in range_stepped(ABSOLUTE_POS, values.len(), CUBE_COUNT * UNITS) {
        let mut value = values[index];
        if squared {
            value *= value;
        }
        sum += value;
    }
    let result = cube_sum(total(sum), lanes);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = result;
    }
}

fn sum<R: CubeRuntime>(values: &Matrix<R>, parts: usize, squared: bool) -> Matrix<R> {
    let (client, sums) = (values.client(), values.empty([1, parts], DType::F32));
    let (dim, vector) = (CubeDim::new_1d(UNITS as u32), Matrix::vector_size(&[values], &[]));
    // SAFETY: the kernel reads up to the array's length, and each cube has a place in `sums`.
    unsafe {
        let (values, sums) = (values.array(), sums.array());
        sum_kernel::launch_unchecked(client, cubes(parts), dim, vector, values, sums, squared, lanes(client));
    }
    sums
}

pub(super) fn sum_of_squares<R: CubeRuntime>(values: Matrix<R>) -> Matrix<R> {
    let count = values.columns();
    let parts = count.div_ceil(16 * UNITS).clamp(1, PARTIAL_SUMS);
    sum(&sum(&values.expect([1, count], DType::F32), parts, true), 1, false)
}

/// [`AdamW`]'s settings, combined on the host in f64.
#[derive(CubeType, CubeLaunch)]
struct Update {
    gradient_scale: f32,
    first_kept: f32,
    first_taken: f32,
    second_kept: f32,
    second_taken: f32,
    root_correction: f32,
    epsilon: f32,
    decay: f32,
    step_size: f32,
}

#[cube(launch_unchecked)]
fn adamw_kernel<N: Size>(
    parameters: &mut Array<Vector<f32, N>>,
    gradients: &mut Array<Vector<f32, N>>,
    firsts: &mut Array<Vector<f32, N>>,
    seconds: &mut Array<Vector<f32, N>>,
    update: &Update,
) {
    let index = ABSOLUTE_POS;
    if index < parameters.len() {
        let gradient = gradients[index] * Vector::new(update.gradient_scale);
        let first =
            firsts[index] * Vector::new(update.first_kept) + gradient * Vector::new(update.first_taken);
        let second = seconds[index] * Vector::new(update.second_kept)
            + gradient * gradient * Vector::new(update.second_taken);
        let spread = Vector::sqrt(second) / Vector::new(update.root_correction) + Vector::new(update.epsilon);
        parameters[index] =
            parameters[index] * Vector::new(update.decay) - first / spread * Vector::new(update.step_size);
        gradients[index] = Vector::new(0f32);
        firsts[index] = first;
        seconds[index] = second;
    }
}

/// Updates the parameters, the gradients and both moments, in that order, in place.
pub(super) fn update<R: CubeRuntime>(buffers: [&Matrix<R>; 4], settings: &AdamW) {
    let length = buffers[0].columns();
    let vector = Matrix::vector_size(&buffers, &[]);
    let [parameters, gradients, firsts, seconds] =
        buffers.map(|buffer| buffer.clone().expect([1, length], DType::F32).array());
    let ([beta1, beta2], [correction1, correction2]) = (settings.betas, settings.bias_corrections());
    let update = UpdateLaunch::new(
        settings.gradient_scale as f32,
        beta1 as f32,
        (1.0 - beta1) as f32,
        beta2 as f32,
        (1.0 - beta2) as f32,
        correction2.sqrt() as f32,
        settings.epsilon as f32,
        (1.0 - settings.learning_rate * settings.weight_decay) as f32,
        (settings.learning_rate / correction1) as f32,
    );
    let (client, (count, dim)) = (buffers[0].client(), units(length / vector));
    // SAFETY: the four buffers were just checked to be equally long.
    unsafe {
        adamw_kernel::launch_unchecked(
            client, count, dim, vector, parameters, gradients, firsts, seconds, update,
        );
    }
}
