//! The operands of a product in which each row has its own expert's weight.

use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor};

use crate::{LowRank, Part, Projection, Routing, Weight};

/// A frozen matrix for each expert, from [`Kernels::experts`](crate::Kernels::experts). Clones share them.
#[derive(Debug, Clone)]
pub struct Experts<B: Backend> {
    pub(crate) matrices: Arc<[Weight<B>]>,
    /// Each one's f32 bias, or none at all.
    pub(crate) biases: Arc<[Tensor<B, 1>]>,
    /// Where they lie, if one kernel can multiply by them all.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) addresses: Option<Tensor<B, 1, Int>>,
}

impl<B: Backend> Experts<B> {
    pub(crate) fn new(matrices: Vec<Weight<B>>) -> Self {
        let dims = matrices.first().expect("there is an expert").dims();
        assert!(matrices.iter().all(|matrix| matrix.dims() == dims), "the experts' shapes differ");
        Self { matrices: matrices.into(), biases: Arc::default(), addresses: None }
    }

    /// Gives each expert an f32 bias. They are then multiplied in turn on every backend.
    pub fn with_biases(self, biases: Vec<Tensor<B, 1>>) -> Self {
        assert_eq!(biases.len(), self.matrices.len(), "each expert has a bias");
        Self { biases: biases.into(), addresses: None, ..self }
    }
}

/// What the input of an [`ExpertProjection`] has a row for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputRows {
    /// Each token.
    Tokens,
    /// Each of the routing's rows, as the output has.
    Sorted,
}

/// `x·Wᵀ + scale·x·Aᵀ·Bᵀ` for each of a routing's rows, with the matrices of that row's expert.
#[derive(Debug, Clone)]
pub struct ExpertProjection<B: Backend> {
    pub(crate) experts: Experts<B>,
    pub(crate) routing: Routing<B>,
    pub(crate) input: InputRows,
    /// The first expert's, and the buffer in which the others follow it.
    pub(crate) adapters: Option<(LowRank, Tensor<B, 1>)>,
}

impl<B: Backend> ExpertProjection<B> {
    /// Without adapters.
    pub fn new(experts: Experts<B>, routing: Routing<B>, input: InputRows) -> Self {
        assert_eq!(experts.matrices.len(), routing.router.experts, "the experts that were routed to");
        Self { experts, routing, input, adapters: None }
    }

    /// Gives each expert an adapter in `factors`, one after another from `first` on. As in PEFT, they have no dropout.
    pub fn with_adapters(mut self, first: LowRank, factors: Tensor<B, 1>) -> Self {
        assert!(first.dropout.is_none(), "experts take no dropout");
        self.check_buffer(first, factors.dims()[0], factors.dtype());
        self.adapters = Some((first, factors));
        self
    }

    /// Panics unless a buffer has a place for each of those adapters.
    pub(crate) fn check_buffer(&self, first: LowRank, length: usize, dtype: DType) {
        let end = first.offset + self.experts.matrices.len() * self.adapter_length(first);
        assert!(end <= length && dtype == DType::F32, "the adapters need {end} f32 values");
    }

    /// `[outputs, inputs]`.
    pub(crate) fn dims(&self) -> [usize; 2] {
        self.experts.matrices[0].dims()
    }

    /// The shape that `x` must have.
    pub(crate) fn input_dims(&self) -> [usize; 2] {
        let blend = &self.routing.blend;
        [if self.input == InputRows::Tokens { blend.tokens() } else { blend.count() }, self.dims()[1]]
    }

    pub(crate) fn adapter_length(&self, low_rank: LowRank) -> usize {
        low_rank.rank * self.dims().iter().sum::<usize>()
    }

    /// One expert's part of it.
    pub(crate) fn of_expert(&self, expert: usize) -> Projection<B> {
        let (first, factors) = self.adapters.clone().unzip();
        let own = first
            .map(|first| LowRank { offset: first.offset + expert * self.adapter_length(first), ..first });
        Projection::new(
            vec![
                Part::new(self.experts.matrices[expert].clone(), self.experts.biases.get(expert).cloned())
                    .with_low_rank(own),
            ],
            factors,
        )
    }
}
