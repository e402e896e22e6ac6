use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Int, Tensor};

use super::{columns, log_sum_exp, rows, widen};
use crate::tensors::update;
use crate::{Attended, Heads, Span, Spans, indices};

/// `[tokens, count · width]` as f32 `[count, tokens, width]`.
fn by_head<B: Backend>(matrix: Tensor<B, 2>, count: usize) -> Tensor<B, 3> {
    let [tokens, width] = matrix.dims();
    widen(matrix).reshape([tokens, count, width / count]).swap_dims(0, 1)
}

fn by_token<B: Backend>(heads: Tensor<B, 3>) -> Tensor<B, 2> {
    heads.swap_dims(0, 1).flatten(1, 2)
}

fn keys_and_values<B: Backend>(qkv: &Tensor<B, 2>, heads: Heads) -> Tensor<B, 2> {
    columns(qkv, heads.query_width()..heads.width())
}

/// One span's operands, with keys and values repeated for each query head.
struct Sequence<B: Backend> {
    queries: Tensor<B, 3>,
    keys: Tensor<B, 3>,
    values: Tensor<B, 3>,
    key_rows: Tensor<B, 1, Int>,
    /// `[heads, queries, keys]`, scaled and masked.
    scores: Tensor<B, 3>,
}

impl<B: Backend> Sequence<B> {
    fn new(qkv: &Tensor<B, 2>, kv: &Tensor<B, 2>, heads: Heads, span: &Span) -> Self {
        let device = qkv.device();
        let key_rows = indices(&span.key_rows().map(|row| row as u32).collect::<Vec<_>>(), &device);
        let kv = by_head(kv.clone().select(0, key_rows.clone()), 2 * heads.keys);
        let [keys, values] = [0, heads.keys].map(|first| {
            let served: Vec<u32> =
                (0..heads.queries).map(|head| (first + head / heads.group()) as u32).collect();
            kv.clone().select(0, indices(&served, &device))
        });
        let queries =
            by_head(columns(&rows(qkv, span.queries.clone()), 0..heads.query_width()), heads.queries);
        let scores = queries.clone().matmul(keys.clone().swap_dims(1, 2)) * heads.score_scale();
        let (shape, history) = (scores.dims(), span.history() as i64);
        let key_positions =
            Tensor::<B, 1, Int>::arange(0..shape[2] as i64, &device).reshape([1, 1, shape[2]]);
        let positions = Tensor::arange(history..shape[2] as i64, &device).reshape([1, shape[1], 1]);
        let ages = positions.expand(shape) - key_positions.expand(shape);
        let window = heads.window.map_or(shape[2], |window| window.min(shape[2])) as i64;
        let hidden = ages.clone().lower_elem(0).bool_or(ages.greater_equal_elem(window));
        // Finite, because not every GPU compiler can spell an infinite constant.
        Self { queries, keys, values, key_rows, scores: scores.mask_fill(hidden, -1e30) }
    }
}

/// See [`Kernels::attend`](crate::Kernels::attend). Memory is quadratic in a span's length.
pub fn attend<B: Backend>(
    qkv: Tensor<B, 2>,
    cache: Option<&Tensor<B, 2>>,
    heads: Heads,
    spans: &Spans,
) -> Attended<B> {
    let kv = cache.cloned().unwrap_or_else(|| keys_and_values(&qkv, heads));
    let attend_span = |span| {
        let Sequence { scores, values, .. } = Sequence::new(&qkv, &kv, heads, span);
        let total = log_sum_exp(scores.clone());
        (by_token((scores - total.clone()).exp().matmul(values)), by_token(total))
    };
    let (outputs, totals) = spans.as_slice().iter().map(attend_span).unzip();
    Attended { output: Tensor::cat(outputs, 0).cast(qkv.dtype()), log_sum_exp: Tensor::cat(totals, 0) }
}

/// See [`Kernels::add_sinks`](crate::Kernels::add_sinks).
pub fn add_sinks<B: Backend>(attended: Attended<B>, sinks: &Tensor<B, 1>) -> Attended<B> {
    let (totals, [tokens, heads]) = (attended.log_sum_exp.clone(), attended.log_sum_exp.dims());
    let sinks = sinks.clone().unsqueeze::<2>().expand([tokens, heads]);
    let both = log_sum_exp(Tensor::stack::<3>(vec![totals.clone(), sinks], 2)).reshape([tokens, heads]);
    let output = by_head(attended.output.clone(), heads) * by_head((totals - both.clone()).exp(), heads);
    Attended { output: by_token(output).cast(attended.output.dtype()), log_sum_exp: both }
}

/// See [`Kernels::attend_backward`](crate::Kernels::attend_backward).
pub fn attend_backward<B: Backend>(
    qkv: Tensor<B, 2>,
    heads: Heads,
    spans: &Spans,
    attended: Attended<B>,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let kv = keys_and_values(&qkv, heads);
    let (mut d_queries, mut d_kv) = (Vec::new(), widen(kv.zeros_like()));
    for span in spans.as_slice() {
        let Sequence { queries, keys, values, key_rows, scores } = Sequence::new(&qkv, &kv, heads, span);
        let own = |matrix| by_head(rows(matrix, span.queries.clone()), heads.queries);
        let (weights, d_output) = ((scores - own(&attended.log_sum_exp)).exp(), own(&d_output));
        let d_weights = d_output.clone().matmul(values.swap_dims(1, 2));
        let mean_d_weight = (d_output.clone() * own(&attended.output)).sum_dim(2);
        let d_scores = weights.clone() * (d_weights - mean_d_weight) * heads.score_scale();
        d_queries.push(by_token(d_scores.clone().matmul(keys)));

        let length = key_rows.dims()[0];
        let both = vec![d_scores.swap_dims(1, 2).matmul(queries), weights.swap_dims(1, 2).matmul(d_output)];
        let grouped = Tensor::cat(both, 0).reshape([2 * heads.keys, heads.group(), length * heads.size]);
        let summed = grouped.sum_dim(1).reshape([2 * heads.keys, length, heads.size]);
        d_kv = d_kv.select_assign(0, key_rows, by_token(summed), IndexingUpdateOp::Add);
    }
    Tensor::cat(vec![Tensor::cat(d_queries, 0), d_kv], 1).cast(qkv.dtype())
}

/// See [`Kernels::cache_keys`](crate::Kernels::cache_keys).
pub fn cache_keys<B: Backend>(cache: &mut Tensor<B, 2>, qkv: Tensor<B, 2>, heads: Heads, spans: &Spans) {
    let kv = keys_and_values(&qkv, heads);
    for span in spans.as_slice() {
        let place = [span.keys.end - span.queries.len()..span.keys.end, 0..2 * heads.key_width()];
        update(cache, |cache| cache.slice_assign(place, rows(&kv, span.queries.clone())));
    }
}
