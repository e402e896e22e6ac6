//! Blocks of 32 weights, each a code times the block's scale.

use half::f16;
use nf4_quant::Mxfp4Matrix;

use super::{Block, peak};
use crate::arithmetic::ratio;

/// The scale that takes a block's largest weight to the last code.
#[derive(Clone, Copy)]
struct Scale {
    stored: f16,
    step: f32,
    /// What weights are multiplied by to give codes.
    to_code: f32,
}

impl Scale {
    #[inline(always)]
    fn new(largest: f32, last_code: f32) -> Self {
        let stored = f16::from_f32(largest / last_code);
        Self { stored, step: stored.to_f32(), to_code: ratio(1.0, largest / last_code) }
    }
}

/// The scale, then a signed byte for each weight.
pub(super) struct Q8(Scale);

impl Block<32> for Q8 {
    #[inline(always)]
    fn fit(weights: &[f32; 32]) -> Self {
        Self(Scale::new(peak(weights).abs(), 127.0))
    }

    #[inline(always)]
    fn round(&self, _: usize, weight: f32) -> (u8, f32) {
        let code = ((weight * self.0.to_code).round() as i8).max(-127);
        (code.cast_unsigned(), self.0.step * f32::from(code))
    }

    #[inline(always)]
    fn pack(&self, codes: &[u8; 32], out: &mut Vec<u8>) {
        out.extend(self.0.stored.to_le_bytes());
        out.extend(codes);
    }
}

/// The scale, each code's fifth bit, then their low halves: weight `i` shares a byte with `i + 16`.
/// A code is stored with 16 added.
pub(super) struct Q5(Scale);

impl Block<32> for Q5 {
    #[inline(always)]
    fn fit(weights: &[f32; 32]) -> Self {
        Self(Scale::new(peak(weights), -16.0))
    }

    #[inline(always)]
    fn round(&self, _: usize, weight: f32) -> (u8, f32) {
        let code = ((weight * self.0.to_code + 16.5) as u8).min(31);
        (code, self.0.step * (f32::from(code) - 16.0))
    }

    #[inline(always)]
    fn pack(&self, codes: &[u8; 32], out: &mut Vec<u8>) {
        out.extend(self.0.stored.to_le_bytes());
        out.extend(codes.iter().rev().fold(0, |bits, code| bits << 1 | u32::from(code >> 4)).to_le_bytes());
        out.extend((0..16).map(|at| codes[at] & 15 | codes[at + 16] << 4));
    }
}

/// The scale's exponent, then the codes as [`Q5`] has their low halves. Weights that were MXFP4 come back exactly.
pub(super) struct Mxfp4(u8);

impl Block<32> for Mxfp4 {
    /// The least power of two that leaves the largest weight within the last level, which is 6.
    #[inline(always)]
    fn fit(weights: &[f32; 32]) -> Self {
        Self(((peak(weights).abs() / 6.0).to_bits().div_ceil(1 << 23) as u8).max(1))
    }

    #[inline(always)]
    fn round(&self, _: usize, weight: f32) -> (u8, f32) {
        let (levels, scale) = (Mxfp4Matrix::LEVELS, f32::from_bits(u32::from(self.0) << 23));
        let size =
            levels[..8].windows(2).filter(|pair| weight.abs() > scale * (pair[0] + pair[1]) / 2.0).count();
        let code = size + if weight < 0.0 { 8 } else { 0 };
        (code as u8, scale * levels[code])
    }

    #[inline(always)]
    fn pack(&self, codes: &[u8; 32], out: &mut Vec<u8>) {
        out.push(self.0);
        out.extend((0..16).map(|at| codes[at] | codes[at + 16] << 4));
    }
}
