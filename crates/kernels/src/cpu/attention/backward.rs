use std::cell::RefCell;
use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{SpanRows, Tile, close_up, first_needed, room, stretches};
use crate::cpu::gemm::{Panels, Right, WordsBuffer, Write, multiply};
use crate::cpu::matrix::{Held, Matrix};
use crate::cpu::output::{Block, Output};
use crate::rows::pieces;
use crate::simd::{Isa, MAX_LANES};
use crate::{Attended, Cpu, Heads, Span, Spans};

/// A longer span is cut into tasks. A 7B model has four key heads, which alone would leave most cores idle.
const TASK_TOKENS: usize = 256;
/// Each running task holds gradients for all the keys that it sees, so a large family takes turns.
const MOST_TASKS_AT_ONCE: usize = 8;

#[derive(Clone, Copy)]
struct Operands<'a> {
    isa: Isa,
    heads: Heads,
    qkv: Matrix<'a>,
    output: Matrix<'a>,
    log_sum_exp: Matrix<'a>,
    d_output: Matrix<'a>,
}

/// One key head of some of a span's queries.
struct Task<'a> {
    span: &'a Span,
    tokens: Range<usize>,
    key_head: usize,
    d_queries: Block<'a>,
}

/// One key head of spans that share prefixes. Their keys' gradients are added up in a fixed order.
struct Family<'a> {
    tasks: Vec<Task<'a>>,
    d_keys_and_values: [Block<'a>; 2],
}

#[derive(Default)]
struct Scratch {
    keys_transposed: Panels,
    values_transposed: Panels,
    keys: Panels,
    tile_rows: Panels,
    words: WordsBuffer,
    /// A tile's rows of each operand.
    queries: Vec<f32>,
    output: Vec<f32>,
    d_output: Vec<f32>,
    log_totals: Vec<f32>,
    weights: Vec<f32>,
    d_scores: Vec<f32>,
    d_queries: Vec<f32>,
}

pub(in crate::cpu) fn attend_backward(
    qkv: Tensor<Cpu, 2>,
    heads: Heads,
    spans: &Spans,
    attended: Attended<Cpu>,
    d_output: Tensor<Cpu, 2>,
) -> Tensor<Cpu, 2> {
    assert_eq!(qkv.dims(), [spans.tokens(), heads.width()], "the shape of qkv");
    assert_eq!(d_output.dims(), attended.output.dims(), "the output gradient's shape");
    let (isa, mut d_qkv) = (Isa::for_dtype(qkv.dtype()), Output::new(qkv.dims(), qkv.dtype()));
    let held = [qkv, attended.output, attended.log_sum_exp, d_output].map(Held::new);
    let [qkv, output, log_sum_exp, d_output] = held.each_ref().map(Held::matrix);
    let operands = Operands { isa, heads, qkv, output, log_sum_exp, d_output };

    let (mut rest, mut families) = (d_qkv.block(), Vec::new());
    for spans in spans.families() {
        let mut rows = rest.take_rows(spans.iter().map(|span| span.queries.len()).sum());
        let mut d_queries = rows.take_columns(heads.query_width());
        let mut d_keys_and_values = [(); 2].map(|()| rows.take_columns(heads.key_width()));
        for key_head in 0..heads.keys {
            let mut d_queries = d_queries.take_columns(heads.group() * heads.size);
            families.push(Family {
                tasks: (spans.iter())
                    .flat_map(|span| pieces(&span.queries, TASK_TOKENS).map(move |(_, own)| (span, own)))
                    .map(|(span, tokens)| Task {
                        d_queries: d_queries.take_rows(tokens.len()),
                        span,
                        tokens,
                        key_head,
                    })
                    .collect(),
                d_keys_and_values: d_keys_and_values.each_mut().map(|block| block.take_columns(heads.size)),
            });
        }
    }
    families.into_par_iter().with_max_len(1).for_each(|family| family.run(operands));
    drop(rest);
    d_qkv.finish()
}

thread_local! {
    // Never borrowed twice: a task does not call back into rayon.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl<'a> Family<'a> {
    fn run(mut self, operands: Operands<'_>) {
        let (isa, size) = (operands.isa, operands.heads.size);
        let (first_row, rows) = (self.tasks[0].span.queries.start, self.d_keys_and_values[0].rows());
        let run =
            |task: Task<'a>| (task.span, SCRATCH.with_borrow_mut(|scratch| task.run(operands, scratch)));
        let mut totals = [(); 2].map(|()| vec![0.0; rows * size]);
        let at_once = rayon::current_num_threads().min(MOST_TASKS_AT_ONCE);
        while !self.tasks.is_empty() {
            let wave: Vec<_> = self.tasks.drain(..self.tasks.len().min(at_once)).collect();
            let found: Vec<_> = wave.into_par_iter().with_max_len(1).map(run).collect();
            for (span, (first_seen, sums)) in found {
                for (totals, sums) in totals.iter_mut().zip(sums) {
                    for (row, sums) in
                        span.key_rows().skip(first_seen).zip(sums.chunks(size.next_multiple_of(MAX_LANES)))
                    {
                        isa.add(&mut totals[(row - first_row) * size..][..size], sums);
                    }
                }
            }
        }
        for (block, totals) in self.d_keys_and_values.iter_mut().zip(totals) {
            block.push_rows(isa, &totals, rows, size);
        }
    }
}

impl Task<'_> {
    /// Writes the queries' gradients. Returns the first position that it saw, and the keys' and the values' gradients from there.
    fn run(mut self, operands: Operands<'_>, scratch: &mut Scratch) -> (usize, [Vec<f32>; 2]) {
        let (Operands { isa, heads, qkv, .. }, span) = (operands, self.span);
        let (size, end) = (heads.size, span.position(self.tokens.end));
        let first_seen = first_needed(heads, span.position(self.tokens.start));
        let kv = qkv.with_columns(heads.query_width()..heads.width());
        let [keys, values] = SpanRows::of_head(kv, heads, self.key_head, span);
        let padded_size = size.next_multiple_of(MAX_LANES);
        let mut sums = [(); 2].map(|()| vec![0.0; (end - first_seen) * padded_size]);
        for [tokens, seen] in stretches(span, self.tokens.clone(), heads) {
            scratch.keys_transposed.pack(isa, Right::Transposed(&keys), 0..size, seen.clone());
            scratch.values_transposed.pack(isa, Right::Transposed(&values), 0..size, seen.clone());
            scratch.keys.pack(isa, Right::Plain(&keys), seen.clone(), 0..size);
            for tile in Tile::cover(span, tokens, heads.group(), seen.start) {
                let sums = sums.each_mut().map(|all| &mut all[(seen.start - first_seen) * padded_size..]);
                self.find_score_gradients(operands, &tile, scratch);
                self.spread_score_gradients(operands, &tile, scratch, sums);
            }
        }
        (first_seen, sums)
    }

    /// Computes the tile's softmax weights again, and the gradient of its unscaled scores.
    fn find_score_gradients(&self, operands: Operands<'_>, tile: &Tile, scratch: &mut Scratch) {
        let Operands { isa, heads, .. } = operands;
        let Scratch { words, queries, output, d_output, log_totals, weights, d_scores, .. } = scratch;
        let (rows, stride, size, scale) = (tile.rows(), tile.stride(), heads.size, heads.score_scale());
        tile.gather(isa, operands.qkv, self.key_head, size, queries);
        tile.gather(isa, operands.output, self.key_head, size, output);
        tile.gather(isa, operands.d_output, self.key_head, size, d_output);
        tile.gather(isa, operands.log_sum_exp, self.key_head, 1, log_totals);

        let (weights, d_scores) = (room(weights, rows * stride), room(d_scores, rows * stride));
        let left = words.rows(isa, queries, [rows, size], size);
        multiply(isa, left, &scratch.keys_transposed, tile.keys, weights, stride, Write::Replace);
        let left = words.rows(isa, d_output, [rows, size], size);
        multiply(isa, left, &scratch.values_transposed, tile.keys, d_scores, stride, Write::Replace);

        for (row, (weights, d_scores)) in
            weights.chunks_mut(stride).zip(d_scores.chunks_mut(stride)).enumerate()
        {
            tile.mask(heads, row, weights);
            isa.exp_and_sum(weights, scale, log_totals[row]);
            let own = row * size..(row + 1) * size;
            let mean = isa.dot(&d_output[own.clone()], &output[own]);
            isa.softmax_backward(weights, d_scores, mean, scale);
        }
    }

    /// Writes the tile's query gradients, and adds to those of the keys and values.
    fn spread_score_gradients(
        &mut self,
        operands: Operands<'_>,
        tile: &Tile,
        scratch: &mut Scratch,
        span_sums: [&mut [f32]; 2],
    ) {
        let Scratch { keys, tile_rows, words, queries, d_output, weights, d_scores, d_queries, .. } = scratch;
        let (isa, size) = (operands.isa, operands.heads.size);
        let (shape, stride, padded_size) =
            ([tile.rows(), tile.keys], tile.stride(), size.next_multiple_of(MAX_LANES));

        let d_queries = room(d_queries, tile.rows() * padded_size);
        multiply(
            isa,
            words.rows(isa, d_scores, shape, stride),
            keys,
            size,
            d_queries,
            padded_size,
            Write::Replace,
        );
        close_up(d_queries, size, padded_size);
        self.d_queries.push_rows(isa, d_queries, tile.tokens.len(), tile.group * size);

        for ((by_key, by_query), sums) in
            [(d_scores, queries), (weights, d_output)].into_iter().zip(span_sums)
        {
            tile_rows.pack(isa, Right::Plain(&Matrix::new(by_query, size)), 0..tile.rows(), 0..size);
            multiply(
                isa,
                words.columns(isa, by_key, shape, stride),
                tile_rows,
                size,
                sums,
                padded_size,
                Write::Add,
            );
        }
    }
}
