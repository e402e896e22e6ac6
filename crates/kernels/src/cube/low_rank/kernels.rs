//! The adapters' products. They are bound by memory, so each reads its wide matrix once, applies
//! dropout on the way, and is split along its sum to give every multiprocessor work.

use cubecl::prelude::*;

use super::factor::{Factor, load_factor, pick};
use crate::cube::grid::widen;
use crate::cube::matrix::Rows;
use crate::cube::tile::{Block, Multiplier, Tile, Tiling, get_vector, plane, plane_row, set_vector};

/// The ranks that one product takes.
pub(super) const RANKS: usize = 16;
/// The columns of a tile that is read from the wide matrix.
pub(super) const READ_COLUMNS: usize = 128;
/// The columns of a tile that is written to the wide matrix.
pub(super) const WRITE_COLUMNS: usize = 64;

/// The tokens of a tile in [`low_rank_gradient_kernel`].
pub(super) fn gradient_tokens(tiling: &Tiling) -> usize {
    128 / tiling.element
}

/// Fills `tile` with the factor's columns of `wide`, masked. Rows past the end repeat the last.
#[cube]
fn load_wide<E: Float, N: Size>(
    tile: &mut Tile<E>,
    wide: &Rows<Vector<E, N>>,
    factor: &Factor,
    first_row: usize,
    rows: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
    #[comptime] dropout: bool,
) {
    let size = N::value();
    let vectors = comptime!(tile.width / size);
    let count = comptime!(tile.rows * vectors);
    let unroll = comptime!(tiling.unrolls(count));
    #[unroll(unroll)]
    for step in 0..comptime!(count / tiling.units()) {
        let index = step * comptime!(tiling.units()) + UNIT_POS as usize;
        let row = min(first_row + index / vectors, rows - 1);
        // Columns past the end repeat the last too. They meet zeros, or are never written.
        let column = min(first_column + index % vectors * size, factor.width - size);
        let mut vector = wide.get(row, (factor.wide_start + column) / size);
        if dropout {
            let mut masked = widen(vector);
            #[unroll]
            for element in 0..size {
                masked[element] *= factor.mask(row, column + element);
            }
            vector = Vector::cast_from(masked);
        }
        set_vector(tile, index / vectors, index % vectors, vector);
    }
}

/// `parts[split] = scale·mask(wide)·factorᵀ`, over the split's `span` columns.
#[cube(launch_unchecked)]
pub(super) fn low_rank_down_kernel<E: Float, N: Size>(
    wide: &Rows<Vector<E, N>>,
    flat: &Array<f32>,
    factors: Sequence<Factor>,
    parts: &mut Rows<f32>,
    rows: usize,
    span: usize,
    #[comptime] tiling: Tiling,
    #[comptime] dropout: bool,
    #[define(E)] _dtype: StorageType,
) {
    let factor = pick(&factors, CUBE_POS_X as usize % factors.len());
    let first_rank = CUBE_POS_X as usize / factors.len() * RANKS;
    let split = CUBE_POS_Y as usize;
    let first_row = CUBE_POS_Z as usize * comptime!(tiling.cube_rows());
    if first_rank >= factor.rank {
        terminate!();
    }
    let mut multiplier = Multiplier::<E>::new(RANKS, tiling);
    let mut inputs = Tile::<E>::new(comptime!(tiling.cube_rows()), READ_COLUMNS, tiling);
    let mut weights = Tile::<E>::new(RANKS, READ_COLUMNS, tiling);
    let mut sums = Block::zeros(RANKS, tiling);
    for column in range_stepped(split * span, min((split + 1) * span, factor.width), READ_COLUMNS) {
        sync_cube();
        load_wide(&mut inputs, wide, &factor, first_row, rows, column, tiling, dropout);
        load_factor(&mut weights, flat, &factor, first_rank, factor.wide_start + column, tiling);
        sync_cube();
        multiplier.dots(&inputs, &weights, &mut sums);
    }
    #[unroll]
    for index in 0..sums.count {
        let row = first_row + plane_row(tiling) + sums.row(index);
        let rank = first_rank + sums.column(index);
        if row < rows && rank < factor.rank {
            parts.set(split * rows + row, factor.narrow_start + rank, sums.values[index] * factor.scale);
        }
    }
}

/// Adds up the splits of [`low_rank_down_kernel`].
#[cube(launch_unchecked)]
pub(super) fn low_rank_down_sum_kernel<E: Float>(
    parts: &Array<f32>,
    narrow: &mut Array<E>,
    splits: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < narrow.len() {
        let mut sum = 0f32;
        for split in 0..splits {
            sum += parts[split * narrow.len() + ABSOLUTE_POS];
        }
        narrow[ABSOLUTE_POS] = E::cast_from(sum);
    }
}

/// `wide = Σ mask(narrow·factor)`, over every factor that has columns in the cube's tile.
#[cube(launch_unchecked)]
pub(super) fn low_rank_up_kernel<E: Float, N: Size>(
    narrow: &Rows<E>,
    flat: &Array<f32>,
    factors: Sequence<Factor>,
    wide: &mut Rows<Vector<E, N>>,
    rows: usize,
    columns: usize,
    #[comptime] tiling: Tiling,
    #[comptime] dropout: bool,
    #[define(E)] _dtype: StorageType,
) {
    let first_column = CUBE_POS_X as usize * WRITE_COLUMNS;
    let first_row = CUBE_POS_Y as usize * comptime!(tiling.cube_rows());
    let own_row = first_row + plane_row(tiling);
    let mut multiplier = Multiplier::<E>::new(RANKS, tiling);
    let mut weights = Tile::<E>::new(RANKS, WRITE_COLUMNS, tiling);
    let mut sums = Block::zeros(WRITE_COLUMNS, tiling);
    for place in 0..factors.len() {
        let factor = pick(&factors, place);
        if first_column < factor.wide_start + factor.width && factor.wide_start < first_column + WRITE_COLUMNS
        {
            let mut product = Block::zeros(WRITE_COLUMNS, tiling);
            for first_rank in range_stepped(0usize, factor.rank, RANKS) {
                let mut inputs = Block::zeros(RANKS, tiling);
                #[unroll]
                for index in 0..inputs.count {
                    // Ranks past the end repeat the last, and meet zeros.
                    let rank = min(first_rank + inputs.column(index), factor.rank - 1);
                    let row = min(own_row + inputs.row(index), rows - 1);
                    inputs.values[index] = f32::cast_from(narrow.get(row, factor.narrow_start + rank));
                }
                sync_cube();
                load_factor(&mut weights, flat, &factor, first_rank, first_column, tiling);
                sync_cube();
                multiplier.mix(&inputs, &weights, 0usize, &mut product);
            }
            #[unroll]
            for index in 0..sums.count {
                let mut value = product.values[index];
                if dropout {
                    let column = first_column + product.column(index) - factor.wide_start;
                    value *= factor.mask(own_row + product.row(index), column);
                }
                sums.values[index] += value;
            }
        }
    }
    let mut term = Tile::<E>::new(comptime!(tiling.cube_rows()), WRITE_COLUMNS, tiling);
    term.put(&sums, plane_row(tiling));
    sync_cube();
    let size = N::value();
    let vectors = comptime!(WRITE_COLUMNS / size);
    let count = comptime!(tiling.cube_rows() * vectors);
    let steps = comptime!(count / tiling.units());
    let unroll = comptime!(tiling.unrolls(count));
    #[unroll(unroll)]
    for step in 0..steps {
        let index = step * comptime!(tiling.units()) + UNIT_POS as usize;
        let row = first_row + index / vectors;
        let column = first_column / size + index % vectors;
        if row < rows && column < columns / size {
            wide.set(row, column, get_vector::<E, N>(&term, index / vectors, index % vectors));
        }
    }
}

/// `parts[split, factor] = narrowᵀ·mask(wide)`, over the split's `span` tokens. Each plane takes the
/// same ranks and its own columns.
#[cube(launch_unchecked)]
pub(super) fn low_rank_gradient_kernel<E: Float, N: Size>(
    narrow: &Rows<E>,
    wide: &Rows<Vector<E, N>>,
    factors: Sequence<Factor>,
    parts: &mut Rows<f32>,
    rows: usize,
    span: usize,
    #[comptime] tiling: Tiling,
    #[comptime] dropout: bool,
    #[define(E)] _dtype: StorageType,
) {
    let place = CUBE_POS_X as usize % factors.len();
    let factor = pick(&factors, place);
    let first_rank = CUBE_POS_X as usize / factors.len() * tiling.rows;
    let first_column = CUBE_POS_Y as usize * READ_COLUMNS;
    let split = CUBE_POS_Z as usize;
    if first_rank >= factor.rank || first_column >= factor.width {
        terminate!();
    }
    let tokens = comptime!(gradient_tokens(&tiling));
    let share = comptime!(READ_COLUMNS / tiling.planes);
    let mut multiplier = Multiplier::<E>::new(tokens, tiling);
    let mut inputs = Tile::<E>::new(tokens, READ_COLUMNS, tiling);
    let mut transposed = Tile::<E>::new(tiling.rows, tokens, tiling);
    let mut sums = Block::zeros(share, tiling);
    for first_row in range_stepped(split * span, min((split + 1) * span, rows), tokens) {
        sync_cube();
        #[unroll]
        for step in 0..comptime!(tokens * tiling.rows / tiling.units()) {
            let index = step * comptime!(tiling.units()) + UNIT_POS as usize;
            let row = first_row + index / tiling.rows;
            let rank = min(first_rank + index % tiling.rows, factor.rank - 1);
            let value = narrow.get(min(row, rows - 1), factor.narrow_start + rank);
            transposed.set(index % tiling.rows, index / tiling.rows, select(row < rows, value, E::new(0.0)));
        }
        load_wide(&mut inputs, wide, &factor, first_row, rows, first_column, tiling, dropout);
        sync_cube();
        let mut weights = Block::zeros(tokens, tiling);
        #[unroll]
        for index in 0..weights.count {
            let weight = transposed.get(weights.row(index), weights.column(index));
            weights.values[index] = f32::cast_from(weight);
        }
        multiplier.mix(&weights, &inputs, plane(tiling) * share, &mut sums);
    }
    #[unroll]
    for index in 0..sums.count {
        let rank = first_rank + sums.row(index);
        let column = first_column + plane(tiling) * share + sums.column(index);
        if rank < factor.rank && column < factor.width {
            parts.set(split * factors.len() + place, rank * factor.width + column, sums.values[index]);
        }
    }
}

/// Adds the splits of [`low_rank_gradient_kernel`] to the flat buffer of gradients.
#[cube(launch_unchecked)]
pub(super) fn low_rank_gradient_sum_kernel(
    parts: &Rows<f32>,
    factors: Sequence<Factor>,
    gradients: &mut Array<f32>,
    splits: usize,
) {
    #[unroll]
    for place in 0..factors.len() {
        let factor = factors.index(place);
        if ABSOLUTE_POS < factor.rank * factor.width {
            let mut sum = 0f32;
            for split in 0..splits {
                sum += parts.get(split * factors.len() + place, ABSOLUTE_POS);
            }
            gradients[factor.offset + ABSOLUTE_POS] += sum;
        }
    }
}
