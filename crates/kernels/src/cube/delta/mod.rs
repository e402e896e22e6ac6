//! The gated delta-rule layer, a token at a time, unless the chunked kernels in CUDA C++ take it. Here everything
//! between its input and its output is f32.

mod rule;
mod stages;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
#[cfg(feature = "cuda")]
use super::cuda::delta::Chunked;
use super::grid::{lanes, units};
use super::matrix::Matrix;
use crate::spans::runs;
use crate::{DeltaHeads, DeltaNet, Spans};
use rule::{delta_advance_kernel, delta_probe_kernel, delta_retreat_kernel};
use stages::*;

/// The backward pass keeps a memory and its gradient for each run of this many tokens.
const CHUNK: usize = 64;
/// The rule is one long chain for each column, so small cubes, which spread over more of the device.
const RULE_UNITS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    heads: DeltaHeads,
    /// The units that share a head, or a line of a memory.
    lanes: usize,
}

impl Layout {
    fn key_width(&self) -> usize {
        self.heads.keys * self.heads.key_size
    }

    /// Cubes for each of `count` families or chunks, with lanes for `size` lines of each value head.
    fn rule_cubes(&self, size: usize, count: usize) -> CubeCount {
        CubeCount::new_2d((self.heads.values * size * self.lanes).div_ceil(RULE_UNITS) as u32, count as u32)
    }
}

/// Where each token's history lies, in the forms that the kernels document.
struct Lists {
    sources: Vec<u32>,
    /// Each family's first chunk, and then the number of chunks.
    families: Vec<u32>,
    chunks: Vec<u32>,
}

impl Lists {
    /// Each chunk of at most `longest` tokens gets a row of the memories.
    fn new(spans: &Spans, taps: usize, longest: usize) -> Self {
        let previous = spans.previous_rows();
        let source = |token, tap| {
            (tap + 1..taps).try_fold(token, |row: usize, _| previous[row]).map_or(0, |row| row as u32 + 1)
        };
        let sources = (0..previous.len() * taps).map(|entry| source(entry / taps, entry % taps)).collect();
        let runs = runs(&previous, longest);
        let starts =
            spans.families().into_iter().map(|family| family[0].queries.start).chain([spans.tokens()]);
        let families =
            starts.map(|start| runs.partition_point(|(run, _)| run.start < start) as u32).collect();
        let chunks = runs.iter().enumerate().flat_map(|(index, (run, parent))| {
            [run.start, run.end, parent.map_or(0, |parent| parent + 1), index]
        });
        Self { sources, families, chunks: chunks.map(|word| word as u32).collect() }
    }

    /// Each span is one chunk, which starts and ends in its slot.
    fn cached(spans: &Spans, taps: usize, slots: &[usize]) -> Self {
        let (mut sources, mut chunks, past) = (Vec::new(), Vec::new(), taps - 1);
        for (span, slot) in spans.as_slice().iter().zip(slots) {
            let history = (0..past).map(|row| spans.tokens() + slot * past + row);
            let rows: Vec<u32> = history.chain(span.queries.clone()).map(|row| row as u32 + 1).collect();
            sources.extend(rows.windows(taps).flatten());
            chunks.extend([span.queries.start, span.queries.end, slot + 1, *slot].map(|word| word as u32));
        }
        Self { sources, families: (0..=slots.len() as u32).collect(), chunks }
    }

    /// `sources` the other way round.
    fn readers(&self, tokens: usize) -> Vec<u32> {
        let mut entries: Vec<u32> =
            (0..self.sources.len() as u32).filter(|entry| self.sources[*entry as usize] > 0).collect();
        entries.sort_by_key(|entry| self.sources[*entry as usize]);
        let start = |token| {
            (tokens + 1 + entries.partition_point(|entry| self.sources[*entry as usize] as usize <= token))
                as u32
        };
        (0..=tokens).map(start).chain(entries.iter().copied()).collect()
    }
}

/// The layer's operands, checked against its layout.
pub(super) struct Layer<R: CubeRuntime> {
    layout: Layout,
    x: Matrix<R>,
    convolution: Matrix<R>,
    decay_rates: Matrix<R>,
    decay_biases: Matrix<R>,
    norm: (Matrix<R>, f32),
}

/// What the forward pass finds on its way to the gated norm.
struct Reading<R: CubeRuntime> {
    sums: Matrix<R>,
    probes: Matrix<R>,
    rates: Matrix<R>,
    reads: Matrix<R>,
    prediction_errors: Matrix<R>,
}

impl<R: CubeRuntime> Layer<R> {
    pub fn new(x: Matrix<R>, net: &DeltaNet<Gpu<R>>, spans: &Spans) -> Self {
        let (heads, dtype) = (net.heads, x.dtype());
        let vector = |tensor: &burn::tensor::Tensor<Gpu<R>, 1>, width| {
            Matrix::new(tensor.clone()).expect([1, width], DType::F32)
        };
        Self {
            layout: Layout { heads, lanes: lanes(x.client()).min(8) },
            x: x.expect([spans.tokens(), heads.width()], dtype),
            convolution: Matrix::new(net.convolution.clone())
                .expect([heads.taps, heads.channels()], DType::F32),
            decay_rates: vector(&net.decay_rates, heads.values),
            decay_biases: vector(&net.decay_biases, heads.values),
            norm: (vector(&net.norm.weight, heads.value_size), net.norm.epsilon),
        }
    }

    #[cfg(feature = "cuda")]
    fn chunked(&self) -> Option<Chunked<'_, R>> {
        let Self { layout, x, convolution, decay_rates, decay_biases, norm: (weight, epsilon) } = self;
        // SAFETY: `new` checked the operands.
        unsafe { Chunked::new(layout.heads, [x, convolution, decay_rates, decay_biases, weight], *epsilon) }
    }

    /// An f32 matrix with a row for each token.
    fn wide(&self, columns: usize) -> Matrix<R> {
        self.x.empty([self.x.rows(), columns], DType::F32)
    }

    /// A row for each chunk.
    fn memories(&self, lists: &Lists) -> Matrix<R> {
        self.x.empty([lists.chunks.len() / 4, self.layout.heads.state_widths()[0]], DType::F32)
    }

    /// Lanes for each of `heads` heads of each token.
    fn by_head(&self, heads: usize) -> (CubeCount, CubeDim) {
        units(self.x.rows() * heads * self.layout.lanes)
    }

    /// `lists` must name only rows that `memories` and `recent` have.
    fn read(&self, lists: &Lists, memories: &Matrix<R>, recent: &Matrix<R>) -> Reading<R> {
        let Self { layout, x, .. } = self;
        let (client, heads, tokens, dtype) = (x.client(), layout.heads, x.rows(), x.dtype().into());
        let widths = [
            heads.channels(),
            2 * layout.key_width(),
            2 * heads.values,
            heads.value_width(),
            heads.value_width(),
        ];
        let [sums, probes, rates, reads, prediction_errors] = widths.map(|width| self.wide(width));
        // SAFETY: `new` checked the operands, the rest were just made, and the callers check the lists.
        unsafe {
            let (count, dim) = units(tokens * heads.channels());
            delta_convolve_kernel::launch_unchecked(
                client,
                count,
                dim,
                x.argument(1),
                recent.argument(1),
                self.convolution.argument(1),
                x.upload(&lists.sources),
                sums.argument(1),
                tokens,
                *layout,
                dtype,
            );
            let (count, dim) = self.by_head(2 * heads.keys);
            delta_scale_kernel::launch_unchecked(
                client,
                count,
                dim,
                sums.argument(1),
                probes.argument(1),
                tokens,
                *layout,
            );
            let (count, dim) = units(tokens * heads.values);
            delta_rates_kernel::launch_unchecked(
                client,
                count,
                dim,
                x.argument(1),
                self.decay_rates.array(),
                self.decay_biases.array(),
                rates.argument(1),
                tokens,
                *layout,
                dtype,
            );
            delta_advance_kernel::launch_unchecked(
                client,
                layout.rule_cubes(heads.value_size, lists.families.len() - 1),
                CubeDim::new_1d(RULE_UNITS as u32),
                sums.argument(1),
                probes.argument(1),
                rates.argument(1),
                x.upload(&lists.families),
                x.upload(&lists.chunks),
                memories.argument(1),
                reads.argument(1),
                prediction_errors.argument(1),
                *layout,
            );
        }
        Reading { sums, probes, rates, reads, prediction_errors }
    }

    fn gate(&self, reads: &Matrix<R>) -> Matrix<R> {
        let Self { layout, x, norm: (weight, epsilon), .. } = self;
        let (output, (count, dim)) =
            (x.empty_rows(layout.heads.value_width()), self.by_head(layout.heads.values));
        // SAFETY: `new` checked the operands, and `reads` is as large as the output.
        unsafe {
            delta_gate_kernel::launch_unchecked(
                x.client(),
                count,
                dim,
                x.argument(1),
                reads.argument(1),
                weight.array(),
                output.argument(1),
                x.rows(),
                *epsilon,
                *layout,
                x.dtype().into(),
            );
        }
        output
    }

    pub fn forward(&self, spans: &Spans) -> Matrix<R> {
        #[cfg(feature = "cuda")]
        if let Some(chunked) = self.chunked() {
            return chunked.forward(spans);
        }
        let lists = Lists::new(spans, self.layout.heads.taps, usize::MAX);
        // These lists name no recent row, so any matrix will do for them.
        self.gate(&self.read(&lists, &self.memories(&lists), &self.convolution).reads)
    }

    pub fn forward_cached(
        &self,
        spans: &Spans,
        [memories, recent]: [Matrix<R>; 2],
        slots: &[usize],
    ) -> Matrix<R> {
        let (Self { layout, x, .. }, rows) = (self, memories.rows());
        let [memory_width, recent_width] = layout.heads.state_widths();
        let (memories, recent) = (
            memories.expect([rows, memory_width], DType::F32),
            recent.expect([rows, recent_width], DType::F32),
        );
        let is_own = |(index, slot): (usize, &usize)| *slot < rows && !slots[..index].contains(slot);
        assert!(
            slots.len() == spans.as_slice().len() && slots.iter().enumerate().all(is_own),
            "each span has a slot of its own"
        );

        let output = self.output_cached(spans, [&memories, &recent], slots);
        let entries = spans
            .as_slice()
            .iter()
            .zip(slots)
            .flat_map(|(span, slot)| [span.queries.start, span.queries.len(), *slot]);
        let (entries, (count, dim)) = (
            entries.map(|word| word as u32).collect::<Vec<_>>(),
            units(slots.len() * layout.heads.channels()),
        );
        // SAFETY: the slots and the state's shape were just checked.
        unsafe {
            delta_remember_kernel::launch_unchecked(
                x.client(),
                count,
                dim,
                x.argument(1),
                x.upload(&entries),
                recent.argument(1),
                slots.len(),
                *layout,
                x.dtype().into(),
            );
        }
        output
    }

    /// Advances `memories`, and leaves `recent` as it was. The caller checks their shapes and the slots.
    fn output_cached(
        &self,
        spans: &Spans,
        [memories, recent]: [&Matrix<R>; 2],
        slots: &[usize],
    ) -> Matrix<R> {
        #[cfg(feature = "cuda")]
        if let Some(chunked) = self.chunked()
            // SAFETY: `new` checked the spans, and the caller the rest.
            && let Some(output) = unsafe { chunked.forward_cached(spans, [memories, recent], slots) }
        {
            return output;
        }
        self.gate(&self.read(&Lists::cached(spans, self.layout.heads.taps, slots), memories, recent).reads)
    }

    pub fn backward(&self, spans: &Spans, d_output: Matrix<R>) -> Matrix<R> {
        #[cfg(feature = "cuda")]
        if let Some(dx) = self.chunked().and_then(|chunked| chunked.backward(spans, &d_output)) {
            return dx;
        }
        let Self { layout, x, norm: (weight, epsilon), .. } = self;
        let (client, heads, tokens, dtype) = (x.client(), layout.heads, x.rows(), x.dtype().into());
        let d_output = d_output.expect([tokens, heads.value_width()], x.dtype());
        let (lists, dx) = (Lists::new(spans, heads.taps, CHUNK), x.empty_rows(heads.width()));
        let (memories, d_memories) = (self.memories(&lists), self.memories(&lists));
        let Reading { sums, probes, rates, reads, prediction_errors } =
            self.read(&lists, &memories, &self.convolution);
        let widths = [
            heads.value_width(),
            3 * heads.value_width(),
            2 * heads.values * heads.key_size,
            2 * layout.key_width(),
        ];
        let [d_reads, found, d_probes, d_unscaled] = widths.map(|width| self.wide(width));
        let rule_dim = CubeDim::new_1d(RULE_UNITS as u32);
        // SAFETY: the operands were checked, the rest were just made, and the lists name only their rows.
        unsafe {
            let (count, dim) = self.by_head(heads.values);
            delta_gate_backward_kernel::launch_unchecked(
                client,
                count.clone(),
                dim,
                x.argument(1),
                reads.argument(1),
                weight.array(),
                d_output.argument(1),
                d_reads.argument(1),
                dx.argument(1),
                tokens,
                *epsilon,
                *layout,
                dtype,
            );
            delta_retreat_kernel::launch_unchecked(
                client,
                layout.rule_cubes(heads.value_size, lists.families.len() - 1),
                rule_dim,
                sums.argument(1),
                probes.argument(1),
                rates.argument(1),
                x.upload(&lists.families),
                x.upload(&lists.chunks),
                memories.argument(1),
                reads.argument(1),
                prediction_errors.argument(1),
                d_reads.argument(1),
                d_memories.argument(1),
                found.argument(1),
                *layout,
            );
            delta_rates_backward_kernel::launch_unchecked(
                client,
                count,
                dim,
                x.argument(1),
                self.decay_rates.array(),
                self.decay_biases.array(),
                found.argument(1),
                dx.argument(1),
                tokens,
                *layout,
                dtype,
            );
            delta_probe_kernel::launch_unchecked(
                client,
                layout.rule_cubes(heads.key_size, memories.rows()),
                rule_dim,
                probes.argument(1),
                rates.argument(1),
                x.upload(&lists.chunks),
                memories.argument(1),
                d_memories.argument(1),
                prediction_errors.argument(1),
                d_reads.argument(1),
                found.argument(1),
                d_probes.argument(1),
                *layout,
            );
            let (count, dim) = self.by_head(2 * heads.keys);
            delta_scale_backward_kernel::launch_unchecked(
                client,
                count,
                dim,
                sums.argument(1),
                d_probes.argument(1),
                d_unscaled.argument(1),
                tokens,
                *layout,
            );
            let (count, dim) = units(tokens * heads.channels());
            delta_convolve_backward_kernel::launch_unchecked(
                client,
                count,
                dim,
                sums.argument(1),
                d_unscaled.argument(1),
                found.argument(1),
                self.convolution.argument(1),
                x.upload(&lists.readers(tokens)),
                dx.argument(1),
                tokens,
                *layout,
                dtype,
            );
        }
        dx
    }
}
