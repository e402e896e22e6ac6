//! A product's right operand, decoded and laid out in the order that the tile reads it.

use std::ops::Range;

use half::bf16;

use super::nibbles::{BLOCK, Blocks, Scales};
use crate::rows::{RowSource, pieces};
use crate::simd::{Isa, MAX_LANES, Simd, dispatch};

/// A right operand, `[depth, columns]`, and the way its source stores it.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    /// The source's rows are the summed axis.
    Plain(&'a dyn RowSource),
    /// The source's rows are the result's columns, as a weight's are in the forward pass.
    Transposed(&'a dyn RowSource),
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; MAX_LANES]);

/// Words are decoded this many at a time, which the first-level cache holds.
const STAGE_ROWS: usize = 16;
const STAGE_COLUMNS: usize = 256;

/// Panels one tile wide, each `depth` rows of words. Columns past the end are filled, to a whole vector.
#[derive(Default)]
pub(crate) struct Panels {
    lines: Vec<Line>,
    stage: Vec<Line>,
    scales: Scales,
    pub(super) depth: usize,
    pub(super) columns: usize,
}

impl Panels {
    pub(super) fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.lines)
    }

    /// The words of a new shape, to fill. `depth` counts values.
    pub(super) fn reshape(&mut self, isa: Isa, depth: usize, columns: usize) -> &mut [f32] {
        (self.depth, self.columns) = (depth.div_ceil(isa.word_values()), columns);
        let lines = self.depth * self.columns.next_multiple_of(4 * MAX_LANES) / MAX_LANES;
        if self.lines.len() < lines {
            self.lines.resize(lines, Line([0.0; MAX_LANES]));
        }
        bytemuck::cast_slice_mut(&mut self.lines)
    }

    /// Replaces the contents with a block of `right`. `depth` counts values.
    pub fn pack(&mut self, isa: Isa, right: Right<'_>, depth: Range<usize>, columns: Range<usize>) {
        self.reshape(isa, depth.len(), columns.len());
        if let Some(blocks) = Blocks::of_columns(isa, right, &depth) {
            let (own, words) =
                (depth.start / BLOCK..depth.end / BLOCK, bytemuck::cast_slice_mut(&mut self.lines));
            blocks.read_scales(columns.clone(), &mut self.scales);
            return blocks.expand_transposed(columns, own, &self.scales, words);
        }
        self.stage.resize(STAGE_ROWS * STAGE_COLUMNS / MAX_LANES, Line([0.0; MAX_LANES]));
        let mut packer = Packer {
            isa,
            words: bytemuck::cast_slice_mut(&mut self.lines),
            stage: bytemuck::cast_slice_mut(&mut self.stage),
            word_rows: self.depth,
            depth,
            columns,
        };
        match right {
            Right::Plain(source) => dispatch!(isa, |simd| packer.plain(simd, source)),
            Right::Transposed(source) => dispatch!(isa, |simd| packer.transposed(simd, source)),
        }
    }
}

struct Packer<'a> {
    isa: Isa,
    words: &'a mut [f32],
    stage: &'a mut [f32],
    word_rows: usize,
    depth: Range<usize>,
    columns: Range<usize>,
}

/// Sets all of `padded` rows and columns to zero but the `filled` ones.
fn pad<T: Copy + Default>(stage: &mut [T], filled: [usize; 2], padded: [usize; 2]) {
    if filled != padded {
        for (row, values) in stage.chunks_mut(padded[1]).take(padded[0]).enumerate() {
            values[if row < filled[0] { filled[1] } else { 0 }..].fill(T::default());
        }
    }
}

impl Packer<'_> {
    /// Where a word lies.
    #[inline(always)]
    fn place<S: Simd>(&self, word_row: usize, column: usize) -> usize {
        let width = S::TILE_VECTORS * S::LANES;
        (column / width * self.word_rows + word_row) * width + column % width
    }

    /// Decodes a block into the stage, as the values that words hold, and pads it to `padded` rows and columns.
    #[inline(always)]
    fn read<S: Simd>(
        &mut self,
        simd: S,
        source: &dyn RowSource,
        rows: Range<usize>,
        columns: Range<usize>,
        padded: [usize; 2],
    ) {
        let filled = [rows.len(), columns.len()];
        if S::PAIRS {
            let stage: &mut [bf16] = bytemuck::cast_slice_mut(self.stage);
            match source.nibbles().and_then(|nibbles| Blocks::new(self.isa, nibbles, &columns)) {
                Some(blocks) => blocks.expand(simd, rows, stage, padded[1]),
                None => source.read_bf16(self.isa, rows, columns, stage, padded[1]),
            }
            pad(stage, filled, padded);
        } else {
            source.read(self.isa, rows, columns, self.stage, padded[1]);
            pad(self.stage, filled, padded);
        }
    }

    #[inline(always)]
    fn plain<S: Simd>(&mut self, simd: S, source: &dyn RowSource) {
        let (per_word, width) = (1 + usize::from(S::PAIRS), S::TILE_VECTORS * S::LANES);
        let blocks = source.nibbles().and_then(|nibbles| Blocks::new(self.isa, nibbles, &self.columns));
        // Pairs join two rows, so they go through the stage.
        if let Some(blocks) = blocks.filter(|_| !S::PAIRS) {
            for (first_row, rows) in pieces(&self.depth, MAX_LANES) {
                blocks.expand_to_panels(
                    simd,
                    rows,
                    &mut self.words[first_row * width..],
                    self.word_rows * width,
                );
            }
            return;
        }
        for (first_column, columns) in pieces(&self.columns, STAGE_COLUMNS) {
            let stride = columns.len().next_multiple_of(S::LANES * per_word);
            for (first_row, rows) in pieces(&self.depth, STAGE_ROWS) {
                let word_rows = rows.len().div_ceil(per_word);
                self.read(simd, source, rows, columns.clone(), [word_rows * per_word, stride]);
                for row in 0..word_rows {
                    for column in (0..stride).step_by(S::LANES * per_word) {
                        let staged = &self.stage[row * stride + column / per_word..];
                        let place = self.place::<S>(first_row / per_word + row, first_column + column);
                        if S::PAIRS {
                            // Both vectors lie in one panel, since a tile is an even number of them.
                            let [first, second] =
                                simd.zip_words(simd.load(staged), simd.load(&staged[stride / 2..]));
                            simd.store(first, &mut self.words[place..]);
                            simd.store(second, &mut self.words[place + S::LANES..]);
                        } else {
                            simd.store(simd.load(staged), &mut self.words[place..]);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn transposed<S: Simd>(&mut self, simd: S, source: &dyn RowSource) {
        let (per_word, width) = (1 + usize::from(S::PAIRS), S::TILE_VECTORS * S::LANES);
        for (first_column, rows) in pieces(&self.columns, S::LANES) {
            for (first_value, depth) in pieces(&self.depth, STAGE_COLUMNS * per_word) {
                let stride = depth.len().div_ceil(per_word).next_multiple_of(S::LANES);
                self.read(simd, source, rows.clone(), depth, [S::LANES, stride * per_word]);
                let stage = &self.stage[..S::LANES * stride];
                for start in (0..stride).step_by(S::LANES) {
                    let mut square = simd.zero_square();
                    for (row, words) in square.as_mut().iter_mut().enumerate() {
                        *words = simd.load(&stage[row * stride + start..]);
                    }
                    simd.transpose(&mut square);
                    let first_word = first_value / per_word + start;
                    let place = self.place::<S>(first_word, first_column);
                    let out = &mut self.words[place..];
                    // A whole square has a loop of its own, which unrolls and stays in registers.
                    if first_word + S::LANES <= self.word_rows {
                        let out = &mut out[..(S::LANES - 1) * width + S::LANES];
                        for (row, words) in square.as_mut().iter().enumerate() {
                            simd.store(*words, &mut out[row * width..]);
                        }
                    } else {
                        for (words, row) in square.as_mut().iter().zip(0..self.word_rows - first_word) {
                            simd.store(*words, &mut out[row * width..]);
                        }
                    }
                }
            }
        }
    }
}
