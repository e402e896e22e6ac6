//! Flash attention: a cube for each head and run of queries, with an online softmax in registers.

use cubecl::prelude::*;

use super::tile_sizes::TileSizes;
use super::work::Queries;
use crate::cube::grid::{LOWEST, fast_exp, lanes_max, lanes_sum};
use crate::cube::matrix::Rows;
use crate::cube::tile::{Block, Multiplier, Run, Tile, load, plane_row, slot_row, store};

/// Hides the keys that come after each query, or before its window. `first_key` is the position of the first column.
#[cube]
pub(super) fn mask(scores: &mut Block, queries: &Queries, first_key: usize, #[comptime] sizes: TileSizes) {
    if first_key + sizes.columns > queries.position + 1 {
        let position = queries.position + plane_row(sizes.tiling);
        #[unroll]
        for index in 0..scores.count {
            let seen = first_key + scores.column(index) <= position + scores.row(index);
            scores.values[index] = select(seen, scores.values[index], f32::new(LOWEST));
        }
    }
    let window = comptime!(sizes.heads.window.unwrap_or(0));
    if comptime!(window > 0) {
        let position = queries.position + plane_row(sizes.tiling);
        #[unroll]
        for index in 0..scores.count {
            let seen = position + scores.row(index) < first_key + scores.column(index) + window;
            scores.values[index] = select(seen, scores.values[index], f32::new(LOWEST));
        }
    }
}

/// Each row of `kv` holds its key heads from `key_column` on, and then its value heads.
#[cube(launch_unchecked)]
pub(super) fn attend_kernel<E: Float, N: Size>(
    qkv: &Rows<Vector<E, N>>,
    kv: &Rows<Vector<E, N>>,
    list: &Array<u32>,
    output: &mut Rows<Vector<E, N>>,
    log_sum_exp: &mut Rows<f32>,
    key_column: usize,
    #[comptime] sizes: TileSizes,
    #[define(E)] _dtype: StorageType,
) {
    let tiling = comptime!(sizes.tiling);
    let size = comptime!(sizes.heads.size);
    let height = comptime!(tiling.height());
    let scale = comptime!(sizes.heads.score_scale());
    let head = CUBE_POS_X as usize;
    let queries = Queries::read(list, CUBE_POS_Y as usize);
    let key_column = key_column + head / comptime!(sizes.heads.group()) * size;

    let mut multiplier = Multiplier::<E>::new(sizes.columns, tiling);
    let mut own = Tile::<E>::new(comptime!(tiling.cube_rows()), sizes.width, tiling);
    let mut keys = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    let mut values = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    load(&mut own, qkv, &Run::rows(queries.first, queries.first + queries.count), head * size, size);

    let mut mixed = Block::zeros(sizes.width, tiling);
    let mut peaks = Array::<f32>::new(height);
    let mut sums = Array::<f32>::new(height);
    #[unroll]
    for slot in 0..height {
        // Far above a hidden score, so that a tile wholly before the window gets no weight.
        peaks[slot] = f32::new(comptime!(LOWEST * 1e-10));
        sums[slot] = 0f32;
    }
    for first_key in range_stepped(queries.first_seen(sizes), queries.position + queries.count, sizes.columns)
    {
        let run = queries.keys(first_key);
        sync_cube();
        load(&mut keys, kv, &run, key_column, size);
        load(&mut values, kv, &run, key_column + comptime!(sizes.heads.key_width()), size);
        sync_cube();
        let mut scores = Block::zeros(sizes.columns, tiling);
        multiplier.dots(&own, &keys, &mut scores);
        mask(&mut scores, &queries, first_key, sizes);

        let mut raised = Array::<f32>::new(height);
        let mut decays = Array::<f32>::new(height);
        #[unroll]
        for slot in 0..height {
            raised[slot] = f32::new(LOWEST);
        }
        #[unroll]
        for index in 0..scores.count {
            let slot = scores.slot(index);
            raised[slot] = max(raised[slot], scores.values[index]);
        }
        #[unroll]
        for slot in 0..height {
            let peak = max(peaks[slot], lanes_max(raised[slot], 4usize) * scale);
            let decay = fast_exp(peaks[slot] - peak);
            decays[slot] = decay;
            peaks[slot] = peak;
            sums[slot] *= decay;
        }
        #[unroll]
        for index in 0..scores.count {
            let slot = scores.slot(index);
            let weight = fast_exp(scores.values[index] * scale - peaks[slot]);
            scores.values[index] = weight;
            sums[slot] += weight;
        }
        #[unroll]
        for index in 0..mixed.count {
            let decay = decays[mixed.slot(index)];
            mixed.values[index] *= decay;
        }
        multiplier.mix(&scores, &values, 0usize, &mut mixed);
    }

    #[unroll]
    for slot in 0..height {
        let sum = lanes_sum(sums[slot], 4usize);
        let row = plane_row(tiling) + slot_row(slot, tiling);
        if row < queries.count && UNIT_POS.is_multiple_of(4) {
            log_sum_exp.set(queries.first + row, head, peaks[slot] + f32::ln(sum));
        }
        sums[slot] = 1.0 / sum;
    }
    #[unroll]
    for index in 0..mixed.count {
        let share = sums[mixed.slot(index)];
        mixed.values[index] *= share;
    }
    // The queries' tile is free now, and turns scattered registers into whole rows.
    sync_cube();
    own.put(&mixed, plane_row(tiling));
    sync_cube();
    store(&own, output, queries.first, queries.count, head * size, size);
}
