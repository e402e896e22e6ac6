//! The forms that a row can be written in: floats, and ggml's blocks.

mod simple;
mod super_blocks;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernels::cpu::Isa;

use crate::feedback::Feedback;
use simple::{Mxfp4, Q5, Q8};
use super_blocks::{Q4K, Q6K};

/// `WEIGHTS` weights that share their scales.
pub(crate) trait Block<const WEIGHTS: usize> {
    /// The scales for these weights.
    fn fit(weights: &[f32; WEIGHTS]) -> Self;
    /// The nearest code to `weight` at place `at`, and the value that it stands for.
    fn round(&self, at: usize, weight: f32) -> (u8, f32);
    fn pack(&self, codes: &[u8; WEIGHTS], out: &mut Vec<u8>);
}

/// Adds the bytes of whole `rows` to `out`, and leaves in `rows` what they decode to.
#[inline(always)]
pub(crate) fn quantize<const WEIGHTS: usize, B: Block<WEIGHTS>>(
    rows: &mut [f32],
    feedback: Option<&Feedback>,
    out: &mut Vec<u8>,
) {
    let mut blocks = Vec::with_capacity(rows.len() / WEIGHTS);
    for weights in rows.as_chunks().0 {
        blocks.push(B::fit(weights));
    }
    if let Some(feedback) = feedback {
        feedback.round(
            rows,
            #[inline(always)]
            |place, weight| blocks[place / WEIGHTS].round(place % WEIGHTS, weight).1,
        );
    }
    for (block, weights) in blocks.iter().zip(rows.as_chunks_mut::<WEIGHTS>().0) {
        let mut codes = [0; WEIGHTS];
        for at in 0..WEIGHTS {
            (codes[at], weights[at]) = block.round(at, weights[at]);
        }
        block.pack(&codes, out);
    }
}

/// The numbers are ggml's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    F32 = 0,
    F16 = 1,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4K = 12,
    Q6K = 14,
    Bf16 = 30,
    Mxfp4 = 39,
}

impl Encoding {
    /// The weights in a block, and its bytes. A row is made of whole blocks.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Mxfp4 => (32, 17),
            Self::Q5_0 => (32, 22),
            Self::Q8_0 => (32, 34),
            Self::Q4K => (256, 144),
            Self::Q6K => (256, 210),
        }
    }

    /// The bits of an f32's fraction that it drops, if it is a narrower float.
    pub fn dropped_bits(self) -> Option<u32> {
        match self {
            Self::F16 => Some(13),
            Self::Bf16 => Some(16),
            _ => None,
        }
    }

    /// Adds the bytes of one or more rows to `out`, and leaves in `row` what they decode to.
    pub fn encode(self, isa: Isa, row: &mut [f32], feedback: Option<&Feedback>, out: &mut Vec<u8>) {
        assert!(row.len().is_multiple_of(self.block().0), "a row is made of whole blocks");
        isa.run(
            #[inline(always)]
            || match self {
                Self::F32 => out.extend_from_slice(bytemuck::cast_slice(row)),
                Self::F16 => halve::<f16>(row, out),
                Self::Bf16 => halve::<bf16>(row, out),
                Self::Mxfp4 => quantize::<32, Mxfp4>(row, feedback, out),
                Self::Q5_0 => quantize::<32, Q5>(row, feedback, out),
                Self::Q8_0 => quantize::<32, Q8>(row, feedback, out),
                Self::Q4K => quantize::<256, Q4K>(row, feedback, out),
                Self::Q6K => quantize::<256, Q6K>(row, feedback, out),
            },
        );
    }
}

#[inline(always)]
fn halve<Half: bytemuck::Pod>(row: &mut [f32], out: &mut Vec<u8>)
where
    [Half]: HalfFloatSliceExt,
{
    let mut halves = vec![Half::zeroed(); row.len()];
    halves.convert_from_f32_slice(row);
    halves.convert_to_f32_slice(row);
    out.extend_from_slice(bytemuck::cast_slice(&halves));
}

/// The value of greatest magnitude, with its sign.
#[inline(always)]
fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak: f32, value| if value.abs() > peak.abs() { *value } else { peak })
}
