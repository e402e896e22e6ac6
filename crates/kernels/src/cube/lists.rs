//! The lists that tell each of attention's blocks which rows are its own. Every layer of a batch shares them.

use std::any::TypeId;
use std::cmp::Reverse;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::device::Device;

use super::matrix::Matrix;
pub(super) use super::uploaded::List;
use super::uploaded::{LATEST, Uploaded};
use crate::Spans;

/// The longest runs come first, so that the last cubes to start are the quickest.
fn queries(spans: &Spans, rows: usize) -> Vec<usize> {
    let mut runs = Vec::new();
    for span in spans.as_slice() {
        for first in span.queries.clone().step_by(rows) {
            let (count, position) =
                (rows.min(span.queries.end - first), span.history() + first - span.queries.start);
            runs.push([first, count, position, span.prefix.start, span.prefix.len(), span.keys.start]);
        }
    }
    runs.sort_by_key(|run| Reverse(run[2]));
    runs.concat()
}

fn keys(spans: &Spans, rows: usize) -> Vec<usize> {
    let sharing: Vec<_> = spans.as_slice().iter().filter(|span| !span.prefix.is_empty()).collect();
    let mut runs = Vec::new();
    for span in spans.as_slice() {
        assert_eq!(span.keys, span.queries, "cached attention has no gradient");
        for first in span.keys.clone().step_by(rows) {
            let end = span.keys.end.min(first + rows);
            let mut readers = vec![[first, span.queries.end, first, end]];
            for other in sharing.iter().filter(|other| other.prefix.start < end && first < other.prefix.end) {
                readers.push([other.queries.start, other.queries.end, other.prefix.start, other.prefix.end]);
            }
            runs.push((first, end, readers));
        }
    }
    runs.sort_by_key(|(.., readers)| {
        Reverse(readers.iter().map(|reader| reader[1] - reader[0]).sum::<usize>())
    });
    let (mut list, mut next) = (Vec::new(), runs.len());
    for (first, end, readers) in &runs {
        list.extend([*first, *end, next, next + readers.len()]);
        next += readers.len();
    }
    list.extend(runs.into_iter().flat_map(|(.., readers)| readers.concat()));
    list
}

/// The number of runs of up to `rows` rows.
pub(super) fn runs(spans: &Spans, rows: usize) -> usize {
    spans.as_slice().iter().map(|span| span.queries.len().div_ceil(rows)).sum()
}

pub(super) fn words(spans: &Spans, list: List) -> Vec<u32> {
    let numbers = match list {
        List::Queries(rows) => queries(spans, rows),
        List::Keys(rows) => keys(spans, rows),
        List::CacheRows => return spans.new_key_rows(),
        #[cfg(feature = "cuda")]
        List::Pieces(pieces) => pieces.list(spans),
    };
    numbers.into_iter().map(|number| number as u32).collect()
}

/// The lists that the latest batch has needed.
#[cfg(feature = "cuda")]
pub(super) fn lists_in_use() -> Vec<List> {
    LATEST.with_borrow(|latest| latest.iter().map(|uploaded| uploaded.key.2).collect())
}

/// The list on `beside`'s device. It is uploaded once for each batch.
pub(super) fn list<R: CubeRuntime>(beside: &Matrix<R>, spans: &Spans, list: List) -> Matrix<R> {
    let key = (TypeId::of::<R>(), beside.0.device.to_id(), list);
    let handle = LATEST.with_borrow_mut(|latest| {
        latest.retain(|uploaded| uploaded.spans == *spans);
        if let Some(uploaded) = latest.iter().find(|uploaded| uploaded.key == key) {
            return uploaded.handle.clone();
        }
        let handle = beside.words(&words(spans, list)).0.handle;
        latest.push(Uploaded { key, spans: spans.clone(), handle: handle.clone() });
        handle
    });
    let length = handle.size_in_used() as usize / size_of::<u32>();
    beside.over(handle, [1, length], DType::U32)
}
