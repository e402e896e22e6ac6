//! A product of a few rows, as in generation, where reading the right operand is most of the work.
//!
//! It is decoded a few kibibytes at a time, which never leave the first-level cache, while the next columns are fetched
//! in the order that they lie in memory. Each sum goes on from one chunk to the next, so it has the bits that whole
//! panels give.

use std::ops::Range;

use super::dense::Lines;
use super::nibbles::{BAND_ROWS, BLOCK, Blocks, Scales};
use super::tile::multiply_fetching;
use super::{Panels, Right, Words, Write, multiply};
use crate::rows::pieces;
use crate::simd::Isa;

/// The words of a chunk: 16 KiB.
const CHUNK_WORDS: usize = 4096;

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
        let blocks = Blocks::of_columns(isa, right, &(0..depth));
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
        if (left.rows, left.depth_step) == (1, 1)
            && self.multiply_row(left.words, &depth, &mut out[..width], write)
        {
            return;
        }
        let chunk = (CHUNK_WORDS / width.next_multiple_of(BLOCK) * per_word).next_multiple_of(BLOCK);
        for (first, values) in pieces(&depth, chunk) {
            let words = values.start / per_word..values.end.div_ceil(per_word);
            let later = self.lines(&values).and_then(|lines| lines.later());
            self.decode(values);
            let (left, write) =
                (left.block(0..left.rows, words), if first == 0 { write } else { Write::Continue });
            match later {
                // Decoding takes less time than fetching does, and what did not fit in was dropped.
                Some(later) => multiply_fetching(isa, left, &self.buffer.panels, (out, stride, write), later),
                None => multiply(isa, left, &self.buffer.panels, width, out, stride, write),
            }
        }
    }

    /// Multiplies one row without any panel, if the operand allows that.
    fn multiply_row(&self, left: &[f32], depth: &Range<usize>, sums: &mut [f32], write: Write) -> bool {
        if write == Write::Replace {
            sums.fill(0.0);
        }
        if let Some(blocks) = self.blocks.as_ref().filter(|_| sums.len().is_multiple_of(BAND_ROWS)) {
            let own = depth.start / BLOCK..depth.end / BLOCK;
            blocks.multiply_row(left, self.columns.clone(), own, &self.buffer.scales, sums);
        } else if let Some(lines) = self.lines(depth).filter(Lines::has_whole_bands) {
            lines.multiply_row(self.isa, &left[depth.start / self.isa.word_values()..], sums);
        } else {
            return false;
        }
        true
    }

    fn lines(&self, depth: &Range<usize>) -> Option<Lines<'a>> {
        let Right::Transposed(source) = self.right else { return None };
        Lines::new(source.bf16s()?, self.depth, &self.columns, depth)
    }

    /// Puts a chunk into the panels.
    fn decode(&mut self, depth: Range<usize>) {
        let (isa, columns, lines) = (self.isa, self.columns.clone(), self.lines(&depth));
        let StreamBuffer { panels, scales } = &mut *self.buffer;
        if let Some(blocks) = &self.blocks {
            let words = panels.reshape(isa, depth.len(), columns.len());
            blocks.expand_transposed(columns, depth.start / BLOCK..depth.end / BLOCK, scales, words);
        } else if let Some(lines) = lines {
            lines.write_columns(isa, panels.reshape(isa, depth.len(), columns.len()));
        } else {
            panels.pack(isa, self.right, depth, columns);
        }
    }
}
