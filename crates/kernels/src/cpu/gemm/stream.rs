//! A product of a few rows, as in generation, where reading the right operand is most of the work.
//!
//! It is decoded a few kibibytes at a time, which never leave the first-level cache, while the next columns are fetched
//! in the order that they lie in memory. Each sum goes on from one chunk to the next, so it has the bits that whole
//! panels give.

use std::ops::Range;

use half::bf16;

use super::nibbles::{BAND_ROWS, BLOCK, Blocks, Scales};
use super::{Panels, Right, Words, Write, multiply};
use crate::cpu::math::prefetch_line;
use crate::rows::pieces;
use crate::simd::{Isa, Simd, dispatch};

/// The words of a chunk: 16 KiB.
const CHUNK_WORDS: usize = 4096;
/// The bf16s in a cache line.
const LINE_VALUES: usize = 32;

/// Room for a [`Stream`], to use again without allocating.
#[derive(Default)]
pub(crate) struct StreamBuffer {
    panels: Panels,
    scales: Scales,
}

/// Some columns of a right operand.
pub(crate) struct Stream<'a> {
    isa: Isa,
    right: Right<'a>,
    /// The whole depth, in values.
    depth: usize,
    columns: Range<usize>,
    blocks: Option<Blocks<'a>>,
    buffer: &'a mut StreamBuffer,
}

impl<'a> Stream<'a> {
    pub fn new(
        isa: Isa,
        right: Right<'a>,
        depth: usize,
        columns: Range<usize>,
        buffer: &'a mut StreamBuffer,
    ) -> Self {
        let blocks = match right {
            Right::Transposed(source) => {
                source.nibbles().and_then(|source| Blocks::new(isa, source, &(0..depth)))
            }
            Right::Plain(_) => None,
        };
        if let Some(blocks) = &blocks {
            blocks.read_scales(columns.clone(), &mut buffer.scales);
        }
        Self { isa, right, depth, columns, blocks, buffer }
    }

    /// Sums the products over `depth` of both operands, which counts values and starts with a word. Rows of `out` lie
    /// `stride` apart, and are written up to a whole number of vectors.
    pub fn multiply(
        &mut self,
        left: Words<'_>,
        depth: Range<usize>,
        out: &mut [f32],
        stride: usize,
        write: Write,
    ) {
        assert!(write != Write::Add, "a sum in chunks cannot start afresh");
        let (isa, width, per_word) = (self.isa, self.columns.len(), self.isa.word_values());
        if let Some(blocks) = &self.blocks
            && (left.rows, left.depth_step, width % BAND_ROWS) == (1, 1, 0)
        {
            let (own, sums) = (depth.start / BLOCK..depth.end / BLOCK, &mut out[..width]);
            if write == Write::Replace {
                sums.fill(0.0);
            }
            return blocks.multiply_row(left.words, self.columns.clone(), own, &self.buffer.scales, sums);
        }
        let chunk = (CHUNK_WORDS / width.next_multiple_of(BLOCK) * per_word).next_multiple_of(BLOCK);
        for (first, values) in pieces(&depth, chunk) {
            let words = values.start / per_word..values.end.div_ceil(per_word);
            self.decode(values);
            let write = if first == 0 { write } else { Write::Continue };
            multiply(isa, left.block(0..left.rows, words), &self.buffer.panels, width, out, stride, write);
        }
    }

    /// Puts a chunk into the panels, and starts fetching the same share of the next columns.
    fn decode(&mut self, values: Range<usize>) {
        let Self { isa, right, depth, ref columns, .. } = *self;
        let StreamBuffer { panels, scales } = &mut *self.buffer;
        if let Some(blocks) = &self.blocks {
            let words = panels.reshape(isa, values.len(), columns.len());
            return blocks.expand_transposed(
                columns.clone(),
                values.start / BLOCK..values.end / BLOCK,
                scales,
                words,
            );
        }
        if let Right::Transposed(source) = right
            && let Some((matrix, stride)) =
                source.bf16s().filter(|_| values.len().is_multiple_of(LINE_VALUES))
        {
            let words = panels.reshape(isa, values.len(), columns.len());
            let ahead = match stride == depth {
                true => Ahead {
                    start: columns.len() * (stride + values.start) - values.start,
                    stride: values.len(),
                },
                false => Ahead { start: columns.len() * stride, stride },
            };
            let (matrix, shape) =
                (&matrix[columns.start * stride + values.start..], [columns.len(), values.len()]);
            return dispatch!(isa, |simd| transpose(simd, matrix, shape, stride, ahead, words));
        }
        panels.pack(isa, right, values, columns.clone());
    }
}

/// A block of a matrix to start fetching, as large as the one that is being read, and counted from that one's start.
#[derive(Clone, Copy)]
struct Ahead {
    start: usize,
    stride: usize,
}

/// Writes `rows` of `depth` values, which fill cache lines, as the columns of panels.
#[inline(always)]
fn transpose<S: Simd>(
    simd: S,
    matrix: &[bf16],
    [rows, depth]: [usize; 2],
    stride: usize,
    ahead: Ahead,
    words: &mut [f32],
) {
    let (width, per_pair) = (S::TILE_VECTORS * S::LANES, if S::PAIRS { 1 } else { 2 });
    assert!(
        stride.saturating_mul(rows - 1).saturating_add(depth) <= matrix.len()
            && depth.is_multiple_of(2 * S::LANES)
    );
    for first_row in (0..rows).step_by(S::LANES) {
        let words = &mut words[first_row / width * (depth / 2 * per_pair) * width + first_row % width..];
        // Rows past the end repeat the last.
        let last_start = (rows - 1) * stride;
        for first in (0..depth).step_by(2 * S::LANES) {
            let mut square = simd.zero_square();
            for (row, pairs) in square.as_mut().iter_mut().enumerate() {
                if first.is_multiple_of(LINE_VALUES) {
                    prefetch_line(
                        matrix.as_ptr().wrapping_add(ahead.start + (first_row + row) * ahead.stride + first),
                    );
                }
                let start = last_start.min((first_row + row) * stride) + first;
                // SAFETY: these values end within `depth` of a row's start, and that was checked for the last row.
                *pairs = simd.load_bytes(bytemuck::cast_slice(unsafe {
                    matrix.get_unchecked(start..start + 2 * S::LANES)
                }));
            }
            simd.transpose(&mut square);
            let words =
                &mut words[first / 2 * per_pair * width..][..(S::LANES * per_pair - 1) * width + S::LANES];
            for (pair, pairs) in square.as_mut().iter().enumerate() {
                if S::PAIRS {
                    simd.store(*pairs, &mut words[pair * width..]);
                } else {
                    let [first, second] = simd.split_pairs(*pairs);
                    simd.store(first, &mut words[2 * pair * width..]);
                    simd.store(second, &mut words[(2 * pair + 1) * width..]);
                }
            }
        }
    }
}
