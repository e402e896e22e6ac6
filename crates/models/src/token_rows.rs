//! Trained rows of the embedding and of the head, which stand in for the frozen ones.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::ops::Ops;
use kernels::{Kernels, Weight, add_into, floats, indices};

/// An adapter's rows for one table.
pub(crate) struct TrainedRows<'a, A: Backend> {
    pub tokens: &'a [u32],
    pub place: Range<usize>,
    /// `[tokens, hidden]`, f32.
    pub rows: Tensor<A, 2>,
}

impl<A: Ops> TrainedRows<'_, A> {
    /// `[ids, tokens]`, f32: 1 where an id is that token.
    fn matches(&self, ids: &[u32]) -> Tensor<A::Plain, 2> {
        let ones = ids.iter().flat_map(|id| self.tokens.iter().map(move |token| f32::from(token == id)));
        floats(ones.collect(), [ids.len(), self.tokens.len()], DType::F32, &self.rows.device())
    }

    /// `embedded`, the frozen embedding of `ids`, with these rows in their places.
    pub fn embed(&self, embedded: Tensor<A, 2>, ids: &[u32]) -> Tensor<A, 2> {
        let (dtype, matches) = (embedded.dtype(), self.matches(ids));
        let frozen =
            embedded.cast(DType::F32) * A::constant(A::Plain::sum_along(matches.clone(), 1).neg() + 1.0);
        let trained = A::Plain::multiply(matches.clone(), A::plain(self.rows.clone()));
        let backward = move |d_trained| [A::Plain::multiply(matches.clone().transpose(), d_trained)];
        (frozen + A::record([self.rows.clone()], trained, backward)).cast(dtype)
    }

    /// How each log-probability depends on the rows. `head` has them in it, and gave `log_probs`.
    pub fn head_tape(
        &self,
        head: &Weight<A::Plain>,
        hidden: Tensor<A::Plain, 2>,
        (targets, log_probs): (&[u32], Tensor<A::Plain, 1>),
        temperature: f32,
    ) -> HeadTape<A::Plain> {
        let (head, hidden) = (head.decode(hidden.dtype()), hidden.cast(DType::F32) / temperature);
        let rows_of = |tokens| head.clone().select(0, indices(tokens, &head.device())).cast(DType::F32);
        let log_total =
            A::Plain::sum_along(hidden.clone() * rows_of(targets), 1) - log_probs.unsqueeze_dim(1);
        let probabilities =
            (A::Plain::multiply(hidden.clone(), rows_of(self.tokens).transpose()) - log_total).exp();
        HeadTape { place: self.place.clone(), shares: self.matches(targets) - probabilities, hidden }
    }
}

impl<B: Kernels> TrainedRows<'_, B> {
    /// Adds the rows' gradient, from that of the embedding of `ids`.
    pub fn embed_backward(&self, ids: &[u32], d_embedded: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) {
        add_into(
            gradients,
            self.place.clone(),
            B::multiply(self.matches(ids).transpose(), d_embedded.cast(DType::F32)),
        );
    }

    /// `logits` from the frozen head, with these rows' own in their places.
    pub fn correct(&self, logits: Tensor<B, 2>, hidden: Tensor<B, 2>) -> Tensor<B, 2> {
        let (count, hidden) = (hidden.dims()[0], hidden.cast(DType::F32));
        self.tokens.iter().enumerate().fold(logits, |logits, (index, token)| {
            let own = B::sum_along(hidden.clone() * self.rows.clone().narrow(0, index, 1), 1);
            logits.slice_assign([0..count, *token as usize..*token as usize + 1], own)
        })
    }
}

/// A log-probability's gradient for a trained row of the head is its share times its hidden state.
pub(crate) struct HeadTape<B: Backend> {
    pub place: Range<usize>,
    shares: Tensor<B, 2>,
    hidden: Tensor<B, 2>,
}

impl<B: Kernels> HeadTape<B> {
    /// The rows' gradient, from the log-probabilities' as a column.
    pub fn backward(&self, d_log_probs: Tensor<B, 2>) -> Tensor<B, 2> {
        B::multiply((self.shares.clone() * d_log_probs).transpose(), self.hidden.clone())
    }
}
