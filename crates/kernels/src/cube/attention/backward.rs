//! Attention's gradient without atomics, so that it is the same on every run: one kernel walks the
//! keys of each query, another the queries of each key, and a third adds up each group of heads.

use cubecl::prelude::*;

use super::forward::mask;
use super::tile_sizes::TileSizes;
use super::work::{Keys, Queries, Reader};
use crate::Heads;
use crate::cube::grid::{LOWEST, fast_exp, lanes_sum, total, widen};
use crate::cube::matrix::Rows;
use crate::cube::tile::{Block, Multiplier, Run, Tile, get_vector, load, plane_row, slot_row, store};

/// Also writes `overlaps`: each output's dot product with its gradient, which the keys' kernel needs.
#[cube(launch_unchecked)]
pub(super) fn attend_backward_queries_kernel<E: Float, N: Size>(
    qkv: &Rows<Vector<E, N>>,
    output: &Rows<Vector<E, N>>,
    d_output: &Rows<Vector<E, N>>,
    log_sum_exp: &Rows<f32>,
    list: &Array<u32>,
    overlaps: &mut Rows<f32>,
    d_qkv: &mut Rows<Vector<E, N>>,
    #[comptime] sizes: TileSizes,
    #[define(E)] _dtype: StorageType,
) {
    let tiling = comptime!(sizes.tiling);
    let size = comptime!(sizes.heads.size);
    let height = comptime!(tiling.height());
    let scale = comptime!(sizes.heads.score_scale());
    let vector = N::value();
    let head = CUBE_POS_X as usize;
    let queries = Queries::read(list, CUBE_POS_Y as usize);
    let key_column = comptime!(sizes.heads.query_width()) + head / comptime!(sizes.heads.group()) * size;

    let mut multiplier = Multiplier::<E>::new(sizes.columns, tiling);
    let mut own = Tile::<E>::new(comptime!(tiling.cube_rows()), sizes.width, tiling);
    let mut upstream = Tile::<E>::new(comptime!(tiling.cube_rows()), sizes.width, tiling);
    let mut keys = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    let mut values = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    let rows = Run::rows(queries.first, queries.first + queries.count);
    load(&mut own, qkv, &rows, head * size, size);
    load(&mut upstream, d_output, &rows, head * size, size);
    sync_cube();

    let mut totals = Array::<f32>::new(height);
    let mut means = Array::<f32>::new(height);
    #[unroll]
    for slot in 0..height {
        let row = plane_row(tiling) + slot_row(slot, tiling);
        let mut overlap = 0f32;
        for column in range_stepped(UNIT_POS as usize % 4, comptime!(size / vector), 4usize) {
            let result = widen(output.get(rows.row(row), head * comptime!(size / vector) + column));
            overlap += total(result * widen(get_vector::<E, N>(&upstream, row, column)));
        }
        let mean = lanes_sum(overlap, 4usize);
        means[slot] = mean;
        // Rows past the run's end see keys that the last row does not, so its total would not bound them.
        totals[slot] = select(row < queries.count, log_sum_exp.get(rows.row(row), head), -f32::new(LOWEST));
        if row < queries.count && UNIT_POS.is_multiple_of(4) {
            overlaps.set(queries.first + row, head, mean);
        }
    }

    let mut gradient = Block::zeros(sizes.width, tiling);
    for first_key in range_stepped(queries.first_seen(sizes), queries.position + queries.count, sizes.columns)
    {
        let run = queries.keys(first_key);
        sync_cube();
        load(&mut keys, qkv, &run, key_column, size);
        load(&mut values, qkv, &run, key_column + comptime!(sizes.heads.key_width()), size);
        sync_cube();
        let mut scores = Block::zeros(sizes.columns, tiling);
        let mut d_scores = Block::zeros(sizes.columns, tiling);
        multiplier.dots(&own, &keys, &mut scores);
        multiplier.dots(&upstream, &values, &mut d_scores);
        mask(&mut scores, &queries, first_key, sizes);
        #[unroll]
        for index in 0..scores.count {
            let slot = scores.slot(index);
            let weight = fast_exp(scores.values[index] * scale - totals[slot]);
            d_scores.values[index] = weight * (d_scores.values[index] - means[slot]) * scale;
        }
        multiplier.mix(&d_scores, &keys, 0usize, &mut gradient);
    }
    sync_cube();
    own.put(&gradient, plane_row(tiling));
    sync_cube();
    store(&own, d_qkv, queries.first, queries.count, head * size, size);
}

/// A cube for each query head, slice of its columns and run of keys, which balances better than one
/// for each key head. A row of `parts` gets every query head's key gradient, then every value gradient.
#[cube(launch_unchecked)]
pub(super) fn attend_backward_keys_kernel<E: Float, N: Size>(
    qkv: &Rows<Vector<E, N>>,
    d_output: &Rows<Vector<E, N>>,
    log_sum_exp: &Rows<f32>,
    overlaps: &Rows<f32>,
    list: &Array<u32>,
    parts: &mut Rows<f32>,
    #[comptime] sizes: TileSizes,
    #[define(E)] _dtype: StorageType,
) {
    let tiling = comptime!(sizes.tiling);
    let size = comptime!(sizes.heads.size);
    let scale = comptime!(sizes.heads.score_scale());
    let slice = comptime!(sizes.slice());
    let window = comptime!(sizes.heads.window.unwrap_or(0));
    let head = CUBE_POS_X as usize / comptime!(sizes.width / slice);
    let first_column = CUBE_POS_X as usize % comptime!(sizes.width / slice) * slice;
    let own = Keys::read(list, CUBE_POS_Y as usize);
    let key_column = comptime!(sizes.heads.query_width()) + head / comptime!(sizes.heads.group()) * size;
    let first_key = own.first + plane_row(tiling);

    let mut multiplier = Multiplier::<E>::new(sizes.columns, tiling);
    let mut keys = Tile::<E>::new(comptime!(tiling.cube_rows()), sizes.width, tiling);
    let mut values = Tile::<E>::new(comptime!(tiling.cube_rows()), sizes.width, tiling);
    let mut queries = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    let mut upstream = Tile::<E>::new(sizes.columns, sizes.width, tiling);
    let mut totals = SharedMemory::<f32>::new(sizes.columns);
    let mut means = SharedMemory::<f32>::new(sizes.columns);
    let rows = Run::rows(own.first, own.end);
    load(&mut keys, qkv, &rows, key_column, size);
    load(&mut values, qkv, &rows, key_column + comptime!(sizes.heads.key_width()), size);

    let mut d_keys = Block::zeros(slice, tiling);
    let mut d_values = Block::zeros(slice, tiling);
    for place in own.first_reader..own.end_reader {
        let reader = Reader::read(list, place);
        // Other spans' rows may lie between a prefix and its reader.
        let reach = max(reader.first, reader.end_key) - reader.end_key + window;
        let mut end = reader.end;
        if comptime!(window > 0) {
            end = min(end, own.end + reach);
        }
        for first_query in range_stepped(reader.first, end, sizes.columns) {
            let run = Run::rows(first_query, reader.end);
            sync_cube();
            load(&mut queries, qkv, &run, head * size, size);
            load(&mut upstream, d_output, &run, head * size, size);
            for column in range_stepped(UNIT_POS as usize, sizes.columns, comptime!(tiling.units())) {
                // An enormous total gives the queries past the end no weight.
                let total = log_sum_exp.get(run.row(column), head);
                totals[column] = select(first_query + column < reader.end, total, -f32::new(LOWEST));
                means[column] = overlaps.get(run.row(column), head);
            }
            sync_cube();
            let mut weights = Block::zeros(sizes.columns, tiling);
            let mut d_scores = Block::zeros(sizes.columns, tiling);
            multiplier.dots(&keys, &queries, &mut weights);
            multiplier.dots(&values, &upstream, &mut d_scores);
            #[unroll]
            for index in 0..weights.count {
                let key = first_key + weights.row(index);
                let column = weights.column(index);
                let mut seen = reader.first_key <= key && key < reader.end_key && key <= first_query + column;
                if comptime!(window > 0) {
                    seen = seen && first_query + column < key + reach;
                }
                let exponent = weights.values[index] * scale - totals[column];
                let weight = fast_exp(select(seen, exponent, f32::new(LOWEST)));
                weights.values[index] = weight;
                d_scores.values[index] = weight * (d_scores.values[index] - means[column]) * scale;
            }
            multiplier.mix(&weights, &upstream, first_column, &mut d_values);
            multiplier.mix(&d_scores, &queries, first_column, &mut d_keys);
        }
    }
    #[unroll]
    for index in 0..d_keys.count {
        let key = first_key + d_keys.row(index);
        let column = first_column + d_keys.column(index);
        if key < own.end && (comptime!(size == sizes.width) || column < size) {
            parts.set(key, head * size + column, d_keys.values[index]);
            parts.set(
                key,
                comptime!(sizes.heads.query_width()) + head * size + column,
                d_values.values[index],
            );
        }
    }
}

/// Adds up the parts of each key and value head.
#[cube(launch_unchecked)]
pub(super) fn attend_backward_groups_kernel<E: Float, N: Size>(
    parts: &Rows<Vector<f32, N>>,
    d_qkv: &mut Rows<Vector<E, N>>,
    rows: usize,
    #[comptime] heads: Heads,
    #[define(E)] _dtype: StorageType,
) {
    let vector = N::value();
    let vectors = comptime!(heads.size / vector);
    let row = ABSOLUTE_POS / comptime!(2 * heads.keys * vectors);
    let column = ABSOLUTE_POS % comptime!(2 * heads.keys * vectors);
    if row < rows {
        let first = column / vectors * comptime!(heads.group() * vectors) + column % vectors;
        let mut sum = Vector::<f32, N>::new(0f32);
        #[unroll]
        for member in 0..comptime!(heads.group()) {
            sum += parts.get(row, first + member * vectors);
        }
        d_qkv.set(row, comptime!(heads.queries * vectors) + column, Vector::cast_from(sum));
    }
}
