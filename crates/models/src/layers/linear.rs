use burn::tensor::Tensor;
use kernels::ops::{self, LinearTape, Ops};
use kernels::{Kernels, Part};

use super::Pass;

/// Frozen linear layers that share an input, and so run as one product.
#[derive(Debug)]
pub(crate) struct Linear<B: Kernels> {
    parts: Vec<Part<B>>,
    /// The first part's index among the model's linear layers.
    first: usize,
}

impl<B: Kernels> Linear<B> {
    pub fn new(parts: Vec<Part<B>>, first: usize) -> Self {
        Self { parts, first }
    }

    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, LinearTape<B>) {
        let adapted = |(layer, part): (usize, &Part<B>)| {
            let low_rank = pass.adapter.and_then(|adapter| {
                let mask = pass.training.and_then(|training| training.mask(adapter, layer));
                Some(adapter.low_rank(layer)?.with_dropout(mask))
            });
            part.clone().with_low_rank(low_rank)
        };
        let parts = (self.first..).zip(&self.parts).map(adapted).collect();
        ops::linear(x, parts, pass.adapter.map(|adapter| adapter.factors().clone()))
    }
}
