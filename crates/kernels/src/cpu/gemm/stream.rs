//! A product of a few rows, as in generation, where reading the right operand is most of the work.
//!
//! It is decoded a few kibibytes at a time, which never leave the first-level cache, while the next columns are fetched
//! in the order that they lie in memory. Each sum goes on from one chunk to the next, so it has the bits that whole
//! panels give.

use std::ops::Range;

use half::bf16;

use super::nibbles::{BLOCK, Blocks};
use super::{Panels, Right, Words, Write, multiply};
use crate::rows::pieces;
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// The words of a chunk: 16 KiB.
const CHUNK_WORDS: usize = 4096;
/// Unpacked operands come in smaller chunks, so that the fetches for each do not have to queue.
const DENSE_CHUNK_VALUES: usize = 2 * MAX_LANES;

/// Room for a [`Stream`], to use again without allocating.
#[derive(Default)]
pub(crate) struct StreamBuffer {
    panels: Panels,
    scales: Vec<f32>,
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
    pub fn new(isa: Isa, right: Right<'a>, depth: usize, columns: Range<usize>, buffer: &'a mut StreamBuffer) -> Self {
        let blocks = match right {
            Right::Transposed(source) => source.nibbles().and_then(|source| Blocks::new(isa, source, &(0..depth))),
            Right::Plain(_) => None,
        };
        if let Some(blocks) = &blocks {
            blocks.read_scales(columns.clone(), &mut buffer.scales);
        }
        Self { isa, right, depth, columns, blocks, buffer }
    }

    /// Sums the products over `depth` of both operands, which counts values and starts with a word. Rows of `out` lie
    /// `stride` apart, and are written up to a whole number of vectors.
    pub fn multiply(&mut self, left: Words<'_>, depth: Range<usize>, out: &mut [f32], stride: usize, write: Write) {
        assert!(write != Write::Add, "a sum in chunks cannot start afresh");
        let (isa, width, per_word) = (self.isa, self.columns.len(), self.isa.word_values());
        let bf16s = match self.right {
            Right::Transposed(source) => source.bf16s(),
            Right::Plain(_) => None,
        };
        let chunk = match bf16s {
            Some(_) => DENSE_CHUNK_VALUES,
            None => (CHUNK_WORDS / width.next_multiple_of(BLOCK) * per_word).next_multiple_of(BLOCK),
        };
        for (first, values) in pieces(&depth, chunk) {
            let words = values.start / per_word..values.end.div_ceil(per_word);
            self.decode(values, bf16s);
            let write = if first == 0 { write } else { Write::Continue };
            multiply(isa, left.block(0..left.rows, words), &self.buffer.panels, width, out, stride, write);
        }
    }

    /// Puts a chunk into the panels, and starts fetching the same share of the next columns.
    fn decode(&mut self, values: Range<usize>, bf16s: Option<(&[bf16], usize)>) {
        let Self { isa, right, depth, ref columns, .. } = *self;
        let StreamBuffer { panels, scales } = &mut *self.buffer;
        if let Some(blocks) = &self.blocks {
            let words = panels.reshape(isa, values.len(), columns.len());
            return blocks.expand_transposed(columns.clone(), values.start / BLOCK..values.end / BLOCK, scales, words);
        }
        if let Right::Transposed(source) = right {
            let [first, end] = [values.start, values.end].map(|value| columns.end + value * columns.len() / depth);
            source.prefetch(isa, first..end, 0..depth);
        }
        match bf16s.filter(|_| values.len() == DENSE_CHUNK_VALUES) {
            Some((matrix, stride)) => {
                let words = panels.reshape(isa, values.len(), columns.len());
                let matrix = &matrix[columns.start * stride + values.start..];
                dispatch!(isa, |simd| transpose_chunk(simd, matrix, stride, columns.len(), words));
            }
            None => panels.pack(isa, right, values, columns.clone()),
        }
    }
}

/// Writes the first [`DENSE_CHUNK_VALUES`] of `rows`, which lie `stride` apart, as the columns of panels.
#[inline(always)]
fn transpose_chunk<S: Simd>(simd: S, matrix: &[bf16], stride: usize, rows: usize, words: &mut [f32]) {
    let (width, per_pair) = (S::TILE_VECTORS * S::LANES, if S::PAIRS { 1 } else { 2 });
    let depth = DENSE_CHUNK_VALUES / 2 * per_pair;
    for first_row in (0..rows).step_by(S::LANES) {
        let words = &mut words[first_row / width * depth * width + first_row % width..][..(depth - 1) * width + S::LANES];
        for first_pair in (0..DENSE_CHUNK_VALUES / 2).step_by(S::LANES) {
            let mut square = simd.zero_square();
            for (row, pairs) in square.as_mut().iter_mut().enumerate() {
                // Rows past the end repeat the last.
                let start = (first_row + row).min(rows - 1) * stride + 2 * first_pair;
                *pairs = simd.load_bytes(bytemuck::cast_slice(&matrix[start..start + 2 * S::LANES]));
            }
            simd.transpose(&mut square);
            for (pair, pairs) in square.as_mut().iter().enumerate() {
                let place = (first_pair + pair) * per_pair * width;
                if S::PAIRS {
                    simd.store(*pairs, &mut words[place..]);
                } else {
                    let [first, second] = simd.split_pairs(*pairs);
                    simd.store(first, &mut words[place..]);
                    simd.store(second, &mut words[place + width..]);
                }
            }
        }
    }
}
