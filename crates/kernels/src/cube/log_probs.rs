//! Log-probabilities in chunks: logits go to the scratch buffer, and become their own gradient there.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::copy::copy_rows;
use super::grid::{LOWEST, UNITS, cube_max, cube_sum, cubes, fast_exp, lanes, widen};
use super::matrix::{Matrix, Rows, bucket};
use super::product::{self, Addends};
use crate::Softening;

/// Enough rows to keep the largest card's tensor cores busy.
const MOST_ROWS: usize = 2048;

/// Probabilities are stored times this, or f16 would round the many small ones to zero.
const GAIN: f32 = 16384.0;

/// `tanh(logits / cap)`, by the same fraction as on the CPU.
#[cube]
fn saturation<N: Size>(logits: Vector<f32, N>, cap: f32) -> Vector<f32, N> {
    let mut result = logits;
    #[unroll]
    for index in 0..logits.size() {
        let quarter = logits[index] / (4.0 * cap);
        let x = select(quarter > 2.5, 2.5f32, select(quarter < -2.5, -2.5f32, quarter));
        let square = x * x;
        let above = x * (135135.0 + square * (17325.0 + square * (378.0 + square)));
        let below = 135135.0 + square * (62370.0 + square * (3150.0 + square * 28.0));
        let half = 2.0 * above * below / (above * above + below * below);
        result[index] = 2.0 * half / (1.0 + half * half);
    }
    result
}

#[cube]
fn softened<N: Size>(
    logits: Vector<f32, N>,
    sharpness: f32,
    cap: f32,
    #[comptime] is_capped: bool,
) -> Vector<f32, N> {
    if is_capped {
        saturation(logits, cap) * Vector::new(cap * sharpness)
    } else {
        logits * Vector::new(sharpness)
    }
}

/// A cube for each row. If `wants_gradient` is set, logits are replaced by `GAIN·(one-hot - softmax)`.
#[cube(launch_unchecked)]
fn log_probs_kernel<E: Float, N: Size>(
    logits: &mut Rows<Vector<E, N>>,
    targets: &Array<i32>,
    values: &mut Array<f32>,
    best: &mut Array<f32>,
    first_row: usize,
    vectors: usize,
    sharpness: f32,
    cap: f32,
    #[comptime] is_capped: bool,
    #[comptime] wants_gradient: bool,
    #[comptime] lanes: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = CUBE_POS;
    let target = targets[first_row + row] as usize;
    let mut largest = f32::new(LOWEST);
    let mut sum = 0f32;
    let mut picked = 0f32;
    for column in range_stepped(UNIT_POS as usize, vectors, UNITS) {
        let logit = softened(widen(logits.get(row, column)), sharpness, cap, is_capped);
        let mut raised = largest;
        #[unroll]
        for index in 0..logit.size() {
            raised = max(raised, logit[index]);
            picked += select(column * logit.size() + index == target, logit[index], 0f32);
        }
        sum *= fast_exp(largest - raised);
        largest = raised;
        #[unroll]
        for index in 0..logit.size() {
            sum += fast_exp(logit[index] - largest);
        }
    }
    let peak = cube_max(largest, lanes);
    let log_total = peak + f32::ln(cube_sum(sum * fast_exp(largest - peak), lanes));
    let value = cube_sum(picked, lanes) - log_total;
    if UNIT_POS == 0 {
        values[first_row + row] = value;
        best[first_row + row] = peak - log_total;
    }
    if wants_gradient {
        for column in range_stepped(UNIT_POS as usize, vectors, UNITS) {
            let logit = softened(widen(logits.get(row, column)), sharpness, cap, is_capped);
            let mut d_logit = logit;
            #[unroll]
            for index in 0..logit.size() {
                let hit = select(column * logit.size() + index == target, 1f32, 0f32);
                d_logit[index] = (hit - fast_exp(logit[index] - log_total)) * GAIN;
            }
            if is_capped {
                let saturated = logit / Vector::new(cap * sharpness);
                d_logit *= Vector::new(1f32) - saturated * saturated;
            }
            logits.set(row, column, Vector::cast_from(d_logit));
        }
    }
}

/// The rows of a chunk, whose logits take at most about a thirty-second of a card's memory.
fn chunk_rows<R: CubeRuntime>(head: &Matrix<R>) -> usize {
    let budget = head.client().properties().memory.max_page_size / 8;
    let rows = (budget / (head.rows() * head.dtype().size()) as u64).clamp(16, MOST_ROWS as u64) as usize;
    1 << rows.ilog2()
}

/// Returns the targets' values and the likeliest tokens', as a row each, and the first's gradients if they are wanted.
pub(super) fn forward<R: CubeRuntime>(
    hidden: &Matrix<R>,
    head: &Matrix<R>,
    targets: Matrix<R>,
    Softening { temperature, cap }: Softening,
    wants_gradient: bool,
) -> ([Matrix<R>; 2], Option<Matrix<R>>) {
    let (client, count, width, dtype) = (hidden.client(), hidden.rows(), hidden.columns(), hidden.dtype());
    let targets = targets.expect([1, count], DType::I32);
    let [values, best] = [(); 2].map(|()| hidden.empty([1, count], DType::F32));
    let gradients = wants_gradient.then(|| hidden.empty([count, width], DType::F32));
    let chunk = chunk_rows(head);
    for first_row in (0..count).step_by(chunk) {
        let rows = chunk.min(count - first_row);
        let padded = |matrix: Matrix<R>| matrix.with_rows(rows).expect("a bucket holds its rows");
        let states = hidden.empty_bucket([rows, width], dtype);
        copy_rows((hidden, first_row), (&states, 0), rows, 1.0);
        let logits = padded(hidden.scratch([bucket(rows), head.rows()], dtype));
        product::forward(&states, head, &Addends::none(), &logits);
        let vector = Matrix::vector_size(&[&logits], &[]);
        // SAFETY: there is a cube for each row of the chunk, which lies within `targets` and the results.
        // Targets are only compared, so one outside the vocabulary reads nothing.
        unsafe {
            log_probs_kernel::launch_unchecked(
                client,
                cubes(rows),
                CubeDim::new_1d(UNITS as u32),
                vector,
                logits.argument(vector),
                targets.array(),
                values.array(),
                best.array(),
                first_row,
                head.rows() / vector,
                1.0 / temperature,
                cap.unwrap_or(1.0),
                cap.is_some(),
                wants_gradient,
                lanes(client),
                dtype.into(),
            );
        }
        if let Some(gradients) = &gradients {
            let raised = hidden.empty_bucket([rows, width], DType::F32);
            product::backward(&logits, head, &Addends::none(), &raised);
            copy_rows((&raised, 0), (gradients, first_row), rows, 1.0 / (GAIN * temperature));
        }
    }
    ([values, best], gradients)
}
