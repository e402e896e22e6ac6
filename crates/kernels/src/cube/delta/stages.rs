//! What comes before and after the delta rule, and their gradients. Every token is on its own here.

use cubecl::prelude::*;

use super::Layout;
use crate::cube::grid::lanes_sum;
use crate::cube::matrix::Rows;
use crate::delta::LENGTH_EPSILON;

#[cube]
fn sigmoid(x: f32) -> f32 {
    // The bound keeps the exponential finite.
    1.0 / (1.0 + f32::exp(min(-x, 80.0f32)))
}

#[cube]
pub(super) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[cube]
fn silu_derivative(x: f32) -> f32 {
    let open = sigmoid(x);
    open * (1.0 + x * (1.0 - open))
}

/// One head of one token, which a few neighbouring lanes share.
#[derive(CubeType)]
struct Item {
    /// Units past the last item repeat it, so that they can join the shuffles, and write nothing.
    is_real: bool,
    lane: usize,
    token: usize,
    head: usize,
}

#[cube]
impl Item {
    fn new(tokens: usize, #[comptime] heads: usize, #[comptime] lanes: usize) -> Item {
        let index = min(ABSOLUTE_POS / lanes, tokens * heads - 1);
        Item {
            is_real: ABSOLUTE_POS / lanes == index,
            lane: ABSOLUTE_POS % lanes,
            token: index / heads,
            head: index % heads,
        }
    }
}

/// `sources` has an entry for each tap of each token: 0 for nothing, then the rows of `x`, then the
/// rows of `recent`, of which each slot has one fewer than the taps.
#[cube(launch_unchecked)]
pub(super) fn delta_convolve_kernel<E: Float>(
    x: &Rows<E>,
    recent: &Rows<f32>,
    weights: &Rows<f32>,
    sources: &Array<u32>,
    sums: &mut Rows<f32>,
    tokens: usize,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let channels = comptime!(layout.heads.channels());
    let past = comptime!(layout.heads.taps - 1);
    let token = ABSOLUTE_POS / channels;
    let channel = ABSOLUTE_POS % channels;
    if token < tokens {
        let mut sum = 0f32;
        #[unroll]
        for tap in 0..layout.heads.taps {
            let source = sources[token * layout.heads.taps + tap] as usize;
            if source > tokens {
                let row = source - tokens - 1;
                sum += weights.get(tap, channel) * recent.get(row / past, row % past * channels + channel);
            } else if source > 0 {
                sum += weights.get(tap, channel) * f32::cast_from(x.get(source - 1, channel));
            }
        }
        sums.set(token, channel, sum);
    }
}

/// `readers` has where each token's entries start, and then the entries: a reader times the taps, plus its tap.
#[cube(launch_unchecked)]
pub(super) fn delta_convolve_backward_kernel<E: Float>(
    sums: &Rows<f32>,
    d_unscaled: &Rows<f32>,
    found: &Rows<f32>,
    weights: &Rows<f32>,
    readers: &Array<u32>,
    dx: &mut Rows<E>,
    tokens: usize,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let channels = comptime!(layout.heads.channels());
    let probes = comptime!(2 * layout.key_width());
    let token = ABSOLUTE_POS / channels;
    let channel = ABSOLUTE_POS % channels;
    if token < tokens {
        let mut sum = 0f32;
        for place in readers[token] as usize..readers[token + 1] as usize {
            let reader = readers[place] as usize / layout.heads.taps;
            let weight = weights.get(readers[place] as usize % layout.heads.taps, channel)
                * silu_derivative(sums.get(reader, channel));
            if channel < probes {
                sum += weight * d_unscaled.get(reader, channel);
            } else {
                sum += weight * found.get(reader, channel - probes);
            }
        }
        dx.set(token, channel, E::cast_from(sum));
    }
}

/// `spans` has each one's first row, its length and its slot.
#[cube(launch_unchecked)]
pub(super) fn delta_remember_kernel<E: Float>(
    x: &Rows<E>,
    spans: &Array<u32>,
    recent: &mut Rows<f32>,
    count: usize,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let channels = comptime!(layout.heads.channels());
    let past = comptime!(layout.heads.taps - 1);
    let span = ABSOLUTE_POS / channels;
    let channel = ABSOLUTE_POS % channels;
    if span < count {
        let slot = spans[3 * span + 2] as usize;
        #[unroll]
        for row in 0..past {
            let source = spans[3 * span + 1] as usize + row;
            let place = channel + row * channels;
            if source < past {
                let value = recent.get(slot, source * channels + channel);
                recent.set(slot, place, value);
            } else {
                recent.set(
                    slot,
                    place,
                    f32::cast_from(x.get(spans[3 * span] as usize + source - past, channel)),
                );
            }
        }
    }
}

/// The inverse length of a query or a key, and the length that it is given.
#[cube]
fn scaling(sums: &Rows<f32>, item: &Item, #[comptime] layout: Layout) -> (f32, f32) {
    let mut squares = 0f32;
    for index in range_stepped(item.lane, layout.heads.key_size, layout.lanes) {
        let value = silu(sums.get(item.token, item.head * layout.heads.key_size + index));
        squares += value * value;
    }
    let length = select(item.head < layout.heads.keys, f32::new(comptime!(layout.heads.query_scale())), 1f32);
    (1.0 / f32::sqrt(lanes_sum(squares, layout.lanes) + LENGTH_EPSILON), length)
}

#[cube(launch_unchecked)]
pub(super) fn delta_scale_kernel(
    sums: &Rows<f32>,
    probes: &mut Rows<f32>,
    tokens: usize,
    #[comptime] layout: Layout,
) {
    let item = Item::new(tokens, comptime!(2 * layout.heads.keys), layout.lanes);
    let (inverse, length) = scaling(sums, &item, layout);
    if item.is_real {
        for index in range_stepped(item.lane, layout.heads.key_size, layout.lanes) {
            let column = item.head * layout.heads.key_size + index;
            probes.set(item.token, column, silu(sums.get(item.token, column)) * inverse * length);
        }
    }
}

/// The gradient of one element of a query or a key, from the value heads that it serves.
#[cube]
fn served(d_probes: &Rows<f32>, item: &Item, index: usize, #[comptime] layout: Layout) -> f32 {
    let group = comptime!(layout.heads.group());
    let mut sum = 0f32;
    #[unroll]
    for member in 0..group {
        sum += d_probes.get(item.token, (item.head * group + member) * layout.heads.key_size + index);
    }
    sum
}

#[cube(launch_unchecked)]
pub(super) fn delta_scale_backward_kernel(
    sums: &Rows<f32>,
    d_probes: &Rows<f32>,
    d_unscaled: &mut Rows<f32>,
    tokens: usize,
    #[comptime] layout: Layout,
) {
    let item = Item::new(tokens, comptime!(2 * layout.heads.keys), layout.lanes);
    let (inverse, length) = scaling(sums, &item, layout);
    let first = item.head * layout.heads.key_size;
    let mut overlap = 0f32;
    for index in range_stepped(item.lane, layout.heads.key_size, layout.lanes) {
        overlap += served(d_probes, &item, index, layout) * silu(sums.get(item.token, first + index));
    }
    let along = lanes_sum(overlap, layout.lanes) * inverse * inverse;
    if item.is_real {
        for index in range_stepped(item.lane, layout.heads.key_size, layout.lanes) {
            let across =
                served(d_probes, &item, index, layout) - along * silu(sums.get(item.token, first + index));
            d_unscaled.set(item.token, first + index, across * inverse * length);
        }
    }
}

/// A row of `rates` gets each value head's strength, and then each one's decay.
#[cube(launch_unchecked)]
pub(super) fn delta_rates_kernel<E: Float>(
    x: &Rows<E>,
    decay_rates: &Array<f32>,
    decay_biases: &Array<f32>,
    rates: &mut Rows<f32>,
    tokens: usize,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let heads = comptime!(layout.heads.values);
    let token = ABSOLUTE_POS / heads;
    let head = ABSOLUTE_POS % heads;
    if token < tokens {
        let column = comptime!(layout.heads.width() - 2 * heads) + head;
        let step = f32::cast_from(x.get(token, column + heads)) + decay_biases[head];
        let softplus = max(step, 0f32) + f32::ln(1.0 + f32::exp(-f32::abs(step)));
        rates.set(token, head, sigmoid(f32::cast_from(x.get(token, column))));
        rates.set(token, heads + head, f32::exp(-decay_rates[head] * softplus));
    }
}

#[cube(launch_unchecked)]
pub(super) fn delta_rates_backward_kernel<E: Float>(
    x: &Rows<E>,
    decay_rates: &Array<f32>,
    decay_biases: &Array<f32>,
    found: &Rows<f32>,
    dx: &mut Rows<E>,
    tokens: usize,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let heads = comptime!(layout.heads.values);
    let width = comptime!(layout.heads.value_width());
    let item = Item::new(tokens, heads, layout.lanes);
    let mut by_strength = 0f32;
    let mut by_decay = 0f32;
    for index in range_stepped(item.lane, layout.heads.value_size, layout.lanes) {
        by_strength += found.get(item.token, width + item.head * layout.heads.value_size + index);
        by_decay += found.get(item.token, 2 * width + item.head * layout.heads.value_size + index);
    }
    let d_strength = lanes_sum(by_strength, layout.lanes);
    let d_log_decay = lanes_sum(by_decay, layout.lanes);
    if item.is_real && item.lane == 0 {
        let column = comptime!(layout.heads.width() - 2 * heads) + item.head;
        let strength = sigmoid(f32::cast_from(x.get(item.token, column)));
        let step = f32::cast_from(x.get(item.token, column + heads)) + decay_biases[item.head];
        dx.set(item.token, column, E::cast_from(d_strength * strength * (1.0 - strength)));
        dx.set(
            item.token,
            column + heads,
            E::cast_from(-d_log_decay * decay_rates[item.head] * sigmoid(step)),
        );
    }
}

#[cube]
fn inverse_rms(reads: &Rows<f32>, item: &Item, epsilon: f32, #[comptime] layout: Layout) -> f32 {
    let mut squares = 0f32;
    for index in range_stepped(item.lane, layout.heads.value_size, layout.lanes) {
        let read = reads.get(item.token, item.head * layout.heads.value_size + index);
        squares += read * read;
    }
    1.0 / f32::sqrt(lanes_sum(squares, layout.lanes) / comptime!(layout.heads.value_size as f32) + epsilon)
}

#[cube(launch_unchecked)]
pub(super) fn delta_gate_kernel<E: Float>(
    x: &Rows<E>,
    reads: &Rows<f32>,
    weight: &Array<f32>,
    output: &mut Rows<E>,
    tokens: usize,
    epsilon: f32,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let item = Item::new(tokens, layout.heads.values, layout.lanes);
    let inverse = inverse_rms(reads, &item, epsilon, layout);
    if item.is_real {
        for index in range_stepped(item.lane, layout.heads.value_size, layout.lanes) {
            let column = item.head * layout.heads.value_size + index;
            let gate = silu(f32::cast_from(x.get(item.token, comptime!(layout.heads.channels()) + column)));
            output.set(
                item.token,
                column,
                E::cast_from(reads.get(item.token, column) * inverse * weight[index] * gate),
            );
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn delta_gate_backward_kernel<E: Float>(
    x: &Rows<E>,
    reads: &Rows<f32>,
    weight: &Array<f32>,
    d_output: &Rows<E>,
    d_reads: &mut Rows<f32>,
    dx: &mut Rows<E>,
    tokens: usize,
    epsilon: f32,
    #[comptime] layout: Layout,
    #[define(E)] _dtype: StorageType,
) {
    let size = comptime!(layout.heads.value_size);
    let gates = comptime!(layout.heads.channels());
    let item = Item::new(tokens, layout.heads.values, layout.lanes);
    let inverse = inverse_rms(reads, &item, epsilon, layout);
    let mut overlap = 0f32;
    for index in range_stepped(item.lane, size, layout.lanes) {
        let column = item.head * size + index;
        let upstream = f32::cast_from(d_output.get(item.token, column)) * weight[index];
        overlap += upstream
            * silu(f32::cast_from(x.get(item.token, gates + column)))
            * reads.get(item.token, column);
    }
    let along = lanes_sum(overlap, layout.lanes) * inverse * inverse / comptime!(size as f32);
    if item.is_real {
        for index in range_stepped(item.lane, size, layout.lanes) {
            let column = item.head * size + index;
            let upstream = f32::cast_from(d_output.get(item.token, column)) * weight[index];
            let gate = f32::cast_from(x.get(item.token, gates + column));
            let read = reads.get(item.token, column);
            d_reads.set(item.token, column, (upstream * silu(gate) - read * along) * inverse);
            dx.set(
                item.token,
                gates + column,
                E::cast_from(upstream * read * inverse * silu_derivative(gate)),
            );
        }
    }
}
