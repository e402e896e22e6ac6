//! Vector arithmetic on f32 rows.

use std::f32::consts::LOG2_E;

use crate::Activation;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// The first values of a row that may be shorter than a vector, with `fill` after them.
#[inline(always)]
fn load_short<S: Simd>(simd: S, values: &[f32], fill: f32) -> S::Vector {
    if values.len() >= S::LANES {
        return simd.load(values);
    }
    let mut lanes = [fill; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    simd.load(&lanes)
}

#[inline(always)]
fn store_short<S: Simd>(simd: S, vector: S::Vector, values: &mut [f32]) {
    if values.len() >= S::LANES {
        return simd.store(vector, values);
    }
    let mut lanes = [0.0; MAX_LANES];
    simd.store(vector, &mut lanes);
    values.copy_from_slice(&lanes[..values.len()]);
}

/// `e^x` to about one part in ten million. It is exactly 0 below -87.7, and NaN stays NaN.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let rounded = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER));
    let power = rounded - simd.splat(ROUNDER);
    let rest = simd.mul_add(power, simd.splat(-LN_2[1]), simd.mul_add(power, simd.splat(-LN_2[0]), x));
    let mut series = simd.splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    series * simd.low_bits_as_exponent(rounded)
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let one = simd.splat(1.0);
    one / (one + exp(simd, simd.splat(0.0) - x))
}

/// Lambert's continued fraction at a quarter of `x`, and the formula for a double angle twice. Unlike a difference of
/// exponentials, it keeps its precision near zero.
#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let x = simd.min(simd.splat(2.5), simd.max(simd.splat(-2.5), x * simd.splat(0.25)));
    let (square, [mut above, mut below]) = (x * x, [simd.splat(1.0), simd.splat(28.0)]);
    for [upper, lower] in [[378.0, 3150.0], [17_325.0, 62_370.0], [135_135.0, 135_135.0]] {
        above = simd.mul_add(above, square, simd.splat(upper));
        below = simd.mul_add(below, square, simd.splat(lower));
    }
    above = above * x;
    for _ in 0..2 {
        (above, below) = ((above + above) * below, simd.mul_add(above, above, below * below));
    }
    above / below
}

#[inline(always)]
const fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

/// Starts fetching every cache line that `count` bytes from `start` touch.
#[inline(always)]
pub(super) fn prefetch_bytes(start: *const u8, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..start.addr() % 64 + count).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE. A prefetch changes nothing that a program can see, at any address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(offset).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, count);
}

/// Starts fetching one cache line into the nearest cache. A processor drops all but a few dozen of a burst of these, so
/// they belong between the loads of an inner loop.
#[inline(always)]
pub(super) fn prefetch_line<T>(address: *const T) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

impl Isa {
    /// Starts fetching `range` of `values` from memory, as far as it lies inside them. Short pieces of
    /// many rows are a pattern that the processor does not foresee.
    #[inline(always)]
    pub fn prefetch<T>(self, values: &[T], range: std::ops::Range<usize>) {
        if let Some(values) = values.get(range) {
            prefetch_bytes(values.as_ptr().cast(), size_of_val(values));
        }
    }

    pub(crate) fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        dispatch!(self, |simd| {
            let mut sum = simd.splat(0.0);
            for (a, b) in a.chunks(lanes(simd)).zip(b.chunks(lanes(simd))) {
                sum = simd.mul_add(load_short(simd, a, 0.0), load_short(simd, b, 0.0), sum);
            }
            simd.sum(sum)
        })
    }

    pub(crate) fn largest(self, values: &[f32]) -> f32 {
        dispatch!(self, |simd| {
            let mut largest = simd.splat(f32::NEG_INFINITY);
            for values in values.chunks(lanes(simd)) {
                largest = simd.max(load_short(simd, values, f32::NEG_INFINITY), largest);
            }
            let mut each = [f32::NEG_INFINITY; MAX_LANES];
            simd.store(largest, &mut each);
            for half in [8, 4, 2, 1] {
                for lane in 0..half {
                    each[lane] = if each[lane + half] > each[lane] { each[lane + half] } else { each[lane] };
                }
            }
            each[0]
        })
    }

    /// Replaces each value with `e^(value·scale - shift)`, and returns their sum. `scale` is positive.
    pub(crate) fn exp_and_sum(self, values: &mut [f32], scale: f32, shift: f32) -> f32 {
        dispatch!(self, |simd| {
            let mut sum = simd.splat(0.0);
            for values in values.chunks_mut(lanes(simd)) {
                let loaded = load_short(simd, values, f32::NEG_INFINITY);
                let result = exp(simd, simd.mul_add(loaded, simd.splat(scale), simd.splat(-shift)));
                store_short(simd, result, values);
                sum = sum + result;
            }
            simd.sum(sum)
        })
    }

    /// Replaces the gradient of softmax `weights`, whose weighted mean is `mean`, with `scale` times
    /// that of the softmax's input.
    pub(crate) fn softmax_backward(self, weights: &[f32], gradient: &mut [f32], mean: f32, scale: f32) {
        dispatch!(self, |simd| {
            for (weights, gradient) in weights.chunks(lanes(simd)).zip(gradient.chunks_mut(lanes(simd))) {
                let centred = load_short(simd, gradient, 0.0) - simd.splat(mean);
                store_short(simd, load_short(simd, weights, 0.0) * centred * simd.splat(scale), gradient);
            }
        });
    }

    /// `values = values·scale`.
    pub(crate) fn scale(self, values: &mut [f32], scale: f32) {
        dispatch!(self, |simd| values.iter_mut().for_each(
            #[inline(always)]
            |value| *value *= scale
        ));
    }

    /// `sums += values`.
    pub(crate) fn add(self, sums: &mut [f32], values: &[f32]) {
        dispatch!(self, |simd| for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        });
    }

    /// `sums += values·scale`.
    pub(crate) fn add_scaled(self, sums: &mut [f32], values: &[f32], scale: f32) {
        dispatch!(self, |simd| for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value * scale;
        });
    }

    /// `sums += a·b`, element by element.
    pub(crate) fn add_products(self, sums: &mut [f32], a: &[f32], b: &[f32]) {
        dispatch!(self, |simd| for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum += a * b;
        });
    }

    /// `values = values·factors`, element by element.
    pub(crate) fn multiply(self, values: &mut [f32], factors: &[f32]) {
        dispatch!(self, |simd| for (value, factor) in values.iter_mut().zip(factors) {
            *value *= factor;
        });
    }

    /// Adds a weighted sum of `rows`, which are as long as `sums` and padded to whole vectors.
    pub(crate) fn add_rows(self, sums: &mut [f32], rows: &[f32], weights: &[f32]) {
        #[inline(always)]
        fn band<S: Simd, const VECTORS: usize>(
            simd: S,
            sums: &mut [f32],
            rows: &[f32],
            stride: usize,
            weights: &[f32],
        ) {
            let mut totals = [simd.splat(0.0); VECTORS];
            for (row, weight) in weights.iter().enumerate() {
                let row = &rows[row * stride..][..VECTORS * S::LANES];
                for (total, values) in totals.iter_mut().zip(row.chunks_exact(S::LANES)) {
                    *total = simd.mul_add(simd.load(values), simd.splat(*weight), *total);
                }
            }
            for (sums, total) in sums.chunks_mut(S::LANES).zip(totals) {
                store_short(simd, load_short(simd, sums, 0.0) + total, sums);
            }
        }
        let (length, mut start) = (sums.len(), 0);
        let stride = length.next_multiple_of(MAX_LANES);
        dispatch!(self, |simd| while start < length && !weights.is_empty() {
            // Eight independent sums hide the latency of the multiply-add.
            if start + 8 * lanes(simd) <= length {
                band::<_, 8>(simd, &mut sums[start..], &rows[start..], stride, weights);
                start += 8 * lanes(simd);
            } else {
                band::<_, 1>(simd, &mut sums[start..], &rows[start..], stride, weights);
                start += lanes(simd);
            }
        });
    }

    /// `values = silu(values)`.
    pub(crate) fn silu(self, values: &mut [f32]) {
        dispatch!(self, |simd| for values in values.chunks_mut(lanes(simd)) {
            let x = load_short(simd, values, 0.0);
            store_short(simd, x * sigmoid(simd, x), values);
        });
    }

    /// Replaces `gradient`, that of `silu(inputs)`, with that of `inputs`.
    pub(crate) fn silu_backward(self, inputs: &[f32], gradient: &mut [f32]) {
        dispatch!(self, |simd| for (x, gradient) in
            inputs.chunks(lanes(simd)).zip(gradient.chunks_mut(lanes(simd)))
        {
            let x = load_short(simd, x, 0.0);
            let open = sigmoid(simd, x);
            let derivative = simd.mul_add(x * open, simd.splat(1.0) - open, open);
            store_short(simd, load_short(simd, gradient, 0.0) * derivative, gradient);
        });
    }

    /// `out = activation(gate)·up`, for operands that are clamped already.
    pub(crate) fn glu(self, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
        let [a, b] = activation.coefficients();
        dispatch!(self, |simd| {
            let step = lanes(simd);
            for ((gate, up), out) in gate.chunks(step).zip(up.chunks(step)).zip(out.chunks_mut(step)) {
                let x = load_short(simd, gate, 0.0);
                let open = sigmoid(simd, x * simd.mul_add(x * simd.splat(b), x, simd.splat(a)));
                store_short(simd, x * open * load_short(simd, up, 0.0), out);
            }
        });
    }

    /// Replaces `gate` and `up` with their gradients.
    pub(crate) fn glu_backward(
        self,
        activation: Activation,
        gate: &mut [f32],
        up: &mut [f32],
        d_output: &[f32],
    ) {
        let [a, b] = activation.coefficients();
        dispatch!(self, |simd| {
            let step = lanes(simd);
            for ((gate, up), dy) in gate.chunks_mut(step).zip(up.chunks_mut(step)).zip(d_output.chunks(step))
            {
                let (x, dy) = (load_short(simd, gate, 0.0), load_short(simd, dy, 0.0));
                let inner = x * simd.mul_add(x * simd.splat(b), x, simd.splat(a));
                let open = sigmoid(simd, inner);
                // GELU's steepness would magnify the rounding of the difference.
                let closed =
                    if b == 0.0 { simd.splat(1.0) - open } else { sigmoid(simd, simd.splat(0.0) - inner) };
                let (passed, steepness) = (x * open, simd.mul_add(x * simd.splat(3.0 * b), x, simd.splat(a)));
                let derivative = simd.mul_add(passed * steepness, closed, open);
                store_short(simd, dy * load_short(simd, up, 0.0) * derivative, gate);
                store_short(simd, dy * passed, up);
            }
        });
    }

    /// Replaces each value `x` with `cap·tanh(x / cap)`, and writes the derivative of that to `derivatives`.
    pub(crate) fn soft_cap(self, values: &mut [f32], cap: f32, derivatives: &mut [f32]) {
        dispatch!(self, |simd| {
            for (values, out) in values.chunks_mut(lanes(simd)).zip(derivatives.chunks_mut(lanes(simd))) {
                let saturated = tanh(simd, load_short(simd, values, 0.0) * simd.splat(cap.recip()));
                store_short(simd, saturated * simd.splat(cap), values);
                store_short(simd, simd.splat(1.0) - saturated * saturated, out);
            }
        });
    }

    /// `out = table[codes]·scale + offset`, rounded after each step.
    pub fn expand_bytes(self, codes: &[u8], table: &[f32; 256], [scale, offset]: [f32; 2], out: &mut [f32]) {
        assert_eq!(codes.len(), out.len(), "a code for each value");
        dispatch!(self, |simd| {
            // No store can change a copy, so it may stay in registers.
            let table = &{ *table };
            let (codes, last_codes) = codes.split_at(codes.len() / lanes(simd) * lanes(simd));
            let (out, last_out) = out.split_at_mut(codes.len());
            for (codes, out) in codes.chunks_exact(lanes(simd)).zip(out.chunks_exact_mut(lanes(simd))) {
                simd.store(simd.look_up_bytes(codes, table) * simd.splat(scale) + simd.splat(offset), out);
            }
            for (code, out) in last_codes.iter().zip(last_out) {
                *out = table[usize::from(*code)] * scale + offset;
            }
        });
    }

    /// Expands blocks of `BLOCK` four-bit codes, high nibble first, to `levels[code]` times the block's scale.
    pub fn expand_nibbles<const BLOCK: usize>(
        self,
        codes: &[u8],
        levels: &[f32; 16],
        mut scales: impl Iterator<Item = f32>,
        out: &mut [f32],
    ) {
        assert!(codes.len() * 2 == out.len() && out.len().is_multiple_of(BLOCK), "whole blocks");
        const { assert!(BLOCK.is_multiple_of(MAX_LANES)) };
        dispatch!(self, |simd| {
            for (codes, out) in codes.chunks_exact(BLOCK / 2).zip(out.as_chunks_mut::<BLOCK>().0) {
                let scale = simd.splat(scales.next().expect("a scale for each block"));
                for (codes, out) in codes.chunks_exact(lanes(simd) / 2).zip(out.chunks_exact_mut(lanes(simd)))
                {
                    simd.store(simd.look_up_nibbles(codes, levels) * scale, out);
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_cap_is_accurate_near_zero_and_far_beyond_it_and_keeps_nan() {
        for isa in Isa::available() {
            let inputs: Vec<f32> =
                (-2000..2000).map(|x| (x as f32 / 200.0).powi(3)).chain([f32::NAN]).collect();
            let (mut values, mut derivatives) = (inputs.clone(), inputs.clone());
            isa.soft_cap(&mut values, 30.0, &mut derivatives);
            assert!(values.pop().is_some_and(f32::is_nan), "{isa}");
            for (x, value) in inputs.iter().zip(values) {
                let expected = 30.0 * (f64::from(*x) / 30.0).tanh();
                assert!(
                    (f64::from(value) - expected).abs() <= 6e-7 * expected.abs(),
                    "{isa}: {x} gives {value}"
                );
            }
        }
    }

    #[test]
    fn exp_is_accurate_over_its_range_and_keeps_nan() {
        for isa in Isa::available() {
            let inputs: Vec<f32> = (-8700..8800).map(|x| x as f32 / 100.0).collect();
            let mut values = inputs.clone();
            isa.exp_and_sum(&mut values, 1.0, 0.0);
            for (x, value) in inputs.iter().zip(values) {
                assert!(
                    (f64::from(value) / f64::from(*x).exp() - 1.0).abs() < 2e-7,
                    "{isa}: e^{x} = {value}"
                );
            }
            let mut edges = [f32::NEG_INFINITY, -1000.0, 0.0, f32::NAN];
            isa.exp_and_sum(&mut edges, 1.0, 0.0);
            assert!(edges[..3] == [0.0, 0.0, 1.0] && edges[3].is_nan(), "{isa}: {edges:?}");
        }
    }
}
