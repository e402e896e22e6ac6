//! Stochastic rounding, for weights that start on the grid that they are rounded to.
//!
//! Rounding those to the nearest takes back every change of less than half a step. Rounding up or down
//! with odds that follow the distance keeps the change on average, which is what a product sums.

use crate::arithmetic::sum;

/// Random bits that depend only on a weight's place, so that an export can be repeated.
#[inline(always)]
pub(crate) fn noise(place: usize) -> u32 {
    // The factor is about 2³² over the golden ratio.
    let mix = |bits: u32| (bits ^ bits >> 15).wrapping_mul(0x9e37_79b1);
    mix(mix(mix(place as u32)))
}

/// Whether a row has changed, but by less than a step of the floats that lack `dropped_bits`.
#[inline(always)]
pub(crate) fn is_slight(adapted: &[f32], frozen: &[f32], dropped_bits: u32) -> bool {
    let step = f32::EPSILON * (1 << dropped_bits) as f32;
    let change = sum([adapted, frozen], |[adapted, frozen]| (adapted - frozen) * (adapted - frozen));
    change > 0.0 && change < step * step * sum([frozen], |[frozen]| frozen * frozen)
}

/// Rounds row `index` to those floats.
#[inline(always)]
pub(crate) fn round_floats(row: &mut [f32], index: usize, dropped_bits: u32) {
    for (place, value) in (index * row.len()..).zip(row) {
        let raised = value.to_bits() + (noise(place) >> (32 - dropped_bits));
        *value = f32::from_bits(raised >> dropped_bits << dropped_bits);
    }
}
