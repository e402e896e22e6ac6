use std::ops::Range;

use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use super::{SpanRows, Tile, close_up, decode, room, stretches};
use crate::cpu::gemm::{Panels, Right, WordsBuffer, Write, multiply};
use crate::cpu::matrix::{Held, Matrix};
use crate::cpu::output::{Block, Output};
use crate::rows::pieces;
use crate::simd::{Isa, MAX_LANES};
use crate::{Attended, Cpu, Heads, Span, Spans};

/// A long span is cut into tasks of this many tokens, so that it keeps many threads busy.
const TASK_TOKENS: usize = 512;

struct Task<'a> {
    /// One span, or several of one token each.
    spans: &'a [Span],
    tokens: Range<usize>,
    key_head: usize,
    output: Block<'a>,
    log_sum_exp: Block<'a>,
}

#[derive(Default)]
struct Scratch {
    keys: Panels,
    values: Panels,
    words: WordsBuffer,
    queries: Vec<f32>,
    scores: Vec<f32>,
    mixed: Vec<f32>,
    totals: Vec<f32>,
    log_totals: Vec<f32>,
}

pub(in crate::cpu) fn attend(
    qkv: Tensor<Cpu, 2>,
    cache: Option<&Tensor<Cpu, 2>>,
    heads: Heads,
    spans: &Spans,
) -> Attended<Cpu> {
    assert_eq!(qkv.dims(), [spans.tokens(), heads.width()], "the shape of qkv");
    let isa = Isa::for_dtype(qkv.dtype());
    let mut output = Output::new([spans.tokens(), heads.query_width()], qkv.dtype());
    let mut log_sum_exp = Output::new([spans.tokens(), heads.queries], DType::F32);
    let (qkv, cache) = (Held::new(qkv), cache.cloned().map(Held::new));
    let qkv = qkv.matrix();
    let kv =
        cache.as_ref().map_or_else(|| qkv.with_columns(heads.query_width()..heads.width()), Held::matrix);

    let (mut rest, mut tasks) = ([output.block(), log_sum_exp.block()], Vec::new());
    let mut later = spans.as_slice();
    while !later.is_empty() {
        let spans =
            later.split_off(..decode::task_length(later, heads).max(1)).expect("it counted these spans");
        for (_, tokens) in pieces(&(spans[0].queries.start..spans[spans.len() - 1].queries.end), TASK_TOKENS)
        {
            let [mut output, mut log_sum_exp] = rest.each_mut().map(|block| block.take_rows(tokens.len()));
            tasks.extend((0..heads.keys).map(|key_head| Task {
                spans,
                tokens: tokens.clone(),
                key_head,
                output: output.take_columns(heads.group() * heads.size),
                log_sum_exp: log_sum_exp.take_columns(heads.group()),
            }));
        }
    }
    tasks
        .into_par_iter()
        .for_each_init(Scratch::default, |scratch, task| task.run(isa, qkv, kv, heads, scratch));
    drop(rest);
    Attended { output: output.finish(), log_sum_exp: log_sum_exp.finish() }
}

impl Task<'_> {
    fn run(mut self, isa: Isa, qkv: Matrix<'_>, kv: Matrix<'_>, heads: Heads, scratch: &mut Scratch) {
        let span = &self.spans[0];
        if span.queries.len() == 1 {
            return decode::attend(
                isa,
                [qkv, kv],
                (heads, self.key_head),
                self.spans,
                [self.output, self.log_sum_exp],
            );
        }
        for stretch in stretches(span, self.tokens.clone(), heads) {
            self.run_stretch(isa, [qkv, kv], heads, stretch, scratch);
        }
    }

    fn run_stretch(
        &mut self,
        isa: Isa,
        [qkv, kv]: [Matrix<'_>; 2],
        heads: Heads,
        [tokens, seen]: [Range<usize>; 2],
        scratch: &mut Scratch,
    ) {
        let span = &self.spans[0];
        let Scratch { keys, values, words, queries, scores, mixed, totals, log_totals } = scratch;
        let (size, padded_size) = (heads.size, heads.size.next_multiple_of(MAX_LANES));
        let [key_rows, value_rows] = SpanRows::of_head(kv, heads, self.key_head, span);
        keys.pack(isa, Right::Transposed(&key_rows), 0..size, seen.clone());
        values.pack(isa, Right::Plain(&value_rows), seen.clone(), 0..size);

        for tile in Tile::cover(span, tokens, heads.group(), seen.start) {
            let (rows, stride) = (tile.rows(), tile.stride());
            tile.gather(isa, qkv, self.key_head, size, queries);
            let scores = room(scores, rows * stride);
            multiply(
                isa,
                words.rows(isa, queries, [rows, size], size),
                keys,
                tile.keys,
                scores,
                stride,
                Write::Replace,
            );

            totals.clear();
            log_totals.clear();
            for (row, scores) in scores.chunks_mut(stride).enumerate() {
                let (total, log_total) = tile.weigh(isa, heads, row, scores);
                totals.push(total);
                log_totals.push(log_total);
            }

            let (weights, mixed) =
                (words.rows(isa, scores, [rows, tile.keys], stride), room(mixed, rows * padded_size));
            multiply(isa, weights, values, size, mixed, padded_size, Write::Replace);
            mixed
                .chunks_mut(padded_size)
                .zip(&*totals)
                .for_each(|(mixed, total)| isa.scale(mixed, 1.0 / total));
            close_up(mixed, size, padded_size);
            self.output.push_rows(isa, mixed, tile.tokens.len(), tile.group * size);
            self.log_sum_exp.push_rows(isa, log_totals, tile.tokens.len(), tile.group);
        }
    }
}
