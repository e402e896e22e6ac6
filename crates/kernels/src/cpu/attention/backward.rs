use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{SpanRows, Tile, close_up, room};
use crate::cpu::gemm::{Panels, Right, WordsBuffer, Write, multiply};
use crate::cpu::matrix::{Held, Matrix};
use crate::cpu::output::{Block, Output};
use crate::cpu::simd::{Isa, MAX_LANES};
use crate::{Attended, Cpu, Heads, Span, Spans};

#[derive(Clone, Copy)]
struct Operands<'a> {
    isa: Isa,
    heads: Heads,
    qkv: Matrix<'a>,
    output: Matrix<'a>,
    log_sum_exp: Matrix<'a>,
    d_output: Matrix<'a>,
}

/// One key head of a family. One task sums all of a shared prefix's gradient, in a fixed order.
struct Task<'a> {
    family: &'a [Span],
    key_head: usize,
    d_queries: Block<'a>,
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
    /// The gradients of one span's keys and values, by position.
    span_sums: [Vec<f32>; 2],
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

    let (mut rest, mut tasks) = (d_qkv.block(), Vec::new());
    for family in spans.families() {
        let mut rows = rest.take_rows(family.iter().map(|span| span.queries.len()).sum());
        let mut d_queries = rows.take_columns(heads.query_width());
        let mut d_keys_and_values = [(); 2].map(|()| rows.take_columns(heads.key_width()));
        tasks.extend((0..heads.keys).map(|key_head| Task {
            family,
            key_head,
            d_queries: d_queries.take_columns(heads.group() * heads.size),
            d_keys_and_values: d_keys_and_values.each_mut().map(|block| block.take_columns(heads.size)),
        }));
    }
    tasks.into_par_iter().for_each_init(Scratch::default, |scratch, task| task.run(operands, scratch));
    drop(rest);
    d_qkv.finish()
}

impl Task<'_> {
    fn run(mut self, operands: Operands<'_>, scratch: &mut Scratch) {
        let Operands { isa, heads, qkv, .. } = operands;
        let (size, padded_size) = (heads.size, heads.size.next_multiple_of(MAX_LANES));
        let (first_row, rows) = (self.family[0].queries.start, self.d_queries.rows());
        let kv = qkv.with_columns(heads.query_width()..heads.width());
        let mut family_sums = [(); 2].map(|()| vec![0.0; rows * size]);

        for span in self.family {
            let seen = span.history() + span.queries.len();
            let [keys, values] = SpanRows::of_head(kv, heads, self.key_head, span);
            scratch.keys_transposed.pack(isa, Right::Transposed(&keys), 0..size, 0..seen);
            scratch.values_transposed.pack(isa, Right::Transposed(&values), 0..size, 0..seen);
            scratch.keys.pack(isa, Right::Plain(&keys), 0..seen, 0..size);
            scratch.span_sums.iter_mut().for_each(|sums| room(sums, seen * padded_size).fill(0.0));

            for tile in Tile::cover(span, span.queries.clone(), heads.group()) {
                self.find_score_gradients(operands, &tile, scratch);
                self.spread_score_gradients(operands, &tile, scratch);
            }
            for (family_sums, span_sums) in family_sums.iter_mut().zip(&scratch.span_sums) {
                for (row, sums) in span.key_rows().zip(span_sums.chunks(padded_size)) {
                    isa.add(&mut family_sums[(row - first_row) * size..][..size], sums);
                }
            }
        }
        for (block, sums) in self.d_keys_and_values.iter_mut().zip(&family_sums) {
            block.push_rows(isa, sums, rows, size);
        }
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
    fn spread_score_gradients(&mut self, operands: Operands<'_>, tile: &Tile, scratch: &mut Scratch) {
        let Scratch {
            keys,
            tile_rows,
            words,
            queries,
            d_output,
            weights,
            d_scores,
            d_queries,
            span_sums,
            ..
        } = scratch;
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
