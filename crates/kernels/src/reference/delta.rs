//! The delta rule, a token at a time.

use burn::tensor::activation::sigmoid;
use burn::tensor::backend::Backend;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

use super::norm::{normalise, normalise_backward};
use super::{columns, rows, widen};
use crate::delta::LENGTH_EPSILON;
use crate::tensors::update;
use crate::{DeltaHeads, DeltaNet, DeltaState, Spans, indices};

fn silu<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    sigmoid(x.clone()) * x
}

fn silu_derivative<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    let open = sigmoid(x.clone());
    open.clone() * (x * (open.neg() + 1.0) + 1.0)
}

fn by_head<B: Backend>(matrix: Tensor<B, 2>, count: usize) -> Tensor<B, 3> {
    let [tokens, width] = matrix.dims();
    matrix.reshape([tokens, count, width / count])
}

/// Scaling to unit length, as the weight and the epsilon of an RMS norm.
fn unit_length<B: Backend>(heads: DeltaHeads, device: &B::Device) -> (Tensor<B, 3>, f32) {
    let weight = Tensor::full([1, 1, heads.key_size], heads.query_scale(), (device, DType::F32));
    (weight, LENGTH_EPSILON / heads.key_size as f32)
}

/// Some tokens' operands. Those with three axes are `[tokens, value heads, size]`.
struct Operands<B: Backend> {
    /// The rows that each tap reads, in the convolution's inputs with their history on top.
    sources: Vec<Tensor<B, 1, Int>>,
    convolved: Tensor<B, 2>,
    /// The queries and the keys by key head, before they are scaled.
    unscaled: [Tensor<B, 3>; 2],
    queries: Tensor<B, 3>,
    keys: Tensor<B, 3>,
    values: Tensor<B, 3>,
    gates: Tensor<B, 3>,
    strengths: Tensor<B, 3>,
    steps: Tensor<B, 2>,
    decays: Tensor<B, 3>,
}

impl<B: Backend> Operands<B> {
    /// A token with no `previous` row comes after `history`, the convolution's earlier inputs.
    fn new(x: &Tensor<B, 2>, net: &DeltaNet<B>, previous: &[Option<usize>], history: Tensor<B, 2>) -> Self {
        let (heads, device, past) = (net.heads, x.device(), net.heads.taps - 1);
        let [queries, keys, values, gates, strengths, steps] = heads.sections();
        let inputs = Tensor::cat(vec![history, columns(x, 0..heads.channels())], 0);
        let before = |row: usize| match row.checked_sub(past) {
            Some(token) => previous[token].map_or(past - 1, |token| past + token),
            None => row - 1,
        };
        let source = |tap, token| (tap..past).fold(past + token, |row, _| before(row)) as u32;
        let sources: Vec<_> = (0..heads.taps)
            .map(|tap| {
                indices(&(0..previous.len()).map(|token| source(tap, token)).collect::<Vec<_>>(), &device)
            })
            .collect();
        let term = |tap: usize| {
            inputs.clone().select(0, sources[tap].clone()) * rows(&net.convolution, tap..tap + 1)
        };
        let convolved = (1..heads.taps).map(term).fold(term(0), Tensor::add);

        let active = silu(convolved.clone());
        let unscaled = [queries, keys].map(|range| by_head(columns(&active, range), heads.keys));
        let served: Vec<u32> = (0..heads.values).map(|head| (head / heads.group()) as u32).collect();
        let [queries, keys] = unscaled.clone().map(|x| {
            let (weight, epsilon) = unit_length(heads, &device);
            normalise(x, weight, epsilon).select(1, indices(&served, &device))
        });
        let steps = columns(x, steps) + net.decay_biases.clone().unsqueeze();
        let softplus = steps.clone().clamp_min(0.0) + steps.clone().abs().neg().exp().log1p();
        Self {
            sources,
            convolved,
            unscaled,
            queries: queries * heads.query_scale(),
            keys,
            values: by_head(columns(&active, values), heads.values),
            gates: by_head(columns(x, gates), heads.values),
            strengths: sigmoid(columns(x, strengths)).unsqueeze_dim(2),
            steps,
            decays: (softplus * net.decay_rates.clone().unsqueeze()).neg().exp().unsqueeze_dim(2),
        }
    }

    /// One token's query and key as `[heads, key_size, 1]`, and its value, strength and decay as rows.
    fn token(&self, token: usize) -> [Tensor<B, 3>; 5] {
        let own = |all: &Tensor<B, 3>| all.clone().narrow(0, token, 1).swap_dims(0, 1);
        let [query, key] = [&self.queries, &self.keys].map(|all| own(all).swap_dims(1, 2));
        [query, key, own(&self.values), own(&self.strengths), own(&self.decays)]
    }

    /// The memory after each token, and what the queries read from it.
    fn recur(&self, previous: &[Option<usize>], start: &Tensor<B, 3>) -> (Vec<Tensor<B, 3>>, Tensor<B, 3>) {
        let (mut memories, mut reads) = (Vec::<Tensor<B, 3>>::new(), Vec::new());
        for (token, previous) in previous.iter().enumerate() {
            let [query, key, value, strength, decay] = self.token(token);
            let kept = previous.map_or(start, |row| &memories[row]).clone() * decay;
            let prediction_error = value - (key.clone() * kept.clone()).sum_dim(1);
            let memory = kept + key * (prediction_error * strength);
            reads.push((query * memory.clone()).sum_dim(1).swap_dims(0, 1));
            memories.push(memory);
        }
        (memories, Tensor::cat(reads, 0))
    }

    fn output(&self, net: &DeltaNet<B>, reads: Tensor<B, 3>) -> Tensor<B, 2> {
        let normed = normalise(reads, net.norm.weight.clone().unsqueeze(), net.norm.epsilon);
        (normed * silu(self.gates.clone())).flatten(1, 2)
    }
}

/// A slot's memory by head, and its history by row.
fn slot_of<B: Backend>(
    state: &DeltaState<B>,
    heads: DeltaHeads,
    slot: usize,
) -> (Tensor<B, 3>, Tensor<B, 2>) {
    let [memory, recent] = [&state.memory, &state.recent].map(|part| rows(part, slot..slot + 1));
    (
        memory.reshape([heads.values, heads.key_size, heads.value_size]),
        recent.reshape([heads.taps - 1, heads.channels()]),
    )
}

/// See [`Kernels::delta_net`](crate::Kernels::delta_net). It holds every token's memory at once.
pub fn delta_net<B: Backend>(x: Tensor<B, 2>, net: &DeltaNet<B>, spans: &Spans) -> Tensor<B, 2> {
    let (empty, history) = slot_of(&DeltaState::new(net.heads, 1, &x.device()), net.heads, 0);
    let previous = spans.previous_rows();
    let operands = Operands::new(&widen(x.clone()), net, &previous, history);
    operands.output(net, operands.recur(&previous, &empty).1).cast(x.dtype())
}

/// See [`Kernels::delta_net_cached`](crate::Kernels::delta_net_cached).
pub fn delta_net_cached<B: Backend>(
    x: Tensor<B, 2>,
    net: &DeltaNet<B>,
    spans: &Spans,
    state: &mut DeltaState<B>,
    slots: &[usize],
) -> Tensor<B, 2> {
    let mut outputs = Vec::new();
    for (span, &slot) in spans.as_slice().iter().zip(slots) {
        let (own, count) = (widen(rows(&x, span.queries.clone())), span.queries.len());
        let (memory, history) = slot_of(state, net.heads, slot);
        let previous: Vec<_> = (0..count).map(|row| row.checked_sub(1)).collect();
        let operands = Operands::new(&own, net, &previous, history.clone());
        let (mut memories, reads) = operands.recur(&previous, &memory);
        outputs.push(operands.output(net, reads));

        let inputs = Tensor::cat(vec![history, columns(&own, 0..net.heads.channels())], 0);
        let recent = inputs.narrow(0, count, net.heads.taps - 1);
        let memory = memories.swap_remove(count - 1).flatten(1, 2);
        for (part, new) in [(&mut state.memory, memory), (&mut state.recent, recent)] {
            let width = part.dims()[1];
            update(part, |part| part.slice_assign([slot..slot + 1, 0..width], new.reshape([1, width])));
        }
    }
    Tensor::cat(outputs, 0).cast(x.dtype())
}

/// See [`Kernels::delta_net_backward`](crate::Kernels::delta_net_backward).
pub fn delta_net_backward<B: Backend>(
    x: Tensor<B, 2>,
    net: &DeltaNet<B>,
    spans: &Spans,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let (heads, device, tokens, previous) = (net.heads, x.device(), spans.tokens(), spans.previous_rows());
    let (empty, history) = slot_of(&DeltaState::new(heads, 1, &device), heads, 0);
    let all = Operands::new(&widen(x.clone()), net, &previous, history);
    let (memories, reads) = all.recur(&previous, &empty);

    let (d_output, weight) = (by_head(widen(d_output), heads.values), net.norm.weight.clone().unsqueeze());
    let normed = normalise(reads.clone(), weight.clone(), net.norm.epsilon);
    let d_gates = d_output.clone() * normed * silu_derivative(all.gates.clone());
    let d_reads = normalise_backward(reads, weight, net.norm.epsilon, d_output * silu(all.gates.clone()));

    let (mut d_memories, mut found) = (vec![empty.clone(); tokens], [(); 5].map(|()| Vec::new()));
    for (token, previous) in previous.iter().enumerate().rev() {
        let [query, key, value, strength, decay] = all.token(token);
        let kept = previous.map_or(&empty, |row| &memories[row]).clone() * decay.clone();
        let prediction_error = value - (key.clone() * kept.clone()).sum_dim(1);
        let d_read = d_reads.clone().narrow(0, token, 1).swap_dims(0, 1);
        let d_memory = d_memories[token].clone() + query * d_read.clone();
        let d_written = (key.clone() * d_memory.clone()).sum_dim(1);
        let d_value = d_written.clone() * strength.clone();
        let d_kept = d_memory.clone() - key * d_value.clone();
        let own = [
            (memories[token].clone() * d_read).sum_dim(2),
            (d_memory * prediction_error.clone() * strength - kept.clone() * d_value.clone()).sum_dim(2),
            d_value,
            (d_written * prediction_error).sum_dim(2),
            (d_kept.clone() * kept).sum_dim(2).sum_dim(1),
        ];
        found
            .iter_mut()
            .zip(own)
            .for_each(|(found, own)| found.push(own.flatten::<2>(0, 1).flatten::<1>(0, 1)));
        if let Some(row) = *previous {
            d_memories[row] = d_memories[row].clone() + d_kept * decay;
        }
    }
    let [d_queries, d_keys, d_values, d_strengths, d_log_decays] =
        found.map(|rows| Tensor::stack::<2>(rows.into_iter().rev().collect(), 0));

    let unscale = |x: &Tensor<B, 3>, d_scaled: Tensor<B, 2>| {
        let (weight, epsilon) = unit_length(heads, &device);
        let summed = d_scaled.reshape([tokens * heads.keys, heads.group(), heads.key_size]).sum_dim(1);
        normalise_backward(x.clone(), weight, epsilon, summed.reshape(x.dims())).flatten::<2>(1, 2)
    };
    let [queries, keys] = &all.unscaled;
    let d_active = vec![unscale(queries, d_queries * heads.query_scale()), unscale(keys, d_keys), d_values];
    let d_convolved = Tensor::cat(d_active, 1) * silu_derivative(all.convolved);
    let mut d_inputs = Tensor::zeros([heads.taps - 1 + tokens, heads.channels()], (&device, DType::F32));
    for (tap, sources) in all.sources.into_iter().enumerate() {
        let share = d_convolved.clone() * rows(&net.convolution, tap..tap + 1);
        d_inputs = d_inputs.select_assign(0, sources, share, IndexingUpdateOp::Add);
    }
    let strengths = all.strengths.flatten::<2>(1, 2);
    let sections = vec![
        d_inputs.narrow(0, heads.taps - 1, tokens),
        d_gates.flatten(1, 2),
        d_strengths * strengths.clone() * (strengths.neg() + 1.0),
        (d_log_decays * net.decay_rates.clone().unsqueeze() * sigmoid(all.steps)).neg(),
    ];
    Tensor::cat(sections, 1).cast(x.dtype())
}
