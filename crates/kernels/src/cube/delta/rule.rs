//! The delta rule itself, with each memory in registers.
//!
//! What a token writes is a sum down a column of the memory, so `advance` and `retreat` give each column
//! to a few lanes, which walk through a family's chunks and leave the memory and its gradient at each
//! chunk's end. The gradients of queries and keys are sums along rows, which `probe` then finds for all
//! chunks at once. No token's own memory is ever stored.

use cubecl::prelude::*;

use super::Layout;
use super::stages::silu;
use crate::cube::grid::lanes_sum;
use crate::cube::matrix::Rows;

/// A run of tokens. Its memory starts as row `source - 1` of the memories, or empty, and ends as row `target`.
#[derive(CubeType)]
struct Chunk {
    first: usize,
    end: usize,
    source: usize,
    target: usize,
}

#[cube]
impl Chunk {
    fn read(list: &Array<u32>, index: usize) -> Chunk {
        Chunk {
            first: list[4 * index] as usize,
            end: list[4 * index + 1] as usize,
            source: list[4 * index + 2] as usize,
            target: list[4 * index + 3] as usize,
        }
    }
}

/// A unit's part of one line of a memory: every `lanes`th element, from `lane` on.
#[derive(CubeType)]
struct Share {
    /// Units past the last line repeat it, so that they can join the shuffles, and write nothing.
    is_real: bool,
    lane: usize,
    /// Among the lines of all value heads, and then within its own.
    line: usize,
    head: usize,
    own: usize,
    /// The first column of its head's query among the probes.
    query: usize,
}

#[cube]
impl Share {
    fn new(#[comptime] size: usize, #[comptime] layout: Layout) -> Share {
        let unit = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS) as usize;
        let lines = comptime!(layout.heads.values * size);
        let line = min(unit / layout.lanes, comptime!(lines - 1));
        let head = line / size;
        Share {
            is_real: unit / layout.lanes < lines,
            lane: unit % layout.lanes,
            line,
            head,
            own: line % size,
            query: head / comptime!(layout.heads.group()) * layout.heads.key_size,
        }
    }

    /// Reads its part of `size` elements that lie `step` apart in a row. Past their end it has zeros.
    fn load(
        &self,
        matrix: &Rows<f32>,
        row: usize,
        start: usize,
        #[comptime] step: usize,
        #[comptime] size: usize,
        #[comptime] lanes: usize,
    ) -> Array<f32> {
        let mut values = Array::<f32>::new(comptime!(size.div_ceil(lanes)));
        #[unroll]
        for index in 0..comptime!(size.div_ceil(lanes)) {
            let element = index * lanes + self.lane;
            let value = matrix.get(row, start + min(element, comptime!(size - 1)) * step);
            values[index] = select(element < size, value, 0f32);
        }
        values
    }

    #[allow(clippy::too_many_arguments)]
    fn store(
        &self,
        values: &Array<f32>,
        matrix: &mut Rows<f32>,
        row: usize,
        start: usize,
        #[comptime] step: usize,
        #[comptime] size: usize,
        #[comptime] lanes: usize,
    ) {
        #[unroll]
        for index in 0..comptime!(size.div_ceil(lanes)) {
            let element = index * lanes + self.lane;
            if self.is_real && element < size {
                matrix.set(row, start + element * step, values[index]);
            }
        }
    }
}

/// The dot product of two lines that neighbouring lanes share.
#[cube]
fn dot(a: &Array<f32>, b: &Array<f32>, #[comptime] size: usize, #[comptime] lanes: usize) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for index in 0..comptime!(size.div_ceil(lanes)) {
        sum += a[index] * b[index];
    }
    lanes_sum(sum, lanes)
}

/// `line = line·keep + other·weight`.
#[cube]
fn update(
    line: &mut Array<f32>,
    keep: f32,
    other: &Array<f32>,
    weight: f32,
    #[comptime] size: usize,
    #[comptime] lanes: usize,
) {
    #[unroll]
    for index in 0..comptime!(size.div_ceil(lanes)) {
        let value = line[index] * keep + other[index] * weight;
        line[index] = value;
    }
}

/// Replaces `line` with zeros, whatever it held, unless `is_kept`.
#[cube]
fn clear_unless(line: &mut Array<f32>, is_kept: bool, #[comptime] size: usize, #[comptime] lanes: usize) {
    #[unroll]
    for index in 0..comptime!(size.div_ceil(lanes)) {
        let value = select(is_kept, line[index], 0f32);
        line[index] = value;
    }
}

/// Writes what each token reads, and its prediction error: its value, less what the memory had under its key.
#[cube(launch_unchecked)]
pub(super) fn delta_advance_kernel(
    sums: &Rows<f32>,
    probes: &Rows<f32>,
    rates: &Rows<f32>,
    families: &Array<u32>,
    chunks: &Array<u32>,
    memories: &mut Rows<f32>,
    reads: &mut Rows<f32>,
    prediction_errors: &mut Rows<f32>,
    #[comptime] layout: Layout,
) {
    let size = comptime!(layout.heads.key_size);
    let step = comptime!(layout.heads.value_size);
    let lanes = comptime!(layout.lanes);
    let keys = comptime!(layout.key_width());
    let share = Share::new(step, layout);
    let start = share.head * comptime!(size * step) + share.own;
    let family = CUBE_POS_Y as usize;
    for index in families[family] as usize..families[family + 1] as usize {
        let chunk = Chunk::read(chunks, index);
        let mut memory = share.load(memories, max(chunk.source, 1usize) - 1, start, step, size, lanes);
        clear_unless(&mut memory, chunk.source > 0, size, lanes);
        for token in chunk.first..chunk.end {
            let query = share.load(probes, token, share.query, 1usize, size, lanes);
            let key = share.load(probes, token, keys + share.query, 1usize, size, lanes);
            let decay = rates.get(token, layout.heads.values + share.head);
            let prediction_error =
                silu(sums.get(token, 2 * keys + share.line)) - decay * dot(&key, &memory, size, lanes);
            update(&mut memory, decay, &key, prediction_error * rates.get(token, share.head), size, lanes);
            let read = dot(&query, &memory, size, lanes);
            if share.is_real && share.lane == 0 {
                reads.set(token, share.line, read);
                prediction_errors.set(token, share.line, prediction_error);
            }
        }
        share.store(&memory, memories, chunk.target, start, step, size, lanes);
    }
}

/// A row of `found` gets three parts for each column: the gradients of its value, of its head's
/// strength, and of its head's log-decay.
#[cube(launch_unchecked)]
pub(super) fn delta_retreat_kernel(
    sums: &Rows<f32>,
    probes: &Rows<f32>,
    rates: &Rows<f32>,
    families: &Array<u32>,
    chunks: &Array<u32>,
    memories: &Rows<f32>,
    reads: &Rows<f32>,
    prediction_errors: &Rows<f32>,
    d_reads: &Rows<f32>,
    d_memories: &mut Rows<f32>,
    found: &mut Rows<f32>,
    #[comptime] layout: Layout,
) {
    let size = comptime!(layout.heads.key_size);
    let step = comptime!(layout.heads.value_size);
    let lanes = comptime!(layout.lanes);
    let keys = comptime!(layout.key_width());
    let width = comptime!(layout.heads.value_width());
    let share = Share::new(step, layout);
    let start = share.head * comptime!(size * step) + share.own;
    let first_chunk = families[CUBE_POS_Y as usize] as usize;
    let end_chunk = families[CUBE_POS_Y as usize + 1] as usize;
    let mut zeros = Array::<f32>::new(comptime!(size.div_ceil(lanes)));
    #[unroll]
    for index in 0..comptime!(size.div_ceil(lanes)) {
        zeros[index] = 0f32;
    }
    for index in first_chunk..end_chunk {
        share.store(&zeros, d_memories, Chunk::read(chunks, index).target, start, step, size, lanes);
    }

    for index in first_chunk..end_chunk {
        let chunk = Chunk::read(chunks, first_chunk + end_chunk - 1 - index);
        let mut gradient = share.load(d_memories, chunk.target, start, step, size, lanes);
        // The memory's dot product with its gradient, which is the next token's log-decay's gradient.
        // It is carried back a token at a time, and found afresh for each chunk before rounding builds up.
        let mut worth =
            dot(&share.load(memories, chunk.target, start, step, size, lanes), &gradient, size, lanes);
        for count in chunk.first..chunk.end {
            let token = chunk.first + chunk.end - 1 - count;
            let query = share.load(probes, token, share.query, 1usize, size, lanes);
            let key = share.load(probes, token, keys + share.query, 1usize, size, lanes);
            let decay = rates.get(token, layout.heads.values + share.head);
            let d_read = d_reads.get(token, share.line);
            update(&mut gradient, 1f32, &query, d_read, size, lanes);
            let d_written = dot(&key, &gradient, size, lanes);
            let d_value = d_written * rates.get(token, share.head);
            update(&mut gradient, decay, &key, -decay * d_value, size, lanes);
            worth += d_read * reads.get(token, share.line)
                - d_value * silu(sums.get(token, 2 * keys + share.line));
            if share.is_real && share.lane == 0 {
                found.set(token, share.line, d_value);
                found.set(token, width + share.line, d_written * prediction_errors.get(token, share.line));
                found.set(token, 2 * width + share.line, worth);
            }
        }
        if chunk.source > 0 {
            let earlier = share.load(d_memories, chunk.source - 1, start, step, size, lanes);
            update(&mut gradient, 1f32, &earlier, 1f32, size, lanes);
            share.store(&gradient, d_memories, chunk.source - 1, start, step, size, lanes);
        }
    }
}

/// A row of `d_probes` gets each value head's part of its query's gradient, and then of its key's.
#[cube(launch_unchecked)]
pub(super) fn delta_probe_kernel(
    probes: &Rows<f32>,
    rates: &Rows<f32>,
    chunks: &Array<u32>,
    memories: &Rows<f32>,
    d_memories: &Rows<f32>,
    prediction_errors: &Rows<f32>,
    d_reads: &Rows<f32>,
    found: &Rows<f32>,
    d_probes: &mut Rows<f32>,
    #[comptime] layout: Layout,
) {
    let size = comptime!(layout.heads.value_size);
    let lanes = comptime!(layout.lanes);
    let share = Share::new(comptime!(layout.heads.key_size), layout);
    let chunk = Chunk::read(chunks, CUBE_POS_Y as usize);
    let values = share.head * size;
    let key_column = comptime!(layout.key_width()) + share.query + share.own;
    let d_key_column = comptime!(layout.heads.values * layout.heads.key_size) + share.line;
    let writes = share.is_real && share.lane == 0;

    let mut memory =
        share.load(memories, max(chunk.source, 1usize) - 1, share.line * size, 1usize, size, lanes);
    clear_unless(&mut memory, chunk.source > 0, size, lanes);
    for token in chunk.first..chunk.end {
        let decay = rates.get(token, layout.heads.values + share.head);
        let d_key =
            -decay * dot(&memory, &share.load(found, token, values, 1usize, size, lanes), size, lanes);
        let weight = probes.get(token, key_column) * rates.get(token, share.head);
        update(
            &mut memory,
            decay,
            &share.load(prediction_errors, token, values, 1usize, size, lanes),
            weight,
            size,
            lanes,
        );
        let d_query = dot(&memory, &share.load(d_reads, token, values, 1usize, size, lanes), size, lanes);
        if writes {
            d_probes.set(token, share.line, d_query);
            d_probes.set(token, d_key_column, d_key);
        }
    }

    let mut gradient = share.load(d_memories, chunk.target, share.line * size, 1usize, size, lanes);
    for count in chunk.first..chunk.end {
        let token = chunk.first + chunk.end - 1 - count;
        let decay = rates.get(token, layout.heads.values + share.head);
        let query = probes.get(token, share.query + share.own);
        update(
            &mut gradient,
            1f32,
            &share.load(d_reads, token, values, 1usize, size, lanes),
            query,
            size,
            lanes,
        );
        let d_key =
            dot(&gradient, &share.load(prediction_errors, token, values, 1usize, size, lanes), size, lanes);
        let weight = -decay * probes.get(token, key_column);
        update(
            &mut gradient,
            decay,
            &share.load(found, token, values, 1usize, size, lanes),
            weight,
            size,
            lanes,
        );
        if writes {
            let whole = d_probes.get(token, d_key_column) + d_key * rates.get(token, share.head);
            d_probes.set(token, d_key_column, whole);
        }
    }
}
