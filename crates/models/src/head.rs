//! The head, as an adapter changes it: logits, log-probabilities, and their gradients.
//!
//! The kernel for log-probabilities takes one frozen matrix. So trained rows go into a copy of the head, and LoRA's
//! `B` goes beside one, with `x·Aᵀ` beside the hidden states. A row's gradient needs its logits, which are computed
//! again, for some rows at a time.

use std::ops::Range;

use burn::tensor::{DType, IndexingUpdateOp, Tensor};
use kernels::ops::{self, Ops};
use kernels::reference::masked;
use kernels::{Kernels, LogProbs, Logits, Part, Softening, Weight, add_into, floats, indices};
use lora::TokenRows;

use crate::layers::Pass;
use crate::table::{AdaptedTable, chunks, position};
use crate::{Model, SoftTargets, Tokens};

/// Tensor cores want a product's depth to be a multiple of this.
const ALIGNMENT: usize = 16;
/// Taken from a logit, this leaves it no probability.
const NEVER: f32 = 1e4;

/// What the log-probabilities' gradient needs.
#[derive(Clone)]
pub(crate) struct HeadTape<B: Kernels> {
    /// Each log-probability's gradient for its own state, with any of LoRA's columns.
    d_states: Tensor<B, 2>,
    dtype: DType,
    trained: Option<TrainedHead<B>>,
}

#[derive(Clone)]
struct TrainedHead<B: Kernels> {
    table: AdaptedTable<B>,
    /// As they were multiplied.
    states: Tensor<B, 2>,
    targets: Targets<B>,
    /// What dropout multiplies LoRA's input by.
    mask: Option<Tensor<B, 2>>,
}

#[derive(Clone)]
enum Targets<B: Kernels> {
    Tokens(TargetTokens<B>),
    /// With the student's logits.
    Soft(SoftTargets, Logits<B>),
}

#[derive(Clone)]
struct TargetTokens<B: Kernels> {
    /// The rows that get a gradient, as they were multiplied.
    rows: Tensor<B, 2>,
    ids: Vec<u32>,
    /// These two are `[1, states]`: each softmax's log-denominator, and its target's probability less one.
    log_totals: Tensor<B, 2>,
    shortfalls: Tensor<B, 2>,
    softening: Softening,
}

/// `x·yᵀ`, by the backend's fastest kernel.
fn product<B: Kernels>(x: Tensor<B, 2>, y: Tensor<B, 2>) -> Tensor<B, 2> {
    ops::linear(x, vec![Part::new(Weight::Dense(y), None)], None).0
}

/// `x`, with zeros after it along `axis` up to `length`.
fn padded<B: Kernels>(x: Tensor<B, 2>, axis: usize, length: usize) -> Tensor<B, 2> {
    let mut rest = x.dims();
    rest[axis] = length - rest[axis];
    if rest[axis] == 0 {
        return x;
    }
    let zeros = Tensor::zeros(rest, (&x.device(), x.dtype()));
    Tensor::cat(vec![x, zeros], axis)
}

/// `all`, which has a place for each token along `axis`, grown to `count` and with `own` at those of `rows`.
fn overlaid<B: Kernels>(
    all: Tensor<B, 2>,
    own: Tensor<B, 2>,
    rows: &TokenRows,
    (axis, count): (usize, usize),
) -> Tensor<B, 2> {
    let (mut all, mut done) = (padded(all, axis, count), 0);
    for run in rows.tokens.chunk_by(|token, next| token + 1 == *next) {
        let mut place = all.dims().map(|length| 0..length);
        place[axis] = run[0] as usize..run[0] as usize + run.len();
        all = all.slice_assign(place, own.clone().narrow(axis, done, run.len()));
        done += run.len();
    }
    all
}

fn times<B: Kernels>(x: Tensor<B, 2>, mask: &Option<Tensor<B, 2>>) -> Tensor<B, 2> {
    mask.iter().cloned().fold(x, Tensor::mul)
}

impl<B: Kernels> Model<B> {
    /// The matrix that `table`'s factors or rows change.
    fn head_under(&self, table: &AdaptedTable<B>) -> Weight<B> {
        match (&table.whole, &table.saved) {
            (Some(place), _) => Weight::Dense(table.matrix(place).cast(self.dtype())),
            (None, Some(saved)) => Weight::Dense(saved.clone().cast(self.dtype())),
            (None, None) if table.dims[0] < self.head.dims()[0] => {
                Weight::Dense(self.head.decode(self.dtype()).narrow(0, 0, table.dims[0]))
            }
            (None, None) => self.head.clone(),
        }
    }

    /// The f32 logits of `hidden`, without dropout.
    pub(crate) fn logits(&self, hidden: Tensor<B, 2>, pass: &Pass<'_, B>) -> Tensor<B, 2> {
        self.config.softening(1.0).capped(self.uncapped_logits(hidden, pass))
    }

    fn uncapped_logits(&self, hidden: Tensor<B, 2>, pass: &Pass<'_, B>) -> Tensor<B, 2> {
        let Some(table) = self.adapted_head(pass.adapter) else {
            return ops::linear(hidden, vec![Part::new(self.head.clone(), None)], None).0.cast(DType::F32);
        };
        let weight = match table.whole {
            Some(_) => {
                let cast = || self.head_under(&table).decode(self.dtype());
                Weight::Dense(pass.derived[self.head_layer()].get_or_init(cast).clone())
            }
            None => self.head_under(&table),
        };
        let part = Part::new(weight, None).with_low_rank(table.low_rank);
        let logits = ops::linear(hidden.clone(), vec![part], Some(table.factors.clone())).0.cast(DType::F32);
        let Some(rows) = &table.rows else { return logits };
        overlaid(
            logits,
            product(hidden.cast(DType::F32), table.matrix(&rows.place)),
            rows,
            (1, table.dims[0]),
        )
    }

    /// The two matrices whose product is the logits of the batch's `hidden` states, and any mask on LoRA's input.
    pub(crate) fn head_operands<A: Ops<Plain = B>>(
        &self,
        hidden: Tensor<B, 2>,
        (tokens, pass): (&Tokens, &Pass<'_, A>),
    ) -> (Logits<B>, Option<Tensor<B, 2>>) {
        let (dtype, device, table) = (self.dtype(), self.device(), self.adapted_head(pass.adapter));
        let (mut states, mut mask) = (hidden, None);
        let mut head = table.as_ref().map_or_else(|| self.head.clone(), |table| self.head_under(table));
        if let Some((table, rows)) = table.as_ref().and_then(|table| Some((table, table.rows.as_ref()?))) {
            let own = table.matrix(&rows.place).cast(dtype);
            head = Weight::Dense(overlaid(head.decode(dtype), own, rows, (0, table.dims[0])));
        }
        if let Some((table, low_rank)) = table.as_ref().and_then(|table| Some((table, table.low_rank?))) {
            // A mask goes by a token's place in the whole batch.
            let dropout = pass
                .training
                .zip(pass.adapter)
                .and_then(|(own, adapter)| own.mask(adapter, self.head_layer()));
            mask = dropout.map(|dropout| {
                let ones = Tensor::ones([tokens.count(), table.dims[1]], (&device, DType::F32));
                masked(ones, Some(dropout)).select(0, indices(&tokens.rows, &device))
            });
            let [a, b] = table.factor_pair(low_rank);
            let reduced = product(times(states.clone().cast(DType::F32), &mask), a) * low_rank.scale;
            let beside = |wide, narrow: Tensor<B, 2>| {
                Tensor::cat(
                    vec![wide, padded(narrow.cast(dtype), 1, low_rank.rank.next_multiple_of(ALIGNMENT))],
                    1,
                )
            };
            (states, head) =
                (beside(states, reduced), Weight::Dense(beside(head.decode(dtype), b.transpose())));
        }
        (Logits { hidden: states, head, cap: self.config.softening(1.0).cap }, mask)
    }

    /// The log-probabilities of the batch's targets from their rows' `hidden` states, and a tape if one is wanted.
    pub(crate) fn head_log_probs<A: Ops<Plain = B>>(
        &self,
        hidden: Tensor<B, 2>,
        (tokens, pass): (&Tokens, &Pass<'_, A>),
        temperature: f32,
        wants_tape: bool,
    ) -> (LogProbs<B>, Option<HeadTape<B>>) {
        let (dtype, device) = (self.dtype(), self.device());
        let table = self.adapted_head(pass.adapter).filter(AdaptedTable::is_trained);
        let (logits, mask) = self.head_operands(hidden, (tokens, pass));
        if let Some(soft) = &tokens.soft_targets {
            let mut found = soft.log_probs(&logits, wants_tape);
            let (states, targets) = (logits.hidden.clone(), Targets::Soft(soft.clone(), logits));
            let trained = table.map(|table| TrainedHead { table, states, targets, mask });
            let tape = found.d_hidden.take().map(|d_states| HeadTape { d_states, dtype, trained });
            return (found, tape);
        }

        let Logits { hidden: states, head, .. } = logits;
        let targets = indices(self.checked(&tokens.targets, pass.adapter), &device);
        let softening = self.config.softening(temperature);
        let mut found = B::log_probs(states.clone(), &head, targets.clone(), softening, wants_tape);
        let Some(d_states) = found.d_hidden.take() else { return (found, None) };
        let trained = table.map(|table| {
            let (head, log_probs) = (head.decode(dtype), found.values.clone().unsqueeze::<2>());
            let of_targets =
                head.clone().select(0, targets).cast(DType::F32) * states.clone().cast(DType::F32);
            let log_totals = softening.capped(B::sum_along(of_targets, 1).reshape([1, -1])) / temperature
                - log_probs.clone();
            // A few rows cost nothing in f32.
            let (rows, states) = match &table.rows {
                Some(own) => {
                    (head.select(0, indices(&own.tokens, &device)).cast(DType::F32), states.cast(DType::F32))
                }
                None => (head, states),
            };
            let (ids, shortfalls) = (tokens.targets.clone(), log_probs.exp() - 1.0);
            let targets = Targets::Tokens(TargetTokens { rows, ids, log_totals, shortfalls, softening });
            TrainedHead { table, states, targets, mask }
        });
        (found, Some(HeadTape { d_states, dtype, trained }))
    }
}

impl<B: Kernels> HeadTape<B> {
    /// The hidden states' gradient, from the log-probabilities' as a column.
    pub fn hidden_gradient(&self, d_log_probs: Tensor<B, 2>) -> Tensor<B, 2> {
        let d_states = self.d_states.clone() * d_log_probs;
        let Some((head, low_rank)) =
            self.trained.as_ref().and_then(|head| Some((head, head.table.low_rank?)))
        else {
            return d_states.cast(self.dtype);
        };
        let ([a, _], width) = (head.table.factor_pair(low_rank), head.table.dims[1]);
        let through_factors =
            B::multiply(d_states.clone().narrow(1, width, low_rank.rank) * low_rank.scale, a);
        (d_states.narrow(1, 0, width) + times(through_factors, &head.mask)).cast(self.dtype)
    }

    /// Adds that of whatever is trained in the head to `gradients`.
    pub fn add_gradients(&self, d_log_probs: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) {
        let Some(head @ TrainedHead { table, .. }) = &self.trained else { return };
        let width = table.dims[1];
        let columns = |first, count| head.states.clone().narrow(1, first, count).cast(DType::F32);
        if let Some(low_rank) = table.low_rank {
            let [a_place, b_place] = table.factor_places(low_rank);
            let d_reduced = self.d_states.clone().narrow(1, width, low_rank.rank) * d_log_probs.clone();
            let kept = times(columns(0, width), &head.mask);
            add_into(gradients, a_place, B::multiply(d_reduced.transpose() * low_rank.scale, kept));
            let pieces =
                head.row_gradients(columns(width, low_rank.rank) * d_log_probs).map(|(_, piece)| piece);
            add_into(gradients, b_place, Tensor::cat(pieces.collect(), 0).transpose());
        } else if let Some(place) = table.whole.as_ref().or(table.rows.as_ref().map(|rows| &rows.place)) {
            for (rows, piece) in head.row_gradients(columns(0, width) * d_log_probs) {
                add_into(gradients, place.start + rows.start * width..place.start + rows.end * width, piece);
            }
        }
    }
}

impl<B: Kernels> TrainedHead<B> {
    /// For some rows at a time, the sum of `inputs`, each times its log-probability's gradient for the row's logit.
    fn row_gradients(
        &self,
        inputs: Tensor<B, 2>,
    ) -> Box<dyn Iterator<Item = (Range<usize>, Tensor<B, 2>)> + '_> {
        match &self.targets {
            Targets::Tokens(own) => Box::new(self.row_gradients_of_tokens(own, inputs)),
            Targets::Soft(soft, student) => {
                let all = || (0..self.table.dims[0] as u32).collect();
                let tokens: Vec<u32> = self.table.rows.as_ref().map_or_else(all, |rows| rows.tokens.to_vec());
                Box::new(std::iter::once((0..tokens.len(), soft.row_gradients(student, &tokens, inputs))))
            }
        }
    }

    fn row_gradients_of_tokens(
        &self,
        own: &TargetTokens<B>,
        inputs: Tensor<B, 2>,
    ) -> impl Iterator<Item = (Range<usize>, Tensor<B, 2>)> {
        let ([count, width], device) = (inputs.dims(), inputs.device());
        // f16 would round the many small probabilities to zero.
        let dtype = if own.rows.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
        // Flattened, it is laid out again once, and not for each product.
        let inputs = (inputs / -own.softening.temperature)
            .cast(dtype)
            .transpose()
            .flatten::<1>(0, 1)
            .reshape([width, count]);
        let row_of = |token: &u32| match &self.table.rows {
            Some(rows) => position(&rows.tokens, *token),
            None => Some(*token as usize),
        };
        let target_rows: Vec<Option<usize>> = own.ids.iter().map(row_of).collect();
        chunks(own.rows.dims()[0], count.max(width)).map(move |chunk| {
            let within = || target_rows.iter().map(|row| row.filter(|row| chunk.contains(row)));
            let places: Vec<u32> =
                within().map(|row| row.map_or(0, |row| row - chunk.start) as u32).collect();
            let places = indices::<B>(&places, &device).unsqueeze::<2>();
            let hits = within().map(|row| f32::from(row.is_some())).collect();
            let hits = floats::<B, 2>(hits, [1, count], DType::F32, &device);
            let logits = product(own.rows.clone().narrow(0, chunk.start, chunk.len()), self.states.clone());
            let logits = own.softening.capped(logits.cast(DType::F32));
            let log_probs = logits.clone() / own.softening.temperature - own.log_totals.clone();
            // A target's own term comes from its log-probability, so that nothing cancels where the model is sure.
            let others =
                log_probs.scatter(0, places.clone(), hits.clone() * -NEVER, IndexingUpdateOp::Add).exp();
            let shares = others.scatter(0, places, hits * own.shortfalls.clone(), IndexingUpdateOp::Add);
            (chunk, product(own.softening.capped_backward(logits, shares).cast(dtype), inputs.clone()))
        })
    }
}
