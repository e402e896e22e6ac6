//! Products in 16-bit integers, for bf16 activations on processors that cannot multiply bf16.
//!
//! The depth is cut into pieces. Each row's piece is scaled to a length under 2¹⁵ and each column's to one under 2¹⁶, so by
//! Cauchy–Schwarz no sum passes 2³¹. The sums are exact, so any order gives the same bits: [`tile`] and [`few_rows`] agree.
//!
//! Within each 64 values of the depth the even ones come first, which is the order that nibbles unpack in.

mod columns;
mod few_rows;
mod rows;
#[cfg(test)]
mod tests;
mod tile;

pub(super) use columns::IntegerPanels;
pub(super) use few_rows::FewRows;
pub(crate) use rows::IntegerRows;

/// The values of the depth that share a scale. Rounding then adds at most 16 to a piece's length.
pub(super) const PIECE: usize = 1024;
/// The length of a piece that may lie all in one value, which must fit an i16.
const LENGTH: f32 = 32_000.0;
/// Anything smaller counts as this, so that no factor is infinite.
const LEAST_SIZE: f32 = 1e-30;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// What brings a piece to [`LENGTH`], from `1 / largest` and the sum of its values' squares after that scale. Squaring the
/// values as they are could overflow or vanish. A NaN stays one.
#[inline(always)]
fn factor(inverse: f32, squares: f32) -> f32 {
    inverse * LENGTH / if squares < 1.0 { 1.0 } else { squares.sqrt() }
}

/// A maximum that vectorises.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}
