//! Causal attention over spans, in tiles, so that memory is linear in length.

mod backward;
mod forward;
mod sinks;
mod tile_sizes;
mod work;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

#[cfg(feature = "cuda")]
use super::cuda::attention::Attention;
use super::grid::units;
use super::lists::{List, list, runs};
use super::matrix::{Matrix, Rows};
use crate::{Heads, Spans};
use backward::{attend_backward_groups_kernel, attend_backward_keys_kernel, attend_backward_queries_kernel};
use forward::attend_kernel;
pub(super) use sinks::add_sinks;
use tile_sizes::TileSizes;

/// Panics unless `qkv` has a row for each query, and `kv` one for each key.
fn check<R: CubeRuntime>(qkv: &Matrix<R>, kv: &Matrix<R>, heads: Heads, spans: &Spans) {
    assert_eq!((qkv.rows(), qkv.columns(), qkv.dtype()), (spans.tokens(), heads.width(), kv.dtype()), "qkv");
    assert!(spans.as_slice().iter().all(|span| span.keys.end <= kv.rows()), "a span's keys are missing");
}

/// The output and its log-denominators, or nothing if a head is too large for shared memory.
pub(super) fn forward<R: CubeRuntime>(
    qkv: &Matrix<R>,
    cache: Option<&Matrix<R>>,
    heads: Heads,
    spans: &Spans,
) -> Option<[Matrix<R>; 2]> {
    let (kv, key_column) = cache.map_or((qkv, heads.query_width()), |cache| (cache, 0));
    check(qkv, kv, heads, spans);
    assert_eq!(kv.columns(), key_column + 2 * heads.key_width(), "the cache's width");
    let output = qkv.empty_rows(heads.query_width());
    let log_sum_exp = qkv.empty([qkv.rows(), heads.queries], DType::F32);
    #[cfg(feature = "cuda")]
    if let Some(attention) = Attention::of(qkv, heads) {
        // SAFETY: the inputs were just checked, and the results made to fit them.
        unsafe { attention.forward(qkv, cache, spans, [&output, &log_sum_exp]) };
        return Some([output, log_sum_exp]);
    }
    let sizes = TileSizes::forward(qkv, heads)?;
    let (rows, vector) = (sizes.tiling.cube_rows(), Matrix::vector_size(&[qkv, kv], &[heads.size]));
    // SAFETY: the list names only the spans' rows, which were just checked.
    unsafe {
        attend_kernel::launch_unchecked(
            qkv.client(),
            CubeCount::new_2d(heads.queries as u32, runs(spans, rows) as u32),
            sizes.tiling.cube_dim(),
            vector,
            qkv.argument_using(vector, output.values()),
            kv.argument_using(vector, spans.keys_seen() * 2 * heads.key_width()),
            list(qkv, spans, List::Queries(rows)).array_using(0),
            output.argument(vector),
            log_sum_exp.argument(1),
            key_column,
            sizes,
            qkv.dtype().into(),
        );
    }
    Some([output, log_sum_exp])
}

/// The gradient of `qkv`, or nothing if a head is too large for shared memory.
pub(super) fn backward<R: CubeRuntime>(
    qkv: &Matrix<R>,
    heads: Heads,
    spans: &Spans,
    [output, log_sum_exp]: [Matrix<R>; 2],
    d_output: Matrix<R>,
) -> Option<Matrix<R>> {
    check(qkv, qkv, heads, spans);
    let (client, tokens, dtype) = (qkv.client(), qkv.rows(), qkv.dtype());
    let [output, d_output] =
        [output, d_output].map(|matrix| matrix.expect([tokens, heads.query_width()], dtype));
    let log_sum_exp = log_sum_exp.expect([tokens, heads.queries], DType::F32);
    let d_qkv = qkv.empty_rows(heads.width());
    #[cfg(feature = "cuda")]
    if let Some(attention) = Attention::of(qkv, heads) {
        // SAFETY: the inputs were just checked, and the result made to fit them.
        let parts = unsafe { attention.backward([qkv, &output, &log_sum_exp, &d_output], spans, &d_qkv) };
        parts.inspect(|parts| add_groups(parts, heads, &d_qkv));
        return Some(d_qkv);
    }
    let sizes = TileSizes::backward(qkv, heads)?;
    let (rows, vector) =
        (sizes.tiling.cube_rows(), Matrix::vector_size(&[qkv, &output, &d_output], &[heads.size]));
    let runs = runs(spans, rows) as u32;
    let overlaps = qkv.empty([tokens, heads.queries], DType::F32);
    let parts = qkv.scratch([tokens, 2 * heads.query_width()], DType::F32);
    // SAFETY: the lists name only the spans' rows, and every shape was just checked.
    unsafe {
        attend_backward_queries_kernel::launch_unchecked(
            client,
            CubeCount::new_2d(heads.queries as u32, runs),
            sizes.tiling.cube_dim(),
            vector,
            qkv.argument(vector),
            output.argument(vector),
            d_output.argument(vector),
            log_sum_exp.argument(1),
            list(qkv, spans, List::Queries(rows)).array_using(0),
            overlaps.argument(1),
            d_qkv.argument(vector),
            sizes,
            dtype.into(),
        );
        attend_backward_keys_kernel::launch_unchecked(
            client,
            CubeCount::new_2d((heads.queries * sizes.width / sizes.slice()) as u32, runs),
            sizes.tiling.cube_dim(),
            vector,
            qkv.argument(vector),
            d_output.argument(vector),
            log_sum_exp.argument(1),
            overlaps.argument(1),
            list(qkv, spans, List::Keys(rows)).array_using(0),
            parts.argument(1),
            sizes,
            dtype.into(),
        );
    }
    add_groups(&parts, heads, &d_qkv);
    Some(d_qkv)
}

/// Writes the keys' and values' gradients, from each query head's part of them.
fn add_groups<R: CubeRuntime>(parts: &Matrix<R>, heads: Heads, d_qkv: &Matrix<R>) {
    let (tokens, vector) = (d_qkv.rows(), Matrix::vector_size(&[d_qkv], &[heads.size]));
    assert_eq!(
        [parts.rows(), parts.columns(), d_qkv.columns()],
        [tokens, 2 * heads.query_width(), heads.width()]
    );
    let (count, dim) = units(tokens * 2 * heads.key_width() / vector);
    // SAFETY: the shapes were just checked.
    unsafe {
        attend_backward_groups_kernel::launch_unchecked(
            d_qkv.client(),
            count,
            dim,
            vector,
            parts.argument(vector),
            d_qkv.argument_using(vector, tokens * 2 * heads.key_width()),
            tokens,
            heads,
            d_qkv.dtype().into(),
        );
    }
}

#[cube(launch_unchecked)]
fn cache_keys_kernel<E: Float, N: Size>(
    qkv: &Rows<Vector<E, N>>,
    cache_rows: &Array<u32>,
    cache: &mut Rows<Vector<E, N>>,
    first_column: usize,
    vectors: usize,
    #[define(E)] _dtype: StorageType,
) {
    let row = ABSOLUTE_POS / vectors;
    let column = ABSOLUTE_POS % vectors;
    if row < cache_rows.len() {
        cache.set(cache_rows[row] as usize, column, qkv.get(row, first_column + column));
    }
}

pub(super) fn cache_keys<R: CubeRuntime>(cache: &Matrix<R>, qkv: &Matrix<R>, heads: Heads, spans: &Spans) {
    check(qkv, cache, heads, spans);
    assert_eq!(cache.columns(), 2 * heads.key_width(), "the cache's width");
    let vector = Matrix::vector_size(&[qkv, cache], &[heads.size]);
    let vectors = cache.columns() / vector;
    let (count, dim) = units(qkv.rows() * vectors);
    // SAFETY: the list names only the spans' rows, which were just checked.
    unsafe {
        cache_keys_kernel::launch_unchecked(
            qkv.client(),
            count,
            dim,
            vector,
            qkv.argument(vector),
            list(qkv, spans, List::CacheRows).array_using(0),
            cache.argument(vector),
            heads.query_width() / vector,
            vectors,
            qkv.dtype().into(),
        );
    }
}
