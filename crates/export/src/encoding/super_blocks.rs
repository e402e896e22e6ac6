//! ggml's "K" types: 256 weights in groups, whose own scales are quantised in turn.
//!
//! A group's scale is searched for. Each candidate gives codes, a weighted least-squares fit gives the
//! best scale for those codes, and the least error wins. The candidates and the weighting are those of
//! `llama-quantize` without an importance matrix, so that the files are as good as its own.

use half::f16;

use super::{Block, peak};
use crate::arithmetic::{ratio, sum};

/// The nearest code from `low` to `high`.
#[inline(always)]
fn nearest(value: f32, low: f32, high: f32) -> f32 {
    value.round_ties_even().max(low).min(high)
}

/// `scale·code + floor`, for codes from 0 to 15.
#[derive(Clone, Copy, Default)]
struct Line {
    scale: f32,
    /// Never above zero.
    floor: f32,
}

#[inline(always)]
fn fit_line(group: &[f32; 32]) -> Line {
    let (lowest, highest) = group.iter().fold((0f32, group[0]), |(low, high), x| (low.min(*x), high.max(*x)));
    let typical = (sum([group], |[x]| x * x) / 32.0).sqrt();
    let weights = group.map(|x| typical + x.abs());
    let (total, total_x) = (sum([&weights], |[w]| w), sum([&weights, group], |[w, x]| w * x));
    let mut codes = [0.0; 32];
    let (mut best, mut least) = (Line { scale: (highest - lowest) / 15.0, floor: lowest }, 0.0);

    // The first round only scores the plain line through both ends.
    for round in 0..22u8 {
        let steps = if round == 0 { 15.0 } else { 13.9 + 0.1 * f32::from(round) };
        let to_code = ratio(steps, highest - best.floor);
        for (code, x) in codes.iter_mut().zip(group) {
            *code = nearest((x - best.floor) * to_code, 0.0, 15.0);
        }
        let (rows, mut line) = ([&weights[..], &codes, group], best);
        if round > 0 {
            let (by_code, squares) = (sum(rows, |[w, c, _]| w * c), sum(rows, |[w, c, _]| w * c * c));
            let (products, spread) = (sum(rows, |[w, c, x]| w * c * x), total * squares - by_code * by_code);
            if spread <= 0.0 {
                continue;
            }
            line = match (squares * total_x - by_code * products) / spread {
                floor if floor > 0.0 => Line { scale: products / squares, floor: 0.0 },
                floor => Line { scale: (total * products - total_x * by_code) / spread, floor },
            };
        }
        let error = sum(rows, |[w, c, x]| w * (line.scale * c + line.floor - x).powi(2));
        if round == 0 || error < least {
            (best, least) = (line, error);
        }
    }
    best
}

/// Eight numbers as six bits each, and the f16 unit of those.
#[inline(always)]
fn six_bits(values: [f32; 8]) -> ([u8; 8], f16) {
    let largest = values.into_iter().fold(0.0, f32::max);
    (
        values.map(|value| nearest(value * ratio(63.0, largest), 0.0, 63.0) as u8),
        f16::from_f32(largest / 63.0),
    )
}

/// The units of the scales and of the floors, twelve bytes of those, then four bits for each weight.
pub(super) struct Q4K {
    /// The groups' scales, and how far their floors lie below zero: six bits each, and their unit.
    stored: [([u8; 8], f16); 2],
    lines: [Line; 8],
}

impl Block<256> for Q4K {
    #[inline(always)]
    fn fit(weights: &[f32; 256]) -> Self {
        let mut lines = [Line::default(); 8];
        for (line, group) in lines.iter_mut().zip(weights.as_chunks().0) {
            *line = fit_line(group);
        }
        let stored = [six_bits(lines.map(|line| line.scale)), six_bits(lines.map(|line| -line.floor))];
        let [scales, depths] = stored.map(|(six, unit)| six.map(|own| unit.to_f32() * f32::from(own)));
        Self {
            stored,
            lines: std::array::from_fn(|group| Line { scale: scales[group], floor: -depths[group] }),
        }
    }

    #[inline(always)]
    fn round(&self, at: usize, weight: f32) -> (u8, f32) {
        let Line { scale, floor } = self.lines[at / 32];
        let level = nearest(ratio(weight - floor, scale), 0.0, 15.0);
        (level as u8, scale * level + floor)
    }

    #[inline(always)]
    fn pack(&self, codes: &[u8; 256], out: &mut Vec<u8>) {
        let [(scales, scale_unit), (depths, depth_unit)] = self.stored;
        out.extend([scale_unit, depth_unit].map(f16::to_le_bytes).as_flattened());
        // The last four of each kind keep their top two bits above the first four.
        for six in [scales, depths] {
            out.extend((0..4).map(|at| six[at] | six[at + 4] >> 4 << 6));
        }
        out.extend((4..8).map(|at| scales[at] & 15 | depths[at] << 4));
        for pair in codes.chunks(64) {
            out.extend((0..32).map(|at| pair[at] | pair[at + 32] << 4));
        }
    }
}

/// The scale for codes from -32 to 31.
#[inline(always)]
fn fit_scale(group: &[f32; 16]) -> f32 {
    let (largest, mut codes) = (peak(group), [0.0; 16]);
    let (mut best, mut most) = (0.0, 0.0);
    for tenths in (0..=0).chain(-9..=9i8) {
        let to_code = ratio(-32.0 - 0.1 * f32::from(tenths), largest);
        for (code, x) in codes.iter_mut().zip(group) {
            *code = nearest(x * to_code, -32.0, 31.0);
        }
        let products = sum([&codes, group], |[c, x]| x * x * x * c);
        let scale = ratio(products, sum([&codes, group], |[c, x]| x * x * c * c));
        // The part of the weighted sum of squares that this scale explains.
        if scale * products > most {
            (best, most) = (scale, scale * products);
        }
    }
    best
}

/// The codes' low four bits, their high two, a signed scale for each group of 16, and the scales' unit.
/// A code is stored with 32 added.
pub(super) struct Q6K {
    scales: [i8; 16],
    unit: f16,
    steps: [f32; 16],
}

impl Block<256> for Q6K {
    #[inline(always)]
    fn fit(weights: &[f32; 256]) -> Self {
        let mut fitted = [0.0; 16];
        for (scale, group) in fitted.iter_mut().zip(weights.as_chunks().0) {
            *scale = fit_scale(group);
        }
        let largest = peak(&fitted);
        let scales = fitted.map(|scale| nearest(scale * ratio(-128.0, largest), -128.0, 127.0) as i8);
        let unit = f16::from_f32(largest / -128.0);
        Self { scales, unit, steps: scales.map(|scale| unit.to_f32() * f32::from(scale)) }
    }

    #[inline(always)]
    fn round(&self, at: usize, weight: f32) -> (u8, f32) {
        let level = nearest(ratio(weight, self.steps[at / 16]), -32.0, 31.0);
        ((level + 32.0) as u8, self.steps[at / 16] * level)
    }

    #[inline(always)]
    fn pack(&self, codes: &[u8; 256], out: &mut Vec<u8>) {
        for half in codes.chunks(128) {
            out.extend((0..64).map(|at| half[at] & 15 | half[at + 64] << 4));
        }
        for half in codes.chunks(128) {
            out.extend(
                (0..32).map(|at| (0..4).fold(0, |byte, part| byte | half[at + 32 * part] >> 4 << (2 * part))),
            );
        }
        out.extend(self.scales.map(i8::cast_unsigned));
        out.extend(self.unit.to_le_bytes());
    }
}
