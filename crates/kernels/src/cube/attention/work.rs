//! The lists that tell each cube which rows are its own. Every layer of a batch shares them.

use std::any::TypeId;
use std::cmp::Reverse;

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::device::Device;
use cubecl::prelude::*;

use super::tile_sizes::TileSizes;
use crate::Spans;
use crate::cube::lists::{LATEST, List, Uploaded};
use crate::cube::matrix::Matrix;
use crate::cube::tile::Run;

/// A run of queries from one span.
#[derive(CubeType)]
pub(super) struct Queries {
    pub first: usize,
    pub count: usize,
    /// The first query's position in its sequence.
    pub position: usize,
    prefix_start: usize,
    prefix_len: usize,
    keys_start: usize,
}

#[cube]
impl Queries {
    pub fn read(list: &Array<u32>, index: usize) -> Queries {
        let at = 6 * index;
        Queries {
            first: list[at] as usize,
            count: list[at + 1] as usize,
            position: list[at + 2] as usize,
            prefix_start: list[at + 3] as usize,
            prefix_len: list[at + 4] as usize,
            keys_start: list[at + 5] as usize,
        }
    }

    /// The position of the first tile of keys that any of them sees.
    pub fn first_seen(&self, #[comptime] sizes: TileSizes) -> usize {
        let window = comptime!(sizes.heads.window.unwrap_or(0));
        let mut first = 0usize;
        if comptime!(window > 0) {
            first = (max(self.position + 1, window) - window) / sizes.columns * sizes.columns;
        }
        first
    }

    /// The rows of the keys from position `first` on.
    pub fn keys(&self, first: usize) -> Run {
        Run {
            first,
            last: self.position + self.count - 1,
            split: self.prefix_len,
            before: self.prefix_start,
            after: self.keys_start - self.prefix_len,
        }
    }
}

/// A run of keys from one span, and where its readers lie in the list.
#[derive(CubeType)]
pub(super) struct Keys {
    pub first: usize,
    pub end: usize,
    pub first_reader: usize,
    pub end_reader: usize,
}

#[cube]
impl Keys {
    pub fn read(list: &Array<u32>, index: usize) -> Keys {
        let at = 4 * index;
        Keys {
            first: list[at] as usize,
            end: list[at + 1] as usize,
            first_reader: list[at + 2] as usize,
            end_reader: list[at + 3] as usize,
        }
    }
}

/// Query rows that see a range of key rows, each as far as its own row.
#[derive(CubeType)]
pub(super) struct Reader {
    pub first: usize,
    pub end: usize,
    pub first_key: usize,
    pub end_key: usize,
}

#[cube]
impl Reader {
    pub fn read(list: &Array<u32>, index: usize) -> Reader {
        let at = 4 * index;
        Reader {
            first: list[at] as usize,
            end: list[at + 1] as usize,
            first_key: list[at + 2] as usize,
            end_key: list[at + 3] as usize,
        }
    }
}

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

/// The list on `beside`'s device. It is uploaded once for each batch.
pub(super) fn list<R: CubeRuntime>(beside: &Matrix<R>, spans: &Spans, list: List) -> ArrayArg<R> {
    let (client, device) = (beside.client().clone(), beside.0.device.clone());
    let key = (TypeId::of::<R>(), device.to_id(), list);
    let handle = LATEST.with_borrow_mut(|latest| {
        latest.retain(|uploaded| uploaded.spans == *spans);
        if let Some(uploaded) = latest.iter().find(|uploaded| uploaded.key == key) {
            return uploaded.handle.clone();
        }
        let narrow = |words: Vec<usize>| words.into_iter().map(|word| word as u32).collect();
        let words: Vec<u32> = match list {
            List::Queries(rows) => narrow(queries(spans, rows)),
            List::Keys(rows) => narrow(keys(spans, rows)),
            List::CacheRows => spans.new_key_rows(),
        };
        let handle = client.create_from_slice(bytemuck::cast_slice(&words));
        latest.push(Uploaded { key, spans: spans.clone(), handle: handle.clone() });
        handle
    });
    let shape = Shape::from([handle.size_in_used() as usize / 4]);
    CubeTensor::new_contiguous(client, device, shape, handle, DType::U32).into_array_arg()
}
