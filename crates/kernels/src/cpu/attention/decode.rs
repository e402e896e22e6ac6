//! Attention for one new token of each sequence. It gives the bits that a [`Tile`] gives, but packs no panels, and
//! sequences that go on from one prompt read its keys and values together.

use std::cell::RefCell;

use super::{SpanRows, Tile, close_up, first_needed, room};
use crate::cpu::gemm::{Right, Stream, StreamBuffer, WordsBuffer, Write};
use crate::cpu::matrix::Matrix;
use crate::cpu::output::Block;
use crate::rows::{RowSource, pieces};
use crate::simd::{Isa, MAX_LANES};
use crate::{Heads, Span};

/// The most queries of a task.
const TASK_QUERIES: usize = 24;
/// The keys that are scored together.
const BAND_KEYS: usize = 64;

#[derive(Default)]
struct Scratch {
    stream: StreamBuffer,
    words: WordsBuffer,
    queries: Vec<f32>,
    scores: Vec<f32>,
    mixed: Vec<f32>,
    totals: Vec<f32>,
    log_totals: Vec<f32>,
}

thread_local! {
    // Never borrowed twice: a task does not call back into rayon.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// How many of the first `spans` make one task: none unless the first has one query.
pub(super) fn task_length(spans: &[Span], heads: Heads) -> usize {
    let prefix = &spans[0].prefix;
    let most = if prefix.is_empty() { 1 } else { (TASK_QUERIES / heads.group()).max(1) };
    spans.iter().take(most).take_while(|span| span.queries.len() == 1 && span.prefix == *prefix).count()
}

/// Writes one key head's share of the output and of the log-sum-exp, for as many `spans` as [`task_length`] gave.
pub(super) fn attend(
    isa: Isa,
    [qkv, kv]: [Matrix<'_>; 2],
    (heads, key_head): (Heads, usize),
    spans: &[Span],
    [mut output, mut log_sum_exp]: [Block<'_>; 2],
) {
    SCRATCH.with_borrow_mut(|Scratch { stream, words, queries, scores, mixed, totals, log_totals }| {
        let (size, padded_size, group) = (heads.size, heads.size.next_multiple_of(MAX_LANES), heads.group());
        let (prefix, first_token) = (spans[0].prefix.clone(), spans[0].queries.start);
        let (rows, own_rows) = (spans.len() * group, |index: usize| index * group..(index + 1) * group);
        // Keys that have left every window are cut from the spans, as if the sequences began after them.
        let skipped = spans.iter().map(|span| first_needed(heads, span.history())).min().unwrap_or(0);
        let prefix = prefix.start + skipped.min(prefix.len())..prefix.end;
        let cut = |span: &Span| {
            let keys = span.keys.start + skipped.saturating_sub(span.prefix.len())..span.keys.end;
            Span::cached(span.queries.clone(), keys).after(prefix.clone())
        };
        let spans: Vec<_> = spans.iter().map(cut).collect();
        let longest = prefix.len() + spans.iter().map(|span| span.keys.len()).max().unwrap_or(0);
        // A sequence's own scores start anywhere in a vector, and are written in whole ones.
        let stride = longest.next_multiple_of(MAX_LANES) + MAX_LANES;
        let scores = room(scores, rows * stride);

        let width = group * size;
        let queries = room(queries, rows * size);
        qkv.read(
            isa,
            first_token..first_token + spans.len(),
            key_head * width..(key_head + 1) * width,
            queries,
            width,
        );
        let queries = words.rows(isa, queries, [rows, size], size);
        let keys = kv.with_columns(key_head * size..(key_head + 1) * size);
        let own =
            spans.iter().enumerate().map(|(index, span)| (own_rows(index), span.keys.clone(), prefix.len()));
        let shared = (!prefix.is_empty()).then(|| (0..rows, prefix.clone(), 0));
        for (rows, key_rows, position) in shared.into_iter().chain(own) {
            let keys = keys.block(key_rows, 0..size);
            for (first, band) in pieces(&(0..keys.rows), BAND_KEYS) {
                let scores = &mut scores[rows.start * stride + position + first..];
                let mut keys = Stream::new(isa, Right::Transposed(&keys), size, band, stream);
                keys.multiply(queries.rows(rows.clone()), 0..size, scores, stride, Write::Replace);
            }
        }

        totals.clear();
        log_totals.clear();
        for (row, scores) in scores.chunks_mut(stride).take(rows).enumerate() {
            let span = &spans[row / group];
            let tile = Tile::new(span, span.queries.clone(), group, 0);
            let (total, log_total) = tile.weigh(isa, heads, 0, &mut scores[..tile.stride()]);
            totals.push(total);
            log_totals.push(log_total);
        }

        let (weights, mixed) =
            (words.rows(isa, scores, [rows, longest], stride), room(mixed, rows * padded_size));
        // A word may hold two keys' weights, so an odd last key of the prefix goes with the sequence's own.
        let shared = prefix.len() / 2 * 2;
        mixed.fill(0.0);
        let own = (spans.iter().enumerate())
            .map(|(index, span)| (span, own_rows(index), shared..span.history() + 1));
        for (span, rows, positions) in std::iter::once((&spans[0], 0..rows, 0..shared)).chain(own) {
            let [_, values] = SpanRows::of_head(kv, heads, key_head, span);
            let (mixed, weights) = (&mut mixed[rows.start * padded_size..], weights.rows(rows));
            let mut values = Stream::new(isa, Right::Plain(&values), positions.end, 0..size, stream);
            values.multiply(weights, positions, mixed, padded_size, Write::Continue);
        }
        mixed.chunks_mut(padded_size).zip(&*totals).for_each(|(mixed, total)| isa.scale(mixed, 1.0 / total));
        close_up(mixed, size, padded_size);
        output.push_rows(isa, mixed, spans.len(), width);
        log_sum_exp.push_rows(isa, log_totals, spans.len(), group);
    });
}
