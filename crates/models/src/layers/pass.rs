use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::Tensor;
use kernels::ops::Ops;
use kernels::{Rotary, Spans};
use lora::Adapter;

use super::links::Links;
use crate::TrainingPass;

/// For each linear layer, what holds for as long as the adapter is unchanged: DoRA's row lengths, or a trained weight
/// in the activations' type.
pub(crate) type Derived<B> = Arc<[OnceLock<Tensor<B, 2>>]>;

/// What every layer of one pass shares.
#[derive(Clone)]
pub(crate) struct Pass<'a, A: Ops> {
    pub adapter: Option<&'a Adapter<A>>,
    /// Dropout is off without this.
    pub training: Option<TrainingPass>,
    pub spans: Spans,
    /// The batch's rows of each of the model's rotary tables.
    pub rotary: Vec<Rotary<A::Plain>>,
    pub derived: Derived<A::Plain>,
    pub links: Links<A>,
    /// The most rows that go through an MLP together, where its tape is not kept.
    pub chunk_rows: usize,
    /// Where the rows at hand start in the batch.
    pub first_row: usize,
    pub on_input: Option<OnInput<'a, A::Plain>>,
}

/// Gets the indices of linear layers that share an input, and that input.
type OnInput<'a, B> = &'a dyn Fn(Range<usize>, Tensor<B, 2>);

impl<A: Ops> Pass<'_, A> {
    /// A pass with no adapter, which takes all its rows together.
    pub fn frozen(spans: Spans, rotary: Vec<Rotary<A::Plain>>, derived: Derived<A::Plain>) -> Self {
        let (adapter, training, on_input) = (None, None, None);
        Self {
            adapter,
            training,
            spans,
            rotary,
            derived,
            links: Links::default(),
            chunk_rows: usize::MAX,
            first_row: 0,
            on_input,
        }
    }

    /// The pass as a chunk of its rows sees it.
    pub(super) fn starting_at(&self, first_row: usize) -> Self {
        Self { first_row, ..self.clone() }
    }
}
