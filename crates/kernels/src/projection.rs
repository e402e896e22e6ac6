//! The operands of a linear layer with low-rank adapters.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use crate::{Dropout, Weight};

/// Linear layers that read the same input and write their outputs side by side.
#[derive(Debug, Clone)]
pub struct Projection<B: Backend> {
    pub(crate) parts: Vec<Part<B>>,
    pub(crate) factors: Option<Tensor<B, 1>>,
}

/// One layer of a [`Projection`]: `x·Wᵀ + bias + scale·dropout(x)·Aᵀ·Bᵀ`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Part<B: Backend> {
    /// `W`, `[outputs, inputs]`.
    pub weight: Weight<B>,
    /// `[outputs]`, f32, frozen.
    pub bias: Option<Tensor<B, 1>>,
    /// The adapter.
    pub low_rank: Option<LowRank>,
}

/// Where an adapter lies in a flat f32 buffer: `A` as `[rank, inputs]`, then `Bᵀ` as `[rank, outputs]`.
/// Its gradient lies at the same place in the gradient buffer.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LowRank {
    /// The index of `A`'s first element.
    pub offset: usize,
    /// At least 1.
    pub rank: usize,
    /// What the adapter's output is multiplied by.
    pub scale: f32,
    /// The mask on the adapter's input.
    pub dropout: Option<Dropout>,
}

/// A part's place in its projection.
pub(crate) struct Placed<'a, B: Backend> {
    pub part: &'a Part<B>,
    /// Its columns of the output.
    pub columns: Range<usize>,
    pub adapter: Option<PlacedAdapter>,
}

pub(crate) struct PlacedAdapter {
    pub low_rank: LowRank,
    /// Its columns of [`Projected::reduced`](crate::Projected::reduced).
    pub columns: Range<usize>,
    /// `A` and `Bᵀ` in the flat buffer.
    pub a: Range<usize>,
    pub b: Range<usize>,
}

impl LowRank {
    /// An adapter without dropout.
    pub fn new(offset: usize, rank: usize, scale: f32) -> Self {
        assert!(rank > 0, "an adapter's rank must be at least 1");
        Self { offset, rank, scale, dropout: None }
    }

    /// Sets the mask on the adapter's input.
    pub fn with_dropout(self, dropout: Option<Dropout>) -> Self {
        Self { dropout, ..self }
    }
}

impl<B: Backend> Part<B> {
    /// A layer without an adapter.
    pub fn new(weight: Weight<B>, bias: Option<Tensor<B, 1>>) -> Self {
        if let Some(bias) = &bias {
            assert_eq!((bias.dims()[0], bias.dtype()), (weight.dims()[0], DType::F32), "bias");
        }
        Self { weight, bias, low_rank: None }
    }

    /// Sets the adapter.
    pub fn with_low_rank(self, low_rank: Option<LowRank>) -> Self {
        Self { low_rank, ..self }
    }
}

impl<B: Backend> Projection<B> {
    /// Joins `parts`, whose adapters lie in `factors` in the same order, without overlap.
    pub fn new(mut parts: Vec<Part<B>>, factors: Option<Tensor<B, 1>>) -> Self {
        for part in &mut parts {
            if let Weight::Packed(packed) = &part.weight
                && let Some(whole) = packed.fetch()
            {
                part.weight = whole;
            }
        }
        let projection = Self { parts, factors };
        let inputs = projection.inputs();
        assert!(projection.parts.iter().all(|part| part.weight.dims()[1] == inputs), "parts' inputs differ");
        let mut end = 0;
        for adapter in projection.placed().filter_map(|placed| placed.adapter) {
            assert!(adapter.a.start >= end, "adapters overlap or are out of order");
            end = adapter.b.end;
        }
        let available = projection.factors.as_ref().map_or(0, |factors| factors.dims()[0]);
        assert!(end <= available, "adapters need {end} factors, and there are {available}");
        assert!(projection.factors.iter().all(|factors| factors.dtype() == DType::F32), "factors are f32");
        projection
    }

    /// The width of the input.
    pub fn inputs(&self) -> usize {
        self.parts.first().expect("a projection has at least one part").weight.dims()[1]
    }

    /// The width of the output: that of all parts together.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.weight.dims()[0]).sum()
    }

    /// The adapters' ranks, added up.
    pub(crate) fn total_rank(&self) -> usize {
        self.parts.iter().filter_map(|part| part.low_rank).map(|low_rank| low_rank.rank).sum()
    }

    pub(crate) fn placed(&self) -> impl Iterator<Item = Placed<'_, B>> {
        let take = |cursor: &mut usize, count: usize| {
            *cursor += count;
            *cursor - count..*cursor
        };
        let (mut column, mut rank_column) = (0, 0);
        self.parts.iter().map(move |part| {
            let [outputs, inputs] = part.weight.dims();
            let adapter = part.low_rank.map(|low_rank| {
                let mut offset = low_rank.offset;
                PlacedAdapter {
                    low_rank,
                    columns: take(&mut rank_column, low_rank.rank),
                    a: take(&mut offset, low_rank.rank * inputs),
                    b: take(&mut offset, low_rank.rank * outputs),
                }
            });
            Placed { part, columns: take(&mut column, outputs), adapter }
        })
    }
}
