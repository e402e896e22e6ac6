//! Four-bit weights, expanded on their way into panels, or into one row's sums.

use std::ops::Range;

use half::bf16;

use super::Right;
use crate::cpu::math::prefetch_line;
use crate::rows::NibbleSource;
use crate::simd::{Isa, Levels, MAX_LANES, Simd, dispatch};

/// The codes that share a scale.
pub(super) const BLOCK: usize = 64;

/// The vectors of sums in [`Blocks::multiply_row`]: enough to hide the multiply-add's latency.
const BAND_VECTORS: usize = 4;
/// [`Blocks::multiply_row`] takes rows of the source in multiples of this.
pub(super) const BAND_ROWS: usize = BAND_VECTORS * MAX_LANES;

/// The scales of some rows, as [`Blocks::expand_transposed`] takes them.
#[derive(Default)]
pub(super) struct Scales {
    by_row: Vec<f32>,
    /// A vector of rows at a time: each block's scales, side by side.
    by_block: Vec<[f32; MAX_LANES]>,
}

/// Some columns of a source, which are whole blocks in every row.
pub(super) struct Blocks<'a> {
    isa: Isa,
    source: &'a dyn NibbleSource,
    levels: Levels,
    per_row: usize,
    own: Range<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(isa: Isa, source: &'a dyn NibbleSource, columns: &Range<usize>) -> Option<Self> {
        let counts = [source.width(), columns.start, columns.end];
        assert!(columns.end <= source.width(), "a block lies inside its matrix");
        let [per_row, start, end] = counts.map(|count| count / BLOCK);
        let is_whole = counts.iter().all(|count| count.is_multiple_of(BLOCK));
        is_whole.then(|| Self { isa, source, levels: Levels::new(source.levels()), per_row, own: start..end })
    }

    /// `depth` of a right operand whose columns are a source's rows.
    pub fn of_columns(isa: Isa, right: Right<'a>, depth: &Range<usize>) -> Option<Self> {
        let Right::Transposed(source) = right else { return None };
        Self::new(isa, source.nibbles()?, depth)
    }

    pub fn codes(&self) -> &[[u8; BLOCK / 2]] {
        self.source.codes().as_chunks().0
    }

    pub fn levels(&self) -> &[f32; 16] {
        self.source.levels()
    }

    pub fn largest_level(&self) -> f32 {
        self.levels().iter().fold(0.0, |largest, level| level.abs().max(largest))
    }

    /// The scales of one block of each of `rows`, and zeros after them.
    #[inline(always)]
    fn scales(&self, rows: &Range<usize>, block: usize) -> [f32; MAX_LANES] {
        let mut scales = [0.0; MAX_LANES];
        self.source.scales(
            self.isa,
            rows.start * self.per_row + block,
            self.per_row,
            &mut scales[..rows.len()],
        );
        scales
    }

    /// Calls `write` for each block of at most [`MAX_LANES`] `rows`, with its row and its first column
    /// as counted from the first of each, its codes and its scale.
    #[inline(always)]
    fn for_each(&self, rows: Range<usize>, mut write: impl FnMut([usize; 2], &[u8; BLOCK / 2], f32)) {
        let codes = self.codes();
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

    /// Replaces `by_row` with the scales of `rows`, a row at a time, and zeros for some rows more.
    pub fn read_rows_scales(&self, rows: Range<usize>, by_row: &mut Vec<f32>) {
        let (blocks, count) = (self.own.len(), rows.len() * self.own.len());
        by_row.resize(rows.len().next_multiple_of(MAX_LANES) * blocks + MAX_LANES, 0.0);
        by_row[count..].fill(0.0);
        // Whole rows are one run.
        let run = if blocks == self.per_row { count } else { blocks };
        for (row, scales) in rows.zip(by_row[..count].chunks_mut(run)) {
            self.source.scales(self.isa, row * self.per_row + self.own.start, 1, scales);
        }
    }

    /// Replaces `scales` with those of `rows`. Rows past their end get zeros.
    pub fn read_scales(&self, rows: Range<usize>, Scales { by_row, by_block }: &mut Scales) {
        self.read_rows_scales(rows.clone(), by_row);
        dispatch!(self.isa, |simd| transpose_scales(simd, by_row, [rows.len(), self.own.len()], by_block));
    }

    /// Writes `blocks` of `rows` as the columns of panels. `scales` come from [`Self::read_scales`] for those rows.
    ///
    /// It starts fetching the same share of as many rows below, in the order that they lie in memory.
    pub fn expand_transposed(
        &self,
        rows: Range<usize>,
        blocks: Range<usize>,
        scales: &Scales,
        words: &mut [f32],
    ) {
        dispatch!(self.isa, |simd| self.expand_rows(simd, rows, blocks, scales, words));
    }

    #[inline(always)]
    fn expand_rows<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        blocks: Range<usize>,
        scales: &Scales,
        words: &mut [f32],
    ) {
        let (width, block_depth) = (S::TILE_VECTORS * S::LANES, if S::PAIRS { BLOCK / 2 } else { BLOCK });
        let (codes, levels) = (self.codes(), &self.levels);
        let mut ahead = codes.as_ptr().wrapping_add(rows.end * self.per_row + rows.len() * blocks.start);
        let mut padded = [[0; BLOCK / 2]; MAX_LANES];
        let all_scales = scales.by_block.chunks(self.own.len().next_multiple_of(S::LANES));
        for (row, scales) in (0..rows.len()).step_by(S::LANES).zip(all_scales) {
            let codes = &codes[(rows.start + row) * self.per_row..];
            let words = &mut words[row / width * blocks.len() * block_depth * width + row % width..];
            let scales = &scales[blocks.start - self.own.start..];
            for ((block, scales), words) in
                blocks.clone().zip(scales).zip(words.chunks_mut(block_depth * width))
            {
                let (mut codes, mut stride) = (&codes[block..], self.per_row);
                if rows.len() - row < S::LANES {
                    (0..rows.len() - row).for_each(|row| padded[row] = codes[row * stride]);
                    (codes, stride) = (&padded, 1);
                }
                (0..S::LANES).step_by(2).for_each(|offset| prefetch_line(ahead.wrapping_add(offset)));
                ahead = ahead.wrapping_add(S::LANES);
                simd.expand_columns(codes, stride, scales, levels, words);
            }
        }
    }

    /// Goes on with `sums`, one for each of `rows`, over `blocks` of a whole `left` row. The products are with what
    /// [`Self::expand_transposed`] would write, which here stays in registers. It fetches ahead in the same way.
    pub fn multiply_row(
        &self,
        left: &[f32],
        rows: Range<usize>,
        blocks: Range<usize>,
        scales: &Scales,
        sums: &mut [f32],
    ) {
        assert!(rows.len().is_multiple_of(BAND_ROWS) && sums.len() == rows.len());
        dispatch!(self.isa, |simd| self.multiply_bands(simd, left, rows, blocks, scales, sums));
    }

    #[inline(always)]
    fn multiply_bands<S: Simd>(
        &self,
        simd: S,
        left: &[f32],
        rows: Range<usize>,
        blocks: Range<usize>,
        scales: &Scales,
        out: &mut [f32],
    ) {
        let (per_lane, zero) = (if S::PAIRS { 4 } else { 8 }, simd.splat(0.0));
        let (codes, per_row) = (self.codes(), self.per_row);
        let scales_stride = self.own.len().next_multiple_of(S::LANES);
        let mut ahead = codes.as_ptr().wrapping_add(rows.end * per_row + rows.len() * blocks.start);
        // The next block's codes are transposed during this one's products, so that nothing waits for them.
        let mut staged = [[[zero; 8]; BAND_VECTORS]; 2];
        for (band, out) in out.chunks_exact_mut(BAND_VECTORS * S::LANES).enumerate() {
            let codes = &codes[(rows.start + band * out.len()) * per_row..];
            let scales = &scales.by_block[band * BAND_VECTORS * scales_stride..];
            let mut sums = [zero; BAND_VECTORS];
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&out[vector * S::LANES..]);
            }
            for (vector, staged) in staged[blocks.start % 2].iter_mut().enumerate() {
                *staged = simd.transpose_codes(&codes[vector * S::LANES * per_row + blocks.start..], per_row);
            }
            for block in blocks.clone() {
                let mut own_scales = [zero; BAND_VECTORS];
                for (vector, own) in own_scales.iter_mut().enumerate() {
                    *own = simd.load(&scales[vector * scales_stride + block - self.own.start]);
                }
                let left = &left[8 * per_lane * block..][..8 * per_lane];
                for (index, left) in left.chunks_exact(per_lane).enumerate() {
                    if index % 2 == 0 && block + 1 < blocks.end {
                        let next = &codes[index / 2 * S::LANES * per_row + block + 1..];
                        staged[(block + 1) % 2][index / 2] = simd.transpose_codes(next, per_row);
                    }
                    (0..S::LANES / 2).step_by(2).for_each(|offset| prefetch_line(ahead.wrapping_add(offset)));
                    ahead = ahead.wrapping_add(S::LANES / 2);
                    // Unrolled by hand: only then do the sums stay in registers.
                    macro_rules! add_products {
                        ($($vector:literal)*) => {$(
                            simd.look_up_lanes(
                                staged[block % 2][$vector][index],
                                &self.levels,
                                own_scales[$vector],
                                #[inline(always)]
                                |step, words| sums[$vector] = simd.dot_words(sums[$vector], simd.splat(left[step]), words),
                            );
                        )*};
                    }
                    add_products!(0 1 2 3);
                }
            }
            for (vector, sum) in sums.into_iter().enumerate() {
                simd.store(sum, &mut out[vector * S::LANES..]);
            }
        }
    }
}

#[inline(always)]
fn transpose_scales<S: Simd>(
    simd: S,
    by_row: &[f32],
    [rows, blocks]: [usize; 2],
    by_block: &mut Vec<[f32; MAX_LANES]>,
) {
    let padded = blocks.next_multiple_of(S::LANES);
    by_block.resize(rows.div_ceil(S::LANES) * padded, [0.0; MAX_LANES]);
    for (group, by_block) in by_block.chunks_mut(padded).enumerate() {
        let by_row = &by_row[group * S::LANES * blocks..];
        for (first, by_block) in (0..).step_by(S::LANES).zip(by_block.chunks_exact_mut(S::LANES)) {
            let mut square = simd.zero_square();
            for (row, scales) in square.as_mut().iter_mut().enumerate() {
                *scales = simd.load(&by_row[row * blocks + first..]);
            }
            simd.transpose(&mut square);
            for (scales, out) in square.as_mut().iter().zip(by_block) {
                simd.store(*scales, out);
            }
        }
    }
}
