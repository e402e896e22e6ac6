//! Four-bit weights, expanded on their way into panels.

use std::ops::Range;

use half::bf16;

use crate::rows::{NibbleSource, pieces};
use crate::simd::{Isa, MAX_LANES, Simd};

/// The codes that share a scale.
const BLOCK: usize = 64;
/// The codes in 32 bits.
const WORD_CODES: usize = 8;

/// Some columns of a source, which are whole blocks in every row.
pub(super) struct Blocks<'a> {
    isa: Isa,
    source: &'a dyn NibbleSource,
    per_row: usize,
    own: Range<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(isa: Isa, source: &'a dyn NibbleSource, columns: &Range<usize>) -> Option<Self> {
        let counts = [source.width(), columns.start, columns.end];
        assert!(columns.end <= source.width(), "a block lies inside its matrix");
        let [per_row, start, end] = counts.map(|count| count / BLOCK);
        let is_whole = counts.iter().all(|count| count.is_multiple_of(BLOCK));
        is_whole.then_some(Self { isa, source, per_row, own: start..end })
    }

    /// The scales of one block of each of `rows`, and zeros after them.
    #[inline(always)]
    fn scales(&self, rows: &Range<usize>, block: usize) -> [f32; MAX_LANES] {
        let mut scales = [0.0; MAX_LANES];
        self.source.scales(rows.start * self.per_row + block, self.per_row, &mut scales[..rows.len()]);
        scales
    }

    /// Calls `write` for each block of at most [`MAX_LANES`] `rows`, with its row and its first column
    /// as counted from the first of each, its codes and its scale.
    #[inline(always)]
    fn for_each(&self, rows: Range<usize>, mut write: impl FnMut([usize; 2], &[u8; BLOCK / 2], f32)) {
        let codes = self.source.codes().as_chunks().0;
        for (index, block) in self.own.clone().enumerate() {
            for ((place, row), scale) in rows.clone().enumerate().zip(self.scales(&rows, block)) {
                let (own, ahead) = (row * self.per_row + block, 2 * rows.len() * self.per_row);
                self.isa.prefetch(codes, own + ahead..own + ahead + 1);
                write([place, index * BLOCK], &codes[own], scale);
            }
        }
    }

    /// Writes at most [`MAX_LANES`] `rows` as they lie, `stride` apart.
    #[inline(always)]
    pub fn expand<S: Simd>(&self, simd: S, rows: Range<usize>, out: &mut [bf16], stride: usize) {
        let levels = self.source.levels();
        self.for_each(
            rows,
            #[inline(always)]
            |[row, column], codes, scale| {
                let out = out[row * stride + column..].first_chunk_mut().expect("room for a block");
                simd.expand_to_bf16(codes, levels, scale, out);
            },
        );
    }

    /// Writes at most [`MAX_LANES`] `rows` as f32 into panels one tile wide, which start `stride` apart.
    #[inline(always)]
    pub fn expand_to_panels<S: Simd>(&self, simd: S, rows: Range<usize>, words: &mut [f32], stride: usize) {
        let levels = self.source.levels();
        self.for_each(
            rows,
            #[inline(always)]
            |[row, column], codes, scale| {
                let width = S::TILE_VECTORS * S::LANES;
                for (panel, codes) in (column / width..).zip(codes.chunks_exact(width / 2)) {
                    let out = &mut words[panel * stride + row * width..][..width];
                    for (codes, out) in codes.chunks_exact(S::LANES / 2).zip(out.chunks_exact_mut(S::LANES)) {
                        simd.store(simd.look_up_nibbles(codes, levels) * simd.splat(scale), out);
                    }
                }
            },
        );
    }

    /// Writes at most a vector of `rows` as the columns of `words`, whose rows lie `stride` apart.
    ///
    /// The codes are transposed before they are expanded, while they take a fraction of the room.
    #[inline(always)]
    pub fn expand_transposed<S: Simd>(&self, simd: S, rows: Range<usize>, words: &mut [f32], stride: usize) {
        let (codes, levels) = (self.source.codes(), self.source.levels());
        let (row_bytes, vector_bytes) = (self.per_row * BLOCK / 2, 4 * S::LANES);
        let (mut scale, mut place) = (simd.splat(0.0), 0);
        for (_, bytes) in pieces(&(self.own.start * BLOCK / 2..self.own.end * BLOCK / 2), vector_bytes) {
            let mut square = simd.zero_square();
            for (index, lanes) in square.as_mut().iter_mut().enumerate() {
                // Rows past the end repeat the last, and get a scale of zero.
                let start = (rows.start + index).min(rows.end - 1) * row_bytes + bytes.start;
                self.isa.prefetch(codes, start + S::LANES * row_bytes..start + S::LANES * row_bytes + 1);
                *lanes = load_bytes(simd, &codes[start..]);
            }
            simd.transpose(&mut square);
            for (byte, lanes) in bytes.step_by(WORD_CODES / 2).zip(square.as_mut()) {
                if byte.is_multiple_of(BLOCK / 2) {
                    scale = simd.load(&self.scales(&rows, byte / (BLOCK / 2)));
                }
                let count = if S::PAIRS { WORD_CODES / 2 } else { WORD_CODES };
                let out = &mut words[place..][..(count - 1) * stride + S::LANES];
                place += count * stride;
                for pair in 0..WORD_CODES / 2 {
                    let first = simd.look_up_lanes(*lanes, 8 * pair as u32 + 4, levels) * scale;
                    let second = simd.look_up_lanes(*lanes, 8 * pair as u32, levels) * scale;
                    if S::PAIRS {
                        simd.store(simd.pair_lanes(first, second), &mut out[pair * stride..]);
                    } else {
                        simd.store(first, &mut out[2 * pair * stride..]);
                        simd.store(second, &mut out[(2 * pair + 1) * stride..]);
                    }
                }
            }
        }
    }
}

/// A vector of the first `bytes`, with zeros past their end.
#[inline(always)]
fn load_bytes<S: Simd>(simd: S, bytes: &[u8]) -> S::Vector {
    if bytes.len() >= 4 * S::LANES {
        return simd.load_bytes(bytes);
    }
    let mut padded = [0; 4 * MAX_LANES];
    padded[..bytes.len()].copy_from_slice(bytes);
    simd.load_bytes(&padded)
}
