//! The layer in generation: chunks for a prompt, and the plain recurrence for one new token.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::chunk::CHUNK;
use super::head::{Head, Operands};
use super::sheet::{Multiplier, Sheet};
use super::{advance, empty_memories, with_operands};
use crate::cpu::matrix::Borrowed;
use crate::cpu::output::{Block, Output};
use crate::rows::RowSource;
use crate::{Cpu, DeltaNet, DeltaState, Spans};

pub(in crate::cpu) fn delta_net_cached(
    x: Tensor<Cpu, 2>,
    net: &DeltaNet<Cpu>,
    spans: &Spans,
    state: &mut DeltaState<Cpu>,
    slots: &[usize],
) -> Tensor<Cpu, 2> {
    let (heads, [memory_width, recent_width]) = (net.heads, net.heads.state_widths());
    assert_eq!((slots.len(), state.memory.dims()[1]), (spans.as_slice().len(), memory_width), "the state");
    let mut output = Output::new([spans.tokens(), heads.value_width()], x.dtype());
    let (mut memory, mut recent) = (Borrowed::new(&mut state.memory), Borrowed::new(&mut state.recent));
    let mut memories: Vec<_> = memory.values::<f32>().chunks_mut(memory_width).map(Some).collect();
    let (recent, channels) = (recent.values::<f32>(), heads.channels());

    let (mut rest, mut tasks) = (output.block(), Vec::new());
    for (span, &slot) in spans.as_slice().iter().zip(slots) {
        let mut rows = rest.take_rows(span.queries.len());
        let memory = memories[slot].take().expect("each span has a slot of its own");
        for (key_head, memory) in memory.chunks_mut(memory_width / heads.keys).enumerate() {
            tasks.push((span, slot, key_head, memory, rows.take_columns(heads.value_width() / heads.keys)));
        }
    }
    with_operands(x, net, spans, |operands| {
        let multiplier = || Multiplier::new(operands.isa);
        tasks.into_par_iter().for_each_init(
            multiplier,
            |multiplier, (span, slot, key_head, memory, block)| {
                let previous = (0..span.queries.len()).map(|token| token.checked_sub(1));
                let mut head = Head::new(operands, key_head, span.queries.clone(), previous);
                for (row, history) in
                    recent[slot * recent_width..][..recent_width].chunks(channels).enumerate()
                {
                    for (inputs, columns) in head.inputs.iter_mut().zip(&head.columns) {
                        inputs.row_mut(row).copy_from_slice(&history[columns.clone()]);
                    }
                }
                match span.queries.len() {
                    1 => step(operands, &head, memory, block),
                    _ => read_chunks(multiplier, operands, &head, memory, block),
                }
            },
        );
        for (span, slot) in spans.as_slice().iter().zip(slots) {
            let (own, new) =
                (&mut recent[slot * recent_width..][..recent_width], span.queries.len().min(heads.taps - 1));
            own.copy_within(new * channels.., 0);
            let rows = span.queries.end - new..span.queries.end;
            operands.x.read(
                operands.isa,
                rows,
                0..channels,
                &mut own[recent_width - new * channels..],
                channels,
            );
        }
    });
    drop(rest);
    output.finish()
}

fn read_chunks(
    multiplier: &mut Multiplier,
    operands: &Operands<'_>,
    head: &Head<'_>,
    stored: &mut [f32],
    mut block: Block<'_>,
) {
    let (heads, tokens, mut memories) = (operands.heads, block.rows(), empty_memories(operands));
    for (row, stored) in stored.chunks(heads.value_size).enumerate() {
        memories[row / heads.key_size].row_mut(row % heads.key_size).copy_from_slice(stored);
    }
    for first in (0..tokens).step_by(CHUNK) {
        memories = advance(multiplier, head, first..tokens.min(first + CHUNK), &memories, Some(&mut block));
    }
    for (row, stored) in stored.chunks_mut(heads.value_size).enumerate() {
        stored.copy_from_slice(memories[row / heads.key_size].row(row % heads.key_size));
    }
}

/// One token, in two passes over each memory where it lies.
fn step(operands: &Operands<'_>, head: &Head<'_>, memories: &mut [f32], mut block: Block<'_>) {
    let (isa, size, convolved) = (operands.isa, operands.heads.value_size, head.convolve(0..1));
    let (probes, mut output) = (head.probes(&convolved), Sheet::zeros(1, block.columns()));
    let (query, key) = (probes.row(0), probes.row(1));
    for (member, memory) in memories.chunks_mut(key.len() * size).enumerate() {
        let [strength, decay] = head.rates(member, &(0..1)).map(|rates| rates[0]);
        let (mut written, mut read) =
            (convolved.active[2].row(0)[head.member(member)].to_vec(), vec![0.0; size]);
        isa.run(
            #[inline(always)]
            || {
                for (row, key) in memory.chunks(size).zip(key) {
                    written.iter_mut().zip(row).for_each(|(written, kept)| *written -= key * decay * kept);
                }
                for ((row, key), query) in memory.chunks_mut(size).zip(key).zip(query) {
                    for ((kept, written), read) in row.iter_mut().zip(&written).zip(&mut read) {
                        *kept = *kept * decay + key * strength * written;
                        *read += query * *kept;
                    }
                }
            },
        );
        head.finish(member, 0, &mut read, output.row_mut(0));
    }
    output.write(isa, 0..1, &mut block);
}
