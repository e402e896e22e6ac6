//! The gradient's norm and the AdamW update, over flat f32 buffers.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::{UNITS, cube_max, cube_sum, cubes, lanes, total, units};
use super::matrix::Matrix;
use crate::AdamW;
use crate::packed_moments::{BLOCK, FIRST_STEPS, MIDDLE, SECOND_STEPS, SMALLEST_SCALE};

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

fn combined<R: CubeRuntime>(settings: &AdamW) -> UpdateLaunch<R> {
    let ([beta1, beta2], [correction1, correction2]) = (settings.betas, settings.bias_corrections());
    UpdateLaunch::new(
        settings.gradient_scale as f32,
        beta1 as f32,
        (1.0 - beta1) as f32,
        beta2 as f32,
        (1.0 - beta2) as f32,
        correction2.sqrt() as f32,
        settings.epsilon as f32,
        (1.0 - settings.learning_rate * settings.weight_decay) as f32,
        (settings.learning_rate / correction1) as f32,
    )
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
    let update = combined(settings);
    let (client, (count, dim)) = (buffers[0].client(), units(length / vector));
    // SAFETY: the four buffers were just checked to be equally long.
    unsafe {
        adamw_kernel::launch_unchecked(
            client, count, dim, vector, parameters, gradients, firsts, seconds, update,
        );
    }
}

/// A cube for each block, and a unit for each word of codes: two parameters.
#[cube(launch_unchecked)]
fn adamw_8bit_kernel(
    parameters: &mut Array<f32>,
    gradients: &mut Array<f32>,
    codes: &mut Array<u32>,
    scales: &mut Array<f32>,
    update: &Update,
    count: usize,
    #[comptime] lanes: usize,
) {
    let block = CUBE_POS;
    if block * BLOCK < count {
        let place = block * UNITS + UNIT_POS as usize;
        let word = codes[place];
        let mut firsts = Array::<f32>::new(2usize);
        let mut seconds = Array::<f32>::new(2usize);
        #[unroll]
        for own in 0..2usize {
            let pair = word >> comptime!(16 * own as u32);
            let index = 2 * place + own;
            firsts[own] = 0f32;
            seconds[own] = 0f32;
            if index < count {
                let signed = (f32::cast_from(pair & 255) - MIDDLE) / FIRST_STEPS;
                let root = f32::cast_from((pair >> 8) & 255) / SECOND_STEPS;
                let gradient = gradients[index] * update.gradient_scale;
                let first = signed * f32::abs(signed) * scales[2 * block] * update.first_kept
                    + gradient * update.first_taken;
                let second = (root * root) * (root * root) * scales[2 * block + 1] * update.second_kept
                    + gradient * gradient * update.second_taken;
                let spread = f32::sqrt(second) / update.root_correction + update.epsilon;
                parameters[index] = parameters[index] * update.decay - first / spread * update.step_size;
                gradients[index] = 0f32;
                firsts[own] = first;
                seconds[own] = second;
            }
        }
        // These wait for the whole cube, so every unit has read the old scales by the time they change.
        let first_scale = cube_max(max(f32::abs(firsts[0]), f32::abs(firsts[1])), lanes);
        let second_scale = cube_max(max(seconds[0], seconds[1]), lanes);
        let mut packed = 0u32;
        #[unroll]
        for own in 0..2usize {
            let size = f32::sqrt(f32::abs(firsts[own]) / max(first_scale, SMALLEST_SCALE)) * FIRST_STEPS;
            let signed = select(firsts[own] < 0f32, MIDDLE - size, MIDDLE + size);
            let root = max(
                f32::sqrt(f32::sqrt(seconds[own] / max(second_scale, SMALLEST_SCALE))) * SECOND_STEPS,
                1f32,
            );
            let pair = u32::cast_from(signed + 0.5f32) | (u32::cast_from(root + 0.5f32) << 8);
            packed |= pair << comptime!(16 * own as u32);
        }
        codes[place] = packed;
        if UNIT_POS == 0 {
            scales[2 * block] = first_scale;
            scales[2 * block + 1] = second_scale;
        }
    }
}

/// Updates the parameters, the gradients, the codes and the scales, in that order, in place.
pub(super) fn update_8bit<R: CubeRuntime>(
    [parameters, gradients, codes, scales]: [Matrix<R>; 4],
    settings: &AdamW,
) {
    const { assert!(BLOCK == 2 * UNITS) };
    let (client, count) = (parameters.client().clone(), parameters.columns());
    let blocks = count.div_ceil(BLOCK);
    let [parameters, gradients] =
        [parameters, gradients].map(|buffer| buffer.expect([1, count], DType::F32).array());
    let (codes, scales) =
        (codes.expect([1, blocks * UNITS], DType::I32), scales.expect([1, 2 * blocks], DType::F32));
    // SAFETY: the lengths were just checked, and the kernel skips cubes and parameters past `count`.
    unsafe {
        adamw_8bit_kernel::launch_unchecked(
            &client,
            cubes(blocks),
            CubeDim::new_1d(UNITS as u32),
            parameters,
            gradients,
            codes.array(),
            scales.array(),
            combined(settings),
            count,
            lanes(&client),
        );
    }
}
