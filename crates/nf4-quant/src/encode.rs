//! Floats to NF4. The arithmetic is bitsandbytes', step for step, so that ties fall the same way.

use std::array::from_fn;

use burn::tensor::{DType, TensorData};
use half::{bf16, f16};
use kernels::cpu::Isa;
use rayon::prelude::*;

use crate::matrix::{BLOCK, LEVELS, NESTED_BLOCK, Scales};
use crate::{Error, Nf4Matrix};

/// Stands in for the scale of a block of zeros.
const SMALLEST_SCALE: f32 = 1e-38;

pub(crate) fn refusal(data: &TensorData) -> Error {
    Error::NotAFloatMatrix { dtype: data.dtype.name(), shape: data.shape.to_vec() }
}

pub(crate) fn matrix_dims(data: &TensorData) -> Result<[usize; 2], Error> {
    <[usize; 2]>::try_from(&data.shape[..])
        .ok()
        .filter(|dims| !dims.contains(&0))
        .ok_or_else(|| refusal(data))
}

impl Nf4Matrix {
    /// Quantises a matrix of f32, bf16 or f16, in parallel, with double quantisation.
    pub fn quantize(data: &TensorData) -> Result<Self, Error> {
        let dims = matrix_dims(data)?;
        let widen_bf16 = |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
        let encoded = match data.dtype {
            DType::BF16 => data.as_slice().map(|values| encode(values, widen_bf16)),
            DType::F16 => data.as_slice().map(|values| encode(values, f16::to_f32)),
            _ => data.as_slice().map(|values| encode(values, |value: f32| value)),
        };
        let (codes, scales) = encoded.map_err(|_| refusal(data))?;
        Self::from_encoded(dims, codes, &scales, data.dtype)
    }

    /// Moves each weight to the level above or below it, so that its mean over the draws stays as it is.
    /// `draw` gives a number from 0 to 1 for a weight's place. [`quantize`](Self::quantize) then keeps those levels.
    pub fn round_stochastically(weights: &mut [f32], draw: impl Fn(usize) -> f32 + Sync) {
        weights.par_chunks_mut(BLOCK).enumerate().for_each(|(index, block)| {
            let scale = block.iter().fold(SMALLEST_SCALE, |largest, weight| largest.max(weight.abs()));
            for (place, weight) in (index * BLOCK..).zip(block) {
                let value = *weight / scale;
                let below = LEVELS[1..15].partition_point(|level| *level <= value);
                let (low, high) = (LEVELS[below], LEVELS[below + 1]);
                let goes_up = value >= high || draw(place) * (high - low) < value - low;
                *weight = scale * if goes_up { high } else { low };
            }
        });
    }

    /// Random weights within `bound`, made directly in packed form, for timing a model without its weights.
    pub fn random(dims: [usize; 2], bound: f32, seed: u64) -> Self {
        let (count, mut state) = (dims[0] * dims[1], seed | 1);
        let mut codes = vec![0; count.div_ceil(2)];
        for bytes in codes.chunks_mut(8) {
            // Marsaglia's xorshift.
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            bytes.copy_from_slice(&state.to_le_bytes()[..bytes.len()]);
        }
        let scales: Vec<f32> =
            codes.iter().step_by(BLOCK / 2).map(|byte| bound * (1.0 - f32::from(*byte) / 1024.0)).collect();
        Self { dims, codes, scales: nest(&scales), original: DType::BF16 }
    }

    /// Checks each block's largest magnitude, and quantises those in turn.
    pub(crate) fn from_encoded(
        dims: [usize; 2],
        codes: Vec<u8>,
        scales: &[f32],
        original: DType,
    ) -> Result<Self, Error> {
        if let Some(block) = scales.iter().position(|scale| !scale.is_finite()) {
            return Err(Error::NotFinite { index: block * BLOCK });
        }
        Ok(Self { dims, codes, scales: nest(scales), original })
    }
}

/// The codes, and each block's largest magnitude.
fn encode<T: Copy + Sync>(values: &[T], widen: impl Fn(T) -> f32 + Sync) -> (Vec<u8>, Vec<f32>) {
    const TASK_BLOCKS: usize = 256;
    let (mut codes, mut scales) =
        (vec![0; values.len().div_ceil(2)], vec![0.0; values.len().div_ceil(BLOCK)]);
    let isa = Isa::current();
    let tasks = (
        values.par_chunks(TASK_BLOCKS * BLOCK),
        codes.par_chunks_mut(TASK_BLOCKS * BLOCK / 2),
        scales.par_chunks_mut(TASK_BLOCKS),
    );
    tasks.into_par_iter().for_each(|(values, codes, scales)| {
        isa.run(
            #[inline(always)]
            || {
                for ((values, codes), scale) in
                    values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK / 2)).zip(scales)
                {
                    let mut block = [0.0; BLOCK];
                    for (wide, value) in block.iter_mut().zip(values) {
                        *wide = widen(*value);
                    }
                    *scale = encode_block(block, values.len() == BLOCK, codes);
                }
            },
        );
    });
    (codes, scales)
}

#[inline(always)]
fn encode_block(mut block: [f32; BLOCK], is_whole: bool, codes: &mut [u8]) -> f32 {
    // Magnitudes order as their bits do, and that way a NaN wins instead of vanishing.
    let largest = f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let divisor = largest.max(SMALLEST_SCALE);
    let reciprocal = 1.0 / divisor;
    for value in &mut block {
        *value = if is_whole { *value * reciprocal } else { *value / divisor };
    }
    let mut levels = [0u32; BLOCK];
    for pair in LEVELS.windows(2) {
        let midpoint = (pair[0] + pair[1]) / 2.0;
        for (level, value) in levels.iter_mut().zip(&block) {
            *level += u32::from(*value > midpoint);
        }
    }
    for (code, [high, low]) in codes.iter_mut().zip(levels.as_chunks().0) {
        *code = (high << 4 | low) as u8;
    }
    largest
}

/// Quantises the scales themselves to eight bits, around their mean.
fn nest(scales: &[f32]) -> Scales {
    let offset = (scales.iter().map(|scale| f64::from(*scale)).sum::<f64>() / scales.len() as f64) as f32;
    let levels = nested_levels();
    let midpoints: [f32; 255] = from_fn(|level| (levels[level] + levels[level + 1]) / 2.0);
    let mut codes = vec![0; scales.len()];
    let blocks = scales.par_chunks(NESTED_BLOCK).zip(codes.par_chunks_mut(NESTED_BLOCK));
    let encode = |(scales, codes): (&[f32], &mut [u8])| {
        let largest = scales.iter().fold(0f32, |largest, scale| largest.max((scale - offset).abs()));
        for (code, scale) in codes.iter_mut().zip(scales) {
            let value = (scale - offset) / largest.max(SMALLEST_SCALE);
            *code = midpoints.partition_point(|midpoint| *midpoint < value) as u8;
        }
        largest
    };
    let scales = blocks.map(encode).collect();
    Scales::Nested { codes, levels: Box::new(levels), scales, offset }
}

/// The "dynamic" 8-bit type (Dettmers, 2015): seven decades, each split evenly and twice as finely
/// as the one below, with both signs, a zero and a one.
fn nested_levels() -> [f32; 256] {
    let mut levels = vec![0.0, 1.0];
    for decade in 0..7 {
        let steps = 1 << decade;
        for step in 0..steps {
            let level = 10f64.powi(decade - 6) * (0.1 + 0.9 * (f64::from(step) + 0.5) / f64::from(steps));
            levels.extend([level as f32, -level as f32]);
        }
    }
    levels.sort_by(f32::total_cmp);
    from_fn(|index| levels[index])
}
