//! The gated delta-rule layer, from its convolution to its gated norm, in f32.
//!
//! A task takes one key head of one family of spans, a chunk of tokens at a time, so that everything
//! between the layer's input and its output stays in the cache. The backward pass keeps nothing from
//! the forward pass: it finds the memory before each chunk again, and then goes back through them.

mod cached;
mod chunk;
mod head;
mod sheet;

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

pub(super) use cached::delta_net_cached;

use super::matrix::{Held, Matrix};
use super::output::{Block, Output};
use crate::simd::Isa;
use crate::{Cpu, DeltaNet, Span, Spans};
use chunk::{CHUNK, Probes};
use head::{Head, Operands};
use sheet::{Multiplier, Sheet};

fn with_operands<R>(
    x: Tensor<Cpu, 2>,
    net: &DeltaNet<Cpu>,
    spans: &Spans,
    work: impl FnOnce(&Operands<'_>) -> R,
) -> R {
    assert_eq!(x.dims(), [spans.tokens(), net.heads.width()], "the shape of the layer's input");
    assert_eq!(net.convolution.dims(), [net.heads.taps, net.heads.channels()], "the convolution's shape");
    let [x, convolution] = [x, net.convolution.clone()].map(Held::new);
    let [rates, biases, norm] =
        [&net.decay_rates, &net.decay_biases, &net.norm.weight].map(|it| Held::new(it.clone()));
    work(&Operands {
        isa: Isa::for_dtype(DType::F32),
        heads: net.heads,
        x: x.matrix(),
        convolution: convolution.f32s(),
        rates: rates.f32s(),
        biases: biases.f32s(),
        norm: (norm.f32s(), net.norm.epsilon),
    })
}

/// Spans that share prefixes, as a tree of chunks. Tokens count from the first of its rows.
struct Family {
    rows: Range<usize>,
    previous: Vec<Option<usize>>,
    /// Each chunk's tokens, and the chunk that it continues.
    chunks: Vec<(Range<usize>, Option<usize>)>,
}

impl Family {
    fn all(spans: &Spans) -> Vec<Self> {
        let previous = spans.previous_rows();
        let family = |spans: &[Span]| {
            let rows = spans[0].queries.start..spans[spans.len() - 1].queries.end;
            let previous: Vec<_> =
                previous[rows.clone()].iter().map(|row| row.map(|row| row - rows.start)).collect();
            let chunks = crate::spans::runs(&previous, CHUNK);
            Self { rows, previous, chunks }
        };
        spans.families().into_iter().map(family).collect()
    }

    /// A task for each key head of each family, with its columns of each section of `output`.
    fn tasks<'a, const N: usize>(
        families: &'a [Self],
        key_heads: usize,
        mut output: Block<'a>,
        sections: [usize; N],
    ) -> Vec<(&'a Self, usize, [Block<'a>; N])> {
        let mut tasks = Vec::new();
        for family in families {
            let mut rows = output.take_rows(family.rows.len());
            let mut blocks = sections.map(|width| (rows.take_columns(width), width / key_heads));
            let mut own = || blocks.each_mut().map(|(block, width)| block.take_columns(*width));
            tasks.extend((0..key_heads).map(|key_head| (family, key_head, own())));
        }
        tasks
    }
}

/// Reads one chunk of a head, writes its output if there is a `block`, and returns the next memories.
fn advance(
    multiplier: &mut Multiplier,
    head: &Head<'_>,
    tokens: Range<usize>,
    memories: &[Sheet],
    block: Option<&mut Block<'_>>,
) -> Vec<Sheet> {
    let convolved = head.convolve(tokens.clone());
    let probes = Probes::new(multiplier, head.probes(&convolved));
    let mut output = block.map(|block| (Sheet::zeros(tokens.len(), block.columns()), block));
    let mut next = Vec::new();
    for (member, memory) in memories.iter().enumerate() {
        let chunk = head.chunk(multiplier, &convolved, &probes, member, memory);
        next.push(chunk.next_memory(multiplier));
        if let Some((output, _)) = &mut output {
            let mut reads = chunk.outputs(multiplier);
            for (index, token) in tokens.clone().enumerate() {
                head.finish(member, token, reads.row_mut(index), output.row_mut(index));
            }
        }
    }
    if let Some((output, block)) = output {
        output.write(multiplier.isa, 0..tokens.len(), block);
    }
    next
}

fn empty_memories(operands: &Operands<'_>) -> Vec<Sheet> {
    vec![Sheet::zeros(operands.heads.key_size, operands.heads.value_size); operands.heads.group()]
}

pub(super) fn delta_net(x: Tensor<Cpu, 2>, net: &DeltaNet<Cpu>, spans: &Spans) -> Tensor<Cpu, 2> {
    let (heads, families) = (net.heads, Family::all(spans));
    let mut output = Output::new([spans.tokens(), heads.value_width()], x.dtype());
    let tasks = Family::tasks(&families, heads.keys, output.block(), [heads.value_width()]);
    with_operands(x, net, spans, |operands| {
        let (multiplier, empty) = (|| Multiplier::new(operands.isa), empty_memories(operands));
        tasks.into_par_iter().for_each_init(multiplier, |multiplier, (family, key_head, [mut block])| {
            let head = Head::new(operands, key_head, family.rows.clone(), family.previous.iter().copied());
            let mut after = Vec::<Vec<Sheet>>::new();
            for (index, (tokens, parent)) in family.chunks.iter().enumerate() {
                let memories = parent.map_or(&empty, |parent| &after[parent]);
                after.push(advance(multiplier, &head, tokens.clone(), memories, Some(&mut block)));
                let is_done =
                    |parent: &usize| family.chunks[index + 1..].iter().all(|chunk| chunk.1 != Some(*parent));
                parent.filter(is_done).into_iter().for_each(|parent| after[parent].clear());
            }
        });
    });
    output.finish()
}

pub(super) fn delta_net_backward(
    x: Tensor<Cpu, 2>,
    net: &DeltaNet<Cpu>,
    spans: &Spans,
    d_output: Tensor<Cpu, 2>,
) -> Tensor<Cpu, 2> {
    let (heads, families) = (net.heads, Family::all(spans));
    assert_eq!(d_output.dims(), [spans.tokens(), heads.value_width()], "the output gradient's shape");
    let (mut dx, d_output) = (Output::new(x.dims(), x.dtype()), Held::new(d_output));
    let tasks =
        Family::tasks(&families, heads.keys, dx.block(), heads.sections().map(|section| section.len()));
    let (d_output, width) = (d_output.matrix(), heads.group() * heads.value_size);
    with_operands(x, net, spans, |operands| {
        let multiplier = || Multiplier::new(operands.isa);
        tasks.into_par_iter().for_each_init(multiplier, |multiplier, (family, key_head, mut blocks)| {
            let head = Head::new(operands, key_head, family.rows.clone(), family.previous.iter().copied());
            let d_output = d_output.block(family.rows.clone(), key_head * width..(key_head + 1) * width);
            let found = go_back(multiplier, operands, &head, family, d_output);
            for (sheet, block) in found.iter().zip(&mut blocks) {
                sheet.write(operands.isa, sheet.rows - family.rows.len()..sheet.rows, block);
            }
        });
    });
    dx.finish()
}

/// The gradient of each section of a head's input.
fn go_back(
    multiplier: &mut Multiplier,
    operands: &Operands<'_>,
    head: &Head<'_>,
    family: &Family,
    d_output: Matrix<'_>,
) -> [Sheet; 6] {
    let (isa, heads, empty) = (operands.isa, operands.heads, empty_memories(operands));
    let mut after = Vec::<Vec<Sheet>>::new();
    for (index, (tokens, parent)) in family.chunks.iter().enumerate() {
        let is_continued = family.chunks[index + 1..].iter().any(|chunk| chunk.1 == Some(index));
        let memories = parent.map_or(&empty, |parent| &after[parent]);
        after.push(if is_continued {
            advance(multiplier, head, tokens.clone(), memories, None)
        } else {
            Vec::new()
        });
    }

    let mut d_inputs = head.inputs.each_ref().map(|inputs| Sheet::zeros(inputs.rows, inputs.columns));
    let (mut d_gates, mut d_after) = (head.gates.clone(), vec![None::<Vec<Sheet>>; family.chunks.len()]);
    let [mut d_strengths, mut d_decays] = [(); 2].map(|()| Sheet::zeros(family.rows.len(), heads.group()));
    for (index, (tokens, parent)) in family.chunks.iter().enumerate().rev() {
        let (n, convolved) = (tokens.len(), head.convolve(tokens.clone()));
        let probes = Probes::new(multiplier, head.probes(&convolved));
        let upstream = Sheet::read(isa, d_output, tokens.clone(), 0..d_output.columns, 0);
        let (mut d_probes, mut d_values) =
            (Sheet::zeros(2 * n, heads.key_size), Sheet::zeros(n, upstream.columns));
        let d_memories = d_after[index].take().unwrap_or_else(|| empty.clone());
        let memories = parent.map_or(&empty, |parent| &after[parent]);

        for (member, (memory, d_memory)) in memories.iter().zip(d_memories).enumerate() {
            let (chunk, own) =
                (head.chunk(multiplier, &convolved, &probes, member, memory), head.member(member));
            let (reads, mut d_reads) = (chunk.outputs(multiplier), Sheet::zeros(n, heads.value_size));
            for (row, token) in tokens.clone().enumerate() {
                let (gate, upstream) =
                    (&mut d_gates.row_mut(token)[own.clone()], &upstream.row(row)[own.clone()]);
                head.finish_backward(reads.row(row), gate, upstream, d_reads.row_mut(row));
            }
            let found = chunk.backward(multiplier, &d_reads, d_memory, &mut d_probes);
            for (row, token) in tokens.clone().enumerate() {
                d_values.row_mut(row)[own.clone()].copy_from_slice(found.values.row(row));
                [d_strengths.row_mut(token)[member], d_decays.row_mut(token)[member]] =
                    head.rates_backward(member, token, [found.strengths[row], found.log_decays[row]]);
            }
            if let Some(parent) = *parent {
                let sums = d_after[parent].get_or_insert_with(|| empty.clone());
                isa.add(sums[member].flat_mut(), found.memory.flat());
            }
        }
        let [d_queries, d_keys] = head.probes_backward(&convolved, &d_probes);
        head.convolve_backward(&convolved, [d_queries, d_keys, d_values], &mut d_inputs);
    }
    let [d_queries, d_keys, d_values] = d_inputs;
    [d_queries, d_keys, d_values, d_gates, d_strengths, d_decays]
}
