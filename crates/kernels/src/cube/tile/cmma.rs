//! Tile products by square cooperative matrices.

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::tiling::{PIECE, PIECE_STRIDE};
use super::{Block, Tile, plane_row};

/// `output += left·right`, or `left·rightᵀ` if `transposed` is set.
#[cube]
pub(super) fn multiply<E: Float>(
    left: &Tile<E>,
    right: &Tile<E>,
    first_column: usize,
    result: &mut SharedMemory<f32>,
    output: &mut Block,
    #[comptime] transposed: bool,
) {
    let tiling = comptime!(output.tiling);
    let side = comptime!(tiling.rows);
    let piece = comptime!(if output.width.is_multiple_of(PIECE) { PIECE } else { PIECE / 2 });
    let held = comptime!(piece / 4 * tiling.height());
    let first_row = plane_row(tiling);
    #[unroll]
    for part in 0..comptime!(output.width / piece) {
        sync_cube();
        for square in 0..comptime!(piece / side) {
            let column = first_column + part * piece + square * side;
            let sum = product(left, right, first_row, column, side, transposed);
            let mut place =
                result.slice_mut(first_row * PIECE_STRIDE + square * side, comptime!(tiling.result_len()));
            cmma::store(&mut place, &sum, comptime!(PIECE_STRIDE as u32), MatrixLayout::RowMajor);
        }
        sync_cube();
        #[unroll]
        for index in 0..held {
            let value = result[(first_row + output.row(index)) * PIECE_STRIDE + output.column(index)];
            output.values[part * held + index] += value;
        }
    }
}

/// One square of the product.
#[cube]
fn product<E: Float>(
    left: &Tile<E>,
    right: &Tile<E>,
    row: usize,
    column: usize,
    #[comptime] side: usize,
    #[comptime] transposed: bool,
) -> Matrix<f32> {
    let sum =
        Matrix::<f32>::from_value(MatrixIdent::Accumulator, side, side, side, MatrixLayout::Undefined, 0f32);
    let left_stride = comptime!(left.stride as u32);
    let right_stride = comptime!(right.stride as u32);
    for step in 0..comptime!(left.width / side) {
        let depth = step * side;
        let source = left.at(row, depth);
        let a = Matrix::<E>::from_slice(
            MatrixIdent::A,
            side,
            side,
            side,
            MatrixLayout::RowMajor,
            &source,
            left_stride,
        );
        if transposed {
            let source = right.at(column, depth);
            let b = Matrix::<E>::from_slice(
                MatrixIdent::B,
                side,
                side,
                side,
                MatrixLayout::ColMajor,
                &source,
                right_stride,
            );
            cmma::execute::<E, E, f32, f32>(&a, &b, &sum, &sum);
        } else {
            let source = right.at(depth, column);
            let b = Matrix::<E>::from_slice(
                MatrixIdent::B,
                side,
                side,
                side,
                MatrixLayout::RowMajor,
                &source,
                right_stride,
            );
            cmma::execute::<E, E, f32, f32>(&a, &b, &sum, &sum);
        }
    }
    sum
}
