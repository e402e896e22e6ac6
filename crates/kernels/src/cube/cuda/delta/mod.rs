//! The gated delta-rule layer in chunks, on tensor cores. `rule.cu` has the method.
//!
//! Beside its operands and its result, the backward pass holds 4 bytes a token for each column of keys and 6 for
//! each column of values, and 75 KiB for each value head of each chunk. The forward pass holds 4, 2 and 11 KiB.

mod lists;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::server::Handle;

use super::{Argument, Card, Grid, Module};
use crate::cube::matrix::Matrix;
use crate::{DeltaHeads, Spans};
use lists::{CHUNK, Lists, PAST, Section};

/// The width of every head.
const SIZE: usize = 128;
/// Generation gains from chunks once a span has this many tokens.
const SHORTEST_CACHED: usize = CHUNK / 2;

/// The bytes of the kernels' types.
const SHEET: usize = 2 * CHUNK * SIZE;
const TRIANGLE: usize = 10 * 512;
const RATES: usize = 16 * CHUNK;
const SOLVED: usize = 2 * TRIANGLE + RATES;
const DECAY_SHARES: usize = 4 * (4 * 10 * 16 + 8 * (2 * CHUNK + 1));

/// The tokens of a warp of `delta_gate`, and of `delta_gate_backward`.
const GATE_TOKENS: [usize; 2] = [8, 4];

const LAYOUT: &str = include_str!("layout.cuh");
const TILES: &str = include_str!("tiles.cuh");
const WALK: &str = include_str!("walk.cuh");
const STAGES: &str = include_str!("stages.cuh");

/// A launch's arguments. `..` spreads an array of them at the start.
macro_rules! arguments {
    (..$first:expr, $($rest:expr),*) => { $first.into_iter().chain(arguments![$($rest),*]).collect() };
    ($($argument:expr),*) => { vec![$(Argument::from($argument)),*] };
}

impl<R: CubeRuntime> From<&Matrix<R>> for Argument {
    fn from(matrix: &Matrix<R>) -> Self {
        matrix.pointer()
    }
}

fn blocks(count: usize, threads: usize, shared_bytes: usize) -> Grid {
    Grid { blocks: [count, 1, 1], threads, shared_bytes }
}

fn warps(count: usize) -> Grid {
    blocks(count.div_ceil(4), 128, 0)
}

/// Whether a lane can read four values of any row at once.
fn has_fours<R: CubeRuntime>(matrix: &Matrix<R>) -> bool {
    Matrix::vector_size(&[matrix], &[]) >= 4
}

/// A layer whose shapes these kernels take.
pub(in crate::cube) struct Chunked<'a, R: CubeRuntime> {
    card: Card,
    heads: DeltaHeads,
    x: &'a Matrix<R>,
    convolution: &'a Matrix<R>,
    decay_rates: &'a Matrix<R>,
    decay_biases: &'a Matrix<R>,
    norm: &'a Matrix<R>,
    /// The norm's, for the reads of queries of length 1.
    epsilon: f32,
}

/// A batch's lists, and their words on the device.
struct Uploaded(Lists, Handle);

impl Uploaded {
    fn pointer(&self, section: Section) -> Argument {
        (&self.1.clone().offset_start(4 * section.start as u64)).into()
    }
}

/// What the forward pass finds on its way to the gated norm.
struct Reading<R: CubeRuntime> {
    probes: Matrix<R>,
    solved: Matrix<R>,
    /// The prediction errors if the memories were kept, and otherwise the values.
    errors: Matrix<R>,
    reads: Matrix<R>,
}

impl<'a, R: CubeRuntime> Chunked<'a, R> {
    /// # Safety
    /// The operands must have the shapes and types that [`DeltaNet`](crate::DeltaNet) gives for `heads`.
    pub unsafe fn new(
        heads: DeltaHeads,
        [x, convolution, decay_rates, decay_biases, norm]: [&'a Matrix<R>; 5],
        epsilon: f32,
    ) -> Option<Self> {
        let fits = (heads.key_size, heads.value_size, heads.taps) == (SIZE, SIZE, PAST + 1)
            && has_fours(x)
            && convolution.is_dense()
            && norm.is_dense();
        let (card, epsilon) = (Card::of(x).filter(|_| fits)?, epsilon * SIZE as f32);
        Some(Self { card, heads, x, convolution, decay_rates, decay_biases, norm, epsilon })
    }

    fn module(&self, name: &'static str, files: [&'static str; 2]) -> Module<'_> {
        let constants = [("KEYS", self.heads.keys), ("VALUES", self.heads.values)];
        self.card.module(name, &[LAYOUT, TILES, WALK, STAGES, files[0], files[1]], &constants)
    }

    fn forward_module(&self) -> Module<'_> {
        self.module("delta", [include_str!("stages.cu"), include_str!("rule.cu")])
    }

    fn upload(&self, lists: Lists) -> Uploaded {
        let handle = self.x.client().create_from_slice(bytemuck::cast_slice(&lists.words));
        Uploaded(lists, handle)
    }

    /// `bytes` for each value head of each chunk.
    fn by_chunk(&self, lists: &Lists, bytes: usize) -> Matrix<R> {
        self.x.empty([lists.chunks.count, self.heads.values * bytes / 2], self.x.dtype())
    }

    fn memories(&self, lists: &Lists) -> Matrix<R> {
        self.x.empty([lists.memories.max(1), self.heads.state_widths()[0]], DType::F32)
    }

    fn walks(&self, chains: Section) -> Grid {
        blocks(2 * self.heads.values * chains.count, 128, 2 * (2 * SHEET + SOLVED))
    }

    fn convolutions(&self, lists: &Lists) -> Grid {
        warps(lists.pieces.count * self.heads.channels() / SIZE)
    }

    /// `x` and its stride, for a kernel that reads `columns` of its columns.
    fn input(&self, columns: usize) -> [Argument; 2] {
        [self.x.pointer_using(self.x.rows() * columns), self.x.stride().into()]
    }

    /// # Safety
    /// The lists must be of `x`'s rows, and name only rows that `memories` and `recent` have. `snapshots` must have a
    /// memory for each chunk.
    unsafe fn read(
        &self,
        uploaded @ Uploaded(lists, _): &Uploaded,
        memories: &Matrix<R>,
        recent: Option<&Matrix<R>>,
        snapshots: Option<&Matrix<R>>,
    ) -> Reading<R> {
        let (Self { heads, x, .. }, module) = (self, self.forward_module());
        let [probes, errors, reads] =
            [2 * heads.keys, heads.values, heads.values].map(|count| x.empty_rows(count * SIZE));
        let solved = self.by_chunk(lists, SOLVED);
        // SAFETY: `new`'s caller vouches for the operands and ours for the lists, and the rest were just made.
        unsafe {
            let arguments = arguments![
                ..self.input(heads.channels()),
                x.rows(),
                recent,
                self.convolution,
                uploaded.pointer(lists.pieces),
                lists.pieces.count,
                &probes,
                &errors
            ];
            module.launch("delta_convolve", self.convolutions(lists), arguments);
            let grid = blocks(lists.chunks.count * heads.values, 128, 2 * SHEET + RATES);
            let arguments = arguments![
                ..self.input(2 * heads.values),
                &probes,
                self.decay_rates,
                self.decay_biases,
                uploaded.pointer(lists.chunks),
                &solved
            ];
            module.launch("delta_solve", grid, arguments);
            for &chains in &lists.advances {
                let arguments = arguments![
                    uploaded.pointer(chains),
                    &probes,
                    &solved,
                    &errors,
                    memories,
                    &reads,
                    snapshots
                ];
                module.launch("delta_advance", self.walks(chains), arguments);
            }
        }
        Reading { probes, solved, errors, reads }
    }

    fn gate(&self, Reading { reads, .. }: Reading<R>) -> Matrix<R> {
        let grid = warps(reads.rows().div_ceil(GATE_TOKENS[0]) * self.heads.values);
        let arguments =
            arguments![..self.input(reads.columns()), reads.rows(), self.norm, self.epsilon, &reads];
        // SAFETY: `new`'s caller vouches for the operands, and `read` made the reads.
        unsafe { self.forward_module().launch("delta_gate", grid, arguments) };
        reads
    }

    fn lists(&self, spans: &Spans) -> Uploaded {
        assert_eq!(spans.tokens(), self.x.rows(), "the spans' rows");
        self.upload(Lists::new(spans))
    }

    pub fn forward(&self, spans: &Spans) -> Matrix<R> {
        let uploaded = self.lists(spans);
        // SAFETY: the lists are of these rows, and name no recent one.
        self.gate(unsafe { self.read(&uploaded, &self.memories(&uploaded.0), None, None) })
    }

    /// Leaves `recent` as it was. Nothing, if every span is short.
    ///
    /// # Safety
    /// The spans must be of `x`'s rows, and each have a slot of its own in a state of this layer's widths.
    pub unsafe fn forward_cached(
        &self,
        spans: &Spans,
        [memories, recent]: [&Matrix<R>; 2],
        slots: &[usize],
    ) -> Option<Matrix<R>> {
        let is_long = spans.as_slice().iter().any(|span| span.queries.len() >= SHORTEST_CACHED);
        (is_long && memories.is_dense() && recent.is_dense()).then(|| {
            // SAFETY: the caller vouches for the spans and the slots.
            self.gate(unsafe {
                self.read(&self.upload(Lists::cached(spans, slots)), memories, Some(recent), None)
            })
        })
    }

    /// Nothing, if the rows of `d_output` are not aligned.
    pub fn backward(&self, spans: &Spans, d_output: &Matrix<R>) -> Option<Matrix<R>> {
        let Self { heads, x, .. } = self;
        let d_output =
            Some(d_output.clone().expect([x.rows(), heads.value_width()], x.dtype())).filter(has_fours)?;
        let module = self
            .module("delta_backward", [include_str!("stages_backward.cu"), include_str!("rule_backward.cu")]);
        let uploaded @ Uploaded(lists, _) = &self.lists(spans);
        let (memories, [snapshots, d_snapshots]) =
            (self.memories(lists), [(); 2].map(|()| self.by_chunk(lists, 2 * SIZE * SIZE)));
        let [d_values, dx] = [heads.value_width(), heads.width()].map(|width| x.empty_rows(width));
        let scales = (x.dtype() == DType::F16).then(|| x.empty([1, heads.values], DType::F32));
        let (scales, gate_rows) = (scales.as_ref(), x.rows().div_ceil(GATE_TOKENS[1]));
        let dx_using = |columns: usize| dx.pointer_using(x.rows() * columns);
        // SAFETY: the operands were checked, the rest were just made, and the lists name only their rows.
        unsafe {
            // The kernels turn `reads` into its gradient and then into the queries', and `errors` into the keys'.
            let Reading { probes, solved, errors, reads } =
                self.read(uploaded, &memories, None, Some(&snapshots));
            let gate = |peaks: Option<&Matrix<R>>| {
                let arguments = arguments![
                    ..self.input(reads.columns()),
                    x.rows(),
                    self.norm,
                    self.epsilon,
                    &d_output,
                    d_output.stride(),
                    scales,
                    peaks,
                    &reads,
                    dx_using(reads.columns())
                ];
                module.launch("delta_gate_backward", warps(gate_rows * heads.values), arguments);
            };
            if scales.is_some() {
                let peaks = x.empty([gate_rows, heads.values], DType::F32);
                gate(Some(&peaks));
                module.launch(
                    "delta_peak",
                    blocks(heads.values, 32, 0),
                    arguments![&peaks, gate_rows, scales],
                );
            }
            gate(None);
            for &chains in &lists.retreats {
                let arguments = arguments![
                    uploaded.pointer(chains),
                    &probes,
                    &solved,
                    &reads,
                    &memories,
                    &d_values,
                    &d_snapshots
                ];
                module.launch("delta_retreat", self.walks(chains), arguments);
            }
            let grid = blocks(lists.chunks.count * heads.values, 256, 5 * SHEET + SOLVED + DECAY_SHARES);
            let arguments = arguments![
                ..self.input(heads.values),
                &probes,
                self.decay_rates,
                self.decay_biases,
                uploaded.pointer(lists.chunks),
                &solved,
                &snapshots,
                &d_snapshots,
                &d_values,
                scales,
                &reads,
                &errors,
                dx_using(2 * heads.values)
            ];
            module.launch("delta_probe", grid, arguments);
            let arguments = arguments![
                ..self.input(heads.channels()),
                self.convolution,
                uploaded.pointer(lists.pieces),
                lists.pieces.count,
                &reads,
                &errors,
                &d_values,
                scales,
                dx_using(heads.channels())
            ];
            module.launch("delta_convolve_backward", self.convolutions(lists), arguments);
        }
        Some(dx)
    }
}
