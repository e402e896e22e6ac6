//! What a layer of softmax attention is made of.

use std::sync::Arc;

use kernels::{Heads, Spans};

use super::norm::NormConfig;
use super::rope::Rope;
use super::tensors::{MatrixSpec, VectorSpec};

/// Causal attention with grouped queries.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The heads' number and width, and the sliding window.
    pub heads: Heads,
    /// The projections to queries, keys and values, or one that has all three. With none for the values, those are
    /// the keys before their norm. A layer that borrows has only the queries'.
    pub inputs: Vec<MatrixSpec>,
    /// Whether its keys and values are shared with other layers.
    pub source: KeysAndValues,
    /// Whether the first projection gives each head a gate for its output, after its query.
    pub is_gated: bool,
    /// What normalises the queries and the keys.
    pub norms: Option<QueryKeyNorms>,
    /// That of a norm over each value head, which has no weight.
    pub value_norm_epsilon: Option<f32>,
    /// The rotary embedding. A layer with none has no positions.
    pub rope: Option<Arc<Rope>>,
    /// Whether it turns neighbouring elements together, and not those of two halves. Such heads have no norms.
    pub turns_neighbours: bool,
    /// What the scores are multiplied by, in place of `1/√(head size)`. It needs whole heads to turn, or none.
    pub scale: Option<f32>,
    /// What lengthens late queries.
    pub query_gain: Option<QueryGain>,
    /// For each query head, the score of one more key, whose value is zero.
    pub sinks: Option<VectorSpec>,
    /// The projection back to the stream.
    pub output: MatrixSpec,
}

/// Whose keys and values a layer attends to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum KeysAndValues {
    /// Its own.
    Own,
    /// Its own, which later layers borrow. `layer` is its own index.
    Lent { layer: usize },
    /// Those of an earlier layer.
    Borrowed { layer: usize },
}

/// A norm for the queries, and one for the keys.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum QueryKeyNorms {
    /// Over each head. The two have the same epsilon.
    EachHead([NormConfig; 2]),
    /// Over each query head, where the keys are borrowed.
    Queries(NormConfig),
    /// Over all heads together.
    AllHeads([NormConfig; 2]),
}

/// A query is multiplied by `1 + weight·ln(1 + ⌊position / interval⌋)`, as in Llama 4.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QueryGain {
    pub(crate) weight: f32,
    pub(crate) interval: usize,
}

impl QueryGain {
    pub(crate) fn at(self, position: usize) -> f32 {
        1.0 + self.weight * ((position / self.interval) as f32).ln_1p()
    }

    /// Whether any of a batch's queries is that late.
    pub(crate) fn bears_on(self, spans: &Spans) -> bool {
        spans.as_slice().iter().any(|span| span.history() + span.queries.len() > self.interval)
    }
}

impl AttentionConfig {
    /// With biases on the projections from the stream if `inputs` is set, and on the one back if `output` is.
    pub(crate) fn with_biases(mut self, inputs: bool, output: bool) -> Self {
        self.inputs.iter_mut().for_each(|input| input.has_bias = inputs);
        self.output.has_bias = output;
        self
    }

    pub(crate) fn within(self, window: Option<usize>) -> Self {
        Self { heads: self.heads.within(window), ..self }
    }

    /// The keys and values that a token leaves in its cache.
    pub(crate) fn cached(&self) -> usize {
        if matches!(self.source, KeysAndValues::Borrowed { .. }) { 0 } else { 2 * self.heads.key_width() }
    }
}

impl QueryKeyNorms {
    pub(crate) fn all(&self) -> &[NormConfig] {
        match self {
            Self::EachHead(both) | Self::AllHeads(both) => both,
            Self::Queries(own) => std::slice::from_ref(own),
        }
    }
}
