//! Decoding passes that a backend may replay in place of launching each kernel again.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::{Rotary, Spans};

/// All that may differ between two passes over the same model and cache.
#[derive(Debug)]
pub struct DecodingPass<'a, B: Backend> {
    /// The new tokens' embeddings.
    pub embedded: &'a Tensor<B, 2>,
    /// Their rows of each rotary table.
    pub rotary: &'a [Rotary<B>],
    /// Where they lie in the cache.
    pub spans: &'a Spans,
    /// The rows of the cache.
    pub cache_rows: usize,
    /// The adapter's buffer.
    pub factors: Option<&'a Tensor<B, 1>>,
}

/// What a backend keeps of earlier passes over one model and cache.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Replays {
    #[cfg(feature = "cuda")]
    pub(crate) recordings: crate::cube::cuda::Recordings,
}
