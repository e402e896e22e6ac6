//! Tile products by plain multiply-adds.

use cubecl::prelude::*;

use super::{Block, Tile, plane_row};

/// `output += left·right`, or `left·rightᵀ` if `transposed` is set.
#[cube]
pub(super) fn multiply<E: Float>(
    left: &Tile<E>,
    right: &Tile<E>,
    first_column: usize,
    output: &mut Block,
    #[comptime] transposed: bool,
) {
    let first_row = plane_row(output.tiling);
    for depth in 0..left.width {
        #[unroll]
        for index in 0..output.count {
            let column = first_column + output.column(index);
            let factor = if transposed { right.get(column, depth) } else { right.get(depth, column) };
            let weight = left.get(first_row + output.row(index), depth);
            output.values[index] += f32::cast_from(weight) * f32::cast_from(factor);
        }
    }
}
