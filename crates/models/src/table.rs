//! What an adapter does to the embedding or to the head.

use std::ops::Range;

use burn::tensor::{DType, IndexingUpdateOp, Tensor};
use kernels::ops::Ops;
use kernels::{Kernels, LowRank, add_into, indices};
use lora::{Adapter, TokenRows};

use crate::embedding::Embedding;
use crate::layers::trained_matrix;

/// The most values of a table's gradient, or of its logits, that exist at one time.
const CHUNK_VALUES: usize = 1 << 22;

/// At most one of `whole`, `low_rank` and `rows` is set.
#[derive(Clone)]
pub(crate) struct AdaptedTable<B: Kernels> {
    /// `[tokens, hidden]`, with as many tokens as the adapter has.
    pub dims: [usize; 2],
    pub factors: Tensor<B, 1>,
    /// A frozen table in place of the model's.
    pub saved: Option<Tensor<B, 2>>,
    pub whole: Option<Range<usize>>,
    pub low_rank: Option<LowRank>,
    pub rows: Option<TokenRows>,
}

impl<B: Kernels> AdaptedTable<B> {
    /// That of the model's `layer`th layer, unless `adapter` leaves it as it is.
    pub fn new<A: Ops<Plain = B>>(
        adapter: &Adapter<A>,
        layer: usize,
        [tokens, width]: [usize; 2],
    ) -> Option<Self> {
        let table = Self {
            dims: [adapter.config().vocabulary.unwrap_or(tokens), width],
            factors: A::plain(adapter.factors().clone()),
            saved: adapter.saved_table(layer).cloned().map(A::plain),
            whole: adapter.whole(layer),
            low_rank: adapter.low_rank(layer),
            rows: adapter.token_rows(layer).cloned(),
        };
        (table.is_trained() || table.saved.is_some() || table.dims[0] != tokens).then_some(table)
    }

    pub fn is_trained(&self) -> bool {
        self.whole.is_some() || self.low_rank.is_some() || self.rows.is_some()
    }

    /// The rows of the table's width that lie at `place` in the buffer.
    pub fn matrix(&self, place: &Range<usize>) -> Tensor<B, 2> {
        trained_matrix(&self.factors, place, self.dims[1])
    }

    /// The places of the factor that spans the width, and of the one that spans the tokens.
    pub fn factor_places(&self, LowRank { offset, rank, .. }: LowRank) -> [Range<usize>; 2] {
        let middle = offset + rank * self.dims[1];
        [offset..middle, middle..middle + rank * self.dims[0]]
    }

    /// `[rank, hidden]` and `[rank, tokens]`.
    pub fn factor_pair(&self, low_rank: LowRank) -> [Tensor<B, 2>; 2] {
        let [a, b] = self.factor_places(low_rank);
        [self.matrix(&a), trained_matrix(&self.factors, &b, self.dims[0])]
    }

    /// The embedding of `ids`, over the model's `frozen` one.
    pub fn embed(&self, frozen: &Embedding<B>, ids: &[u32], dtype: DType) -> Tensor<B, 2> {
        let on_device = |ids: &[u32]| indices(ids, &self.factors.device());
        if let Some(place) = &self.whole {
            return self.matrix(place).select(0, on_device(ids)).cast(dtype);
        }
        let saved = self.saved.clone().map(Embedding::Device);
        let base = saved.as_ref().unwrap_or(frozen);
        // A token past the table has a trained row, which replaces whatever it gets here.
        let last = base.as_weight().dims()[0] as u32 - 1;
        let embedded =
            base.look_up(&ids.iter().map(|id| last.min(*id)).collect::<Vec<_>>(), dtype).cast(dtype);
        if let Some(low_rank) = self.low_rank {
            let [a, b] = self.factor_pair(low_rank);
            let change = B::multiply(b.select(1, on_device(ids)).transpose() * low_rank.scale, a);
            return (embedded.cast(DType::F32) + change).cast(dtype);
        }
        let Some(rows) = &self.rows else { return embedded };
        let source = |(at, id)| position(&rows.tokens, id).map_or(at, |own| ids.len() + own) as u32;
        let sources: Vec<u32> = ids.iter().copied().enumerate().map(source).collect();
        Tensor::cat(vec![embedded, self.matrix(&rows.place).cast(dtype)], 0).select(0, on_device(&sources))
    }

    /// Adds to the adapter's gradients, from that of the embedding of `ids`. As in PyTorch, the `padding` token's
    /// row gets none.
    pub fn embed_backward(
        &self,
        (ids, padding): (&[u32], Option<u32>),
        d_embedded: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) {
        let (d_embedded, width) = (d_embedded.cast(DType::F32), self.dims[1]);
        let row_of = |id: &u32| match &self.rows {
            _ if Some(*id) == padding => None,
            Some(rows) => position(&rows.tokens, *id),
            None => Some(*id as usize),
        };
        let rows: Vec<Option<usize>> = ids.iter().map(row_of).collect();
        if let Some(low_rank) = self.low_rank {
            let ([a, b], [a_place, b_place]) = (self.factor_pair(low_rank), self.factor_places(low_rank));
            let (picked, d_change) = (b.select(1, indices(ids, &a.device())), d_embedded * low_rank.scale);
            add_into(gradients, a_place, B::multiply(picked, d_change.clone()));
            if let Some(d_b) = sum_by_row(&B::multiply(d_change, a.transpose()), &rows, 0..self.dims[0]) {
                add_into(gradients, b_place, d_b.transpose());
            }
            return;
        }
        let Some(place) = self.whole.as_ref().or(self.rows.as_ref().map(|rows| &rows.place)) else { return };
        for chunk in chunks(place.len() / width, width) {
            if let Some(sums) = sum_by_row(&d_embedded, &rows, chunk.clone()) {
                add_into(gradients, place.start + chunk.start * width..place.start + chunk.end * width, sums);
            }
        }
    }
}

pub(crate) fn position(tokens: &[u32], token: u32) -> Option<usize> {
    tokens.iter().position(|own| *own == token)
}

/// `0..count` in pieces that are small enough, if each row has `width` values.
pub(crate) fn chunks(count: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    let step = (CHUNK_VALUES / width).max(1).next_multiple_of(64);
    (0..count).step_by(step).map(move |first| first..count.min(first + step))
}

/// For each of the rows `wanted`, the sum of those of `values` that `rows` assigns to it, unless there are none.
fn sum_by_row<B: Kernels>(
    values: &Tensor<B, 2>,
    rows: &[Option<usize>],
    wanted: Range<usize>,
) -> Option<Tensor<B, 2>> {
    let pair = |(at, row): (usize, &Option<usize>)| {
        row.filter(|row| wanted.contains(row)).map(|row| (at as u32, (row - wanted.start) as u32))
    };
    let (sources, targets): (Vec<u32>, Vec<u32>) = rows.iter().enumerate().filter_map(pair).unzip();
    let device = values.device();
    (!sources.is_empty()).then(|| {
        let zeros = Tensor::zeros([wanted.len(), values.dims()[1]], (&device, DType::F32));
        let chosen = values.clone().select(0, indices(&sources, &device));
        zeros.select_assign(0, indices(&targets, &device), chosen, IndexingUpdateOp::Add)
    })
}
