//! The layout of attention heads, and their rotary embedding.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use crate::{floats, indices};

/// The columns of a `qkv` matrix: all query heads, then all key heads, then all value heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Heads {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads, and of value heads. Each serves a run of neighbouring query heads.
    pub keys: usize,
    /// The width of a head.
    pub size: usize,
    /// A query sees at most this many keys, its own and those just before it.
    pub window: Option<usize>,
}

impl Heads {
    /// `keys` must divide `queries`.
    pub fn new(queries: usize, keys: usize, size: usize) -> Self {
        assert!(queries > 0 && size > 0 && queries.is_multiple_of(keys), "{queries} over {keys} heads");
        Self { queries, keys, size, window: None }
    }

    /// Sets the sliding [`window`](Self::window).
    pub fn within(self, window: Option<usize>) -> Self {
        assert_ne!(window, Some(0), "a query sees its own key");
        Self { window, ..self }
    }

    /// The keys that have left the window of a query with `seen` keys up to its own.
    pub(crate) fn forgotten(&self, seen: usize) -> usize {
        self.window.map_or(0, |window| seen.saturating_sub(window))
    }

    /// The query heads that share a key head.
    pub fn group(&self) -> usize {
        self.queries / self.keys
    }

    /// The width of all query heads, which is also that of attention's output.
    pub fn query_width(&self) -> usize {
        self.queries * self.size
    }

    /// The width of all key heads, and of all value heads.
    pub fn key_width(&self) -> usize {
        self.keys * self.size
    }

    /// The width of a `qkv` matrix.
    pub fn width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }

    pub(crate) fn score_scale(&self) -> f32 {
        1.0 / (self.size as f32).sqrt()
    }
}

/// What happens to query and key heads before attention: an optional RMS norm, then a rotation.
#[derive(Debug, Clone)]
pub struct Rotary<B: Backend> {
    /// `[tokens, 2·pairs]`, f32: each token's cosines, then its sines.
    pub(crate) table: Tensor<B, 2>,
    pub(crate) norms: Option<HeadNorms<B>>,
}

#[derive(Debug, Clone)]
pub(crate) struct HeadNorms<B: Backend> {
    pub query: Tensor<B, 1>,
    pub key: Tensor<B, 1>,
    pub epsilon: f32,
}

impl<B: Backend> Rotary<B> {
    /// Turns elements `i` and `i + frequencies.len()` of each head by `position · frequencies[i]`.
    /// The rest of a wider head is left as it is.
    pub fn new(positions: &[u32], frequencies: &[f32], device: &B::Device) -> Self {
        let pairs = frequencies.len();
        let mut table = vec![0.0; positions.len() * 2 * pairs];
        for (row, position) in table.chunks_mut(2 * pairs).zip(positions) {
            for (pair, frequency) in frequencies.iter().enumerate() {
                // The angle is rounded to f32 first, as transformers rounds it.
                (row[pairs + pair], row[pair]) = (*position as f32 * frequency).sin_cos();
            }
        }
        Self { table: floats(table, [positions.len(), 2 * pairs], DType::F32, device), norms: None }
    }

    /// The embedding of `positions`, from one whose `i`th row is that of position `i`. This costs the
    /// host nothing, where making a batch's sines would keep a GPU waiting.
    pub fn at(&self, positions: &[u32]) -> Self {
        assert!(
            positions.iter().all(|position| (*position as usize) < self.rows()),
            "a position is too late"
        );
        let table = self.table.clone().select(0, indices(positions, &self.table.device()));
        Self { table, norms: self.norms.clone() }
    }

    /// Its rows, and then those of `other`.
    pub fn followed_by(self, other: Self) -> Self {
        Self { table: Tensor::cat(vec![self.table, other.table], 0), ..self }
    }

    /// The tokens that it covers.
    pub fn rows(&self) -> usize {
        self.table.dims()[0]
    }

    /// Lengthens the turned elements by `gain`, as YaRN does.
    pub fn scaled(self, gain: f32) -> Self {
        if gain == 1.0 { self } else { Self { table: self.table * gain, ..self } }
    }

    /// Normalises each head first, with these f32 `[size]` weights.
    pub fn with_norms(self, query: Tensor<B, 1>, key: Tensor<B, 1>, epsilon: f32) -> Self {
        Self { norms: Some(HeadNorms { query, key, epsilon }), ..self }
    }

    /// Whether the backward pass needs the forward pass's input.
    pub fn normalises(&self) -> bool {
        self.norms.is_some()
    }

    pub(crate) fn pairs(&self) -> usize {
        self.table.dims()[1] / 2
    }
}
