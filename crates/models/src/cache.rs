//! Generation: the keys and values of tokens already read, and the pass that extends them.

use burn::tensor::{DType, Tensor};
use kernels::{Kernels, Part, indices, ops};
use lora::Adapter;

use crate::{Model, Tokens};

/// Rows of keys and values, one for each token, in every layer. The caller shares the rows out
/// among sequences, through each batch's [`Span::cached`](kernels::Span::cached).
#[derive(Debug)]
pub struct Cache<B: Kernels> {
    layers: Vec<Tensor<B, 2>>,
}

impl<B: Kernels> Model<B> {
    /// An empty cache with room for `rows` tokens.
    pub fn cache(&self, rows: usize) -> Cache<B> {
        let shape = [rows, 2 * self.config.attention.heads.key_width()];
        Cache {
            layers: self
                .layers
                .iter()
                .map(|_| Tensor::zeros(shape, (&self.device(), self.dtype())))
                .collect(),
        }
    }

    /// The memory that each token takes in a cache.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.layers.len() * 2 * self.config.attention.heads.key_width() * self.dtype().size()
    }

    /// Reads `tokens` into `cache`, and returns the f32 logits of what follows each span's last token.
    pub fn next_logits(
        &self,
        tokens: &Tokens,
        adapter: Option<&Adapter<B>>,
        cache: &mut Cache<B>,
    ) -> Tensor<B, 2> {
        let (spans, room) = (tokens.spans.as_slice(), cache.layers[0].dims()[0]);
        assert!(spans.iter().all(|span| span.keys.end <= room), "a span lies outside the cache");
        let pass = self.pass(tokens, adapter, None);
        let mut stream = self.embed(tokens);
        for (layer, cache) in self.layers.iter().zip(&mut cache.layers) {
            stream = layer.forward_cached(stream, &pass, cache);
        }
        let last_rows: Vec<u32> = spans.iter().map(|span| span.queries.end as u32 - 1).collect();
        let [_, hidden] = stream.normalise(&self.norm);
        let hidden = hidden.select(0, indices(&last_rows, &self.device()));
        ops::linear(hidden, vec![Part::new(self.head.clone(), None)], None).0.cast(DType::F32)
    }
}
