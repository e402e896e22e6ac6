//! Attention over spans, a tile of queries at a time, so that memory is linear in length.
//!
//! A task takes one key head and packs its keys and values once. A tile's rows are all the query
//! heads of that group for a few tokens: they see nearly the same keys, so little of the causal
//! triangle's empty half is computed. Under a sliding window it packs again for each stretch of
//! tokens, and leaves out the keys that all of them have forgotten.

mod backward;
mod decode;
mod forward;
mod sinks;

use std::ops::Range;

use burn::tensor::{DType, Element, Tensor};
use half::{bf16, f16};

pub(super) use backward::attend_backward;
pub(super) use forward::attend;
pub(super) use sinks::add_sinks;

use super::matrix::{Borrowed, Floats, Held, Matrix};
use crate::rows::{RowSource, pieces};
use crate::simd::{Isa, MAX_LANES};
use crate::{Cpu, Heads, Span, Spans};

const TILE_QUERIES: usize = 48;
/// The queries that repay packing a window's keys.
const STRETCH_QUERIES: usize = 8 * TILE_QUERIES;

/// The first key that matters to the query at `position` and to later ones. It starts a vector, so that leaving the
/// earlier ones out changes no bit.
fn first_needed(heads: Heads, position: usize) -> usize {
    heads.forgotten(position + 1) / MAX_LANES * MAX_LANES
}

/// `tokens` of `span` in runs that share packed keys, each with the positions of those keys.
fn stretches(span: &Span, tokens: Range<usize>, heads: Heads) -> impl Iterator<Item = [Range<usize>; 2]> {
    let forgets = first_needed(heads, span.position(tokens.end - 1)) > 0;
    let step = if forgets { STRETCH_QUERIES.div_ceil(heads.group()) } else { tokens.len() };
    pieces(&tokens, step).map(move |(_, own)| {
        let keys = first_needed(heads, span.position(own.start))..span.position(own.end);
        [own, keys]
    })
}

/// One head of a span's keys or values, in the order of their positions.
struct SpanRows<'a> {
    head: Matrix<'a>,
    span: &'a Span,
}

impl<'a> SpanRows<'a> {
    /// The keys and the values of `head`, from a matrix of all key heads and then all value heads.
    fn of_head(kv: Matrix<'a>, heads: Heads, head: usize, span: &'a Span) -> [Self; 2] {
        let starts = [head, heads.keys + head].map(|head| head * heads.size);
        starts.map(|start| Self { head: kv.with_columns(start..start + heads.size), span })
    }

    /// The rows of `head` at `positions`: those of the prefix and the span's own, each with its distance from
    /// the first.
    fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Span { prefix, keys, .. } = self.span;
        let [start, end] = [positions.start, positions.end];
        let shared = prefix.start + start.min(prefix.len())..prefix.start + end.min(prefix.len());
        let [start, end] = [start, end].map(|position| keys.start + position.saturating_sub(prefix.len()));
        [(0, shared.clone()), (shared.len(), start..end)].into_iter().filter(|(_, rows)| !rows.is_empty())
    }
}

impl RowSource for SpanRows<'_> {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        for (first, rows) in self.runs(rows) {
            self.head.read(isa, rows, columns.clone(), &mut out[first * stride..], stride);
        }
    }

    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        for (first, rows) in self.runs(rows) {
            self.head.read_bf16(isa, rows, columns.clone(), &mut out[first * stride..], stride);
        }
    }
}

/// A few tokens of a span, for one group of query heads.
struct Tile {
    /// Rows of the batch.
    tokens: Range<usize>,
    group: usize,
    /// The keys that it leaves out, at the sequence's start.
    skipped: usize,
    /// The others up to the first token's own, and up to the last one's.
    first_keys: usize,
    keys: usize,
}

impl Tile {
    /// `tokens` lie in `span`.
    fn new(span: &Span, tokens: Range<usize>, group: usize, skipped: usize) -> Self {
        let first_keys = span.history() + tokens.start - span.queries.start + 1 - skipped;
        Self { keys: first_keys + tokens.len() - 1, tokens, group, skipped, first_keys }
    }

    /// The tiles that cover `tokens`, which lie in `span`.
    fn cover(span: &Span, tokens: Range<usize>, group: usize, skipped: usize) -> impl Iterator<Item = Self> {
        pieces(&tokens, (TILE_QUERIES / group).max(1))
            .map(move |(_, tokens)| Self::new(span, tokens, group, skipped))
    }

    /// Its queries: each token's heads, one token after another.
    fn rows(&self) -> usize {
        self.tokens.len() * self.group
    }

    /// Hides the keys that one of its queries does not see.
    fn mask(&self, heads: Heads, row: usize, scores: &mut [f32]) {
        let seen = self.first_keys + row / self.group;
        scores[..heads.forgotten(self.skipped + seen) - self.skipped].fill(f32::NEG_INFINITY);
        scores[seen..].fill(f32::NEG_INFINITY);
    }

    /// Replaces a query's scores with weights. Returns their total, and its logarithm before any shift.
    fn weigh(&self, isa: Isa, heads: Heads, row: usize, scores: &mut [f32]) -> (f32, f32) {
        self.mask(heads, row, scores);
        let largest = isa.largest(scores) * heads.score_scale();
        let total = isa.exp_and_sum(scores, heads.score_scale(), largest);
        (total, largest + total.ln())
    }

    /// The width of its scores, in whole vectors.
    fn stride(&self) -> usize {
        self.keys.next_multiple_of(MAX_LANES)
    }

    /// Reads its rows from `matrix`, which has `size` columns for each query head.
    fn gather(&self, isa: Isa, matrix: Matrix<'_>, key_head: usize, size: usize, out: &mut Vec<f32>) {
        let width = self.group * size;
        out.resize(self.rows() * size, 0.0);
        matrix.read(isa, self.tokens.clone(), key_head * width..(key_head + 1) * width, out, width);
    }
}

/// At least `count` values of a buffer that is used again and again.
fn room(buffer: &mut Vec<f32>, count: usize) -> &mut [f32] {
    if buffer.len() < count {
        buffer.resize(count, 0.0);
    }
    &mut buffer[..count]
}

/// Moves rows of `size` values, which lie `stride` apart, next to each other.
fn close_up(values: &mut [f32], size: usize, stride: usize) {
    if size < stride {
        (1..values.len() / stride)
            .for_each(|row| values.copy_within(row * stride..row * stride + size, row * size));
    }
}

pub(super) fn cache_keys(cache: &mut Tensor<Cpu, 2>, qkv: Tensor<Cpu, 2>, heads: Heads, spans: &Spans) {
    fn copy<E: Element + bytemuck::Pod>(cache: &mut Tensor<Cpu, 2>, qkv: &[E], heads: Heads, spans: &Spans) {
        let (mut cache, width) = (Borrowed::new(cache), 2 * heads.key_width());
        let cache = cache.values::<E>();
        for (qkv, row) in qkv.chunks(heads.width()).zip(spans.new_key_rows()) {
            cache[row as usize * width..][..width].copy_from_slice(&qkv[heads.query_width()..]);
        }
    }
    let shapes: ([usize; 2], usize, DType) = (qkv.dims(), cache.dims()[1], cache.dtype());
    assert_eq!(shapes, ([spans.tokens(), heads.width()], 2 * heads.key_width(), qkv.dtype()));
    match Held::new(qkv).matrix().values {
        Floats::F32(qkv) => copy::<f32>(cache, qkv, heads, spans),
        Floats::Bf16(qkv) => copy::<bf16>(cache, qkv, heads, spans),
        Floats::F16(qkv) => copy::<f16>(cache, qkv, heads, spans),
    }
}
