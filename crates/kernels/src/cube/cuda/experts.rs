//! All experts in one launch, straight from their packed or 16-bit weights.

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeRuntime;
use cubecl::server::Handle;
use cuda_runtime::Stream;

use super::routing::{list, on_card};
use super::{Argument, Card, Grid, Module};
use crate::cube::Gpu;
use crate::cube::matrix::Matrix;
use crate::{ExpertProjection, Experts, InputRows, LowRank, Projected, Weight, indices};

const SHARED_SOURCE: &str = include_str!("experts.cuh");
/// The rows of a small tile, which serves where experts have no more than that on average.
const FEW: usize = 16;

/// A matrix as `experts.cu`'s `Matrix`, if that kernel can read it.
fn address_of<R: CubeRuntime>(matrix: &Weight<Gpu<R>>, stream: &Stream) -> Option<[u64; 4]> {
    let ([outputs, inputs], count) = (matrix.dims(), matrix.dims().iter().product::<usize>());
    let address = |buffer: &Handle, bytes: usize| {
        assert!(buffer.size_in_used() >= bytes as u64, "a weight's buffer is too short");
        Some(stream.address(buffer)).filter(|address| address.is_multiple_of(16))
    };
    if !(outputs | inputs).is_multiple_of(8) || u32::try_from(count).is_err() {
        return None;
    }
    match matrix {
        Weight::Dense(tensor) => {
            let tensor = tensor.clone().into_primitive().tensor();
            let fits = tensor.is_contiguous() && matches!(tensor.dtype, DType::BF16 | DType::F16);
            Some([address(fits.then_some(&tensor.handle)?, 2 * count)?, 0, 0, 0])
        }
        Weight::Packed(packed) => {
            let (buffers, blocks) = (packed.nf4_buffers().filter(|_| inputs.is_multiple_of(64))?, count / 64);
            let (scale_codes, scales, offset) = match buffers.nested {
                Some((codes, offset)) => (address(codes, blocks)?, blocks.div_ceil(256), offset.to_bits()),
                None => (0, blocks, 0),
            };
            let floats = address(buffers.floats, 4 * (16 + 256 + scales))?;
            Some([address(buffers.codes, count / 2)?, scale_codes, floats, offset.into()])
        }
    }
}

/// A dense matrix's type.
fn dense_type<R: CubeRuntime>(matrix: &Weight<Gpu<R>>) -> Option<DType> {
    if let Weight::Dense(tensor) = matrix { Some(tensor.dtype()) } else { None }
}

/// Adds the table of their addresses, if all have one form that the kernel reads.
pub(in crate::cube) fn with_addresses<R: CubeRuntime>(
    experts: Experts<Gpu<R>>,
    device: &R::Device,
) -> Experts<Gpu<R>> {
    let table = || {
        let (stream, form) = (Stream::of(&R::client(device))?, dense_type(&experts.matrices[0]));
        let alike = |matrix| address_of(matrix, &stream).filter(|_| dense_type(matrix) == form);
        let table: Vec<_> = experts.matrices.iter().map(alike).collect::<Option<_>>()?;
        Some(indices(bytemuck::cast_slice(&table), device))
    };
    Experts { addresses: table(), ..experts }
}

/// A dense matrix, and the list that picks each sorted row from it, if it needs one.
struct Input<R: CubeRuntime> {
    matrix: Matrix<R>,
    indices: Option<Matrix<R>>,
}

impl<R: CubeRuntime> Input<R> {
    fn new(matrix: Matrix<R>, indices: Option<Matrix<R>>) -> Self {
        Self { matrix: matrix.into_dense(), indices }
    }

    fn arguments(&self) -> [Argument; 3] {
        let (matrix, indices) = (&self.matrix, self.indices.as_ref().map(Matrix::pointer));
        [matrix.pointer(), indices.into(), matrix.columns().into()]
    }
}

/// `A` or `Bᵀ`.
#[derive(Clone, Copy)]
enum Factor {
    A,
    B,
}

/// A projection that these kernels take.
struct Grouped<'a, R: CubeRuntime> {
    projection: &'a ExpertProjection<Gpu<R>>,
    card: Card,
    addresses: Matrix<R>,
    starts: Matrix<R>,
    x: Input<R>,
    rows: usize,
    experts: usize,
}

impl<'a, R: CubeRuntime> Grouped<'a, R> {
    fn new(x: &Tensor<Gpu<R>, 2>, projection: &'a ExpertProjection<Gpu<R>>) -> Option<Self> {
        let (ExpertProjection { experts, routing, .. }, (choices, card)) =
            (projection, on_card(&projection.routing)?);
        let dtype = choices.logits.dtype();
        if x.dtype() != dtype || dense_type(&experts.matrices[0]).is_some_and(|own| own != dtype) {
            return None;
        }
        let (addresses, starts) = (list(experts.addresses.as_ref()?), list(&choices.starts));
        let indices = (projection.input == InputRows::Tokens).then(|| list(&routing.tokens));
        let x = Input::new(Matrix::new(x.clone()).expect(projection.input_dims(), dtype), indices);
        Some(Self {
            projection,
            card,
            addresses,
            starts,
            x,
            rows: routing.blend.count(),
            experts: routing.router.experts,
        })
    }

    fn has_few_rows(&self) -> bool {
        self.rows <= FEW * self.experts
    }

    /// The most tiles of `height` rows that any routing can need.
    fn most_tiles(&self, height: usize) -> usize {
        self.rows.min(self.rows / height + self.experts)
    }

    /// A new matrix with a row for each of the routing's.
    fn empty(&self, columns: usize) -> Matrix<R> {
        self.x.matrix.empty_bucket([self.rows, columns], self.x.matrix.dtype())
    }

    /// Whether the adapters can be read four values at a time.
    fn aligned(&self) -> (&'static str, usize) {
        let is_aligned = |(first, factors): &(LowRank, Tensor<Gpu<R>, 1>)| {
            first.offset.is_multiple_of(4) && Matrix::new(factors.clone()).is_dense()
        };
        ("ALIGNED", self.projection.adapters.iter().all(is_aligned).into())
    }

    /// `buffer`, where the first expert's `factor` starts in it, the step to the next one's, and their rank.
    fn factor(&self, buffer: &Matrix<R>, first: LowRank, factor: Factor) -> [Argument; 4] {
        let [outputs, inputs] = self.projection.dims();
        let (skipped, columns) = match factor {
            Factor::A => (0, inputs),
            Factor::B => (first.rank * inputs, outputs),
        };
        let (values, stride) =
            (self.experts.min(self.rows) * first.rank * columns, self.projection.adapter_length(first));
        [buffer.pointer_using(values), (first.offset + skipped).into(), stride.into(), first.rank.into()]
    }

    /// The module for adapters of `rank`, and its blocks along the rank, their ranks, rows and warps.
    fn low_rank(&self, rank: usize) -> (Module<'_>, [usize; 4]) {
        let ranks = if padded(rank).is_multiple_of(32) { 32 } else { 16 };
        let (height, warps) = if self.has_few_rows() { (FEW, 8) } else { (64, 4) };
        let constants = [("RANKS", ranks), ("ROWS", height), ("WARPS", warps), self.aligned()];
        let files = [SHARED_SOURCE, include_str!("experts_low_rank.cu")];
        (
            self.card.module("experts_low_rank", &files, &constants),
            [padded(rank) / ranks, ranks, height, warps],
        )
    }

    /// `scale·input·factorᵀ`, if there are adapters.
    fn reduce(&self, input: &Input<R>, factor: Factor) -> Option<Matrix<R>> {
        let (first, factors) = self.projection.adapters.clone()?;
        let ((module, [blocks, ranks, height, warps]), reduced) =
            (self.low_rank(first.rank), self.empty(padded(first.rank)));
        let shared_bytes = 4 * warps * height * (ranks + 4);
        let grid = Grid { blocks: [self.most_tiles(height), blocks, 1], threads: 32 * warps, shared_bytes };
        let mut arguments = vec![self.starts.pointer(), self.experts.into()];
        arguments.extend(input.arguments().into_iter().chain(self.factor(
            &Matrix::new(factors),
            first,
            factor,
        )));
        arguments.extend([first.scale.into(), reduced.pointer()]);
        // SAFETY: the input has the routing's rows and the factor's columns, and the projection has checked its factors.
        unsafe { module.launch("experts_reduce", grid, arguments) };
        Some(reduced)
    }

    /// `input·Wᵀ + reduced·Bᵀ`, or `input·W + reduced·A`.
    fn multiply(&self, input: &Input<R>, reduced: Option<&Matrix<R>>, factor: Factor) -> Matrix<R> {
        let [outputs, inputs] = self.projection.dims();
        let (entry, output) = match factor {
            Factor::A => ("experts_backward", self.empty(inputs)),
            Factor::B => ("experts_forward", self.empty(outputs)),
        };
        let is_nf4 = dense_type(&self.projection.experts.matrices[0]).is_none();
        let (height, warps, most_stages) = match (self.has_few_rows(), is_nf4) {
            (true, _) => (FEW, 4, 4),
            (false, true) => (128, 8, 4),
            // With 128 rows, it would run out of registers on some cards.
            (false, false) => (96, 4, 3),
        };
        // As `experts.cu` lays them out.
        let (levels, stage) = (1152, 128 * height + 32 * warps * if is_nf4 { 36 } else { 128 });
        let stages = most_stages.min((self.card.shared_bytes() - levels) / stage);
        let constants =
            [("NF4", is_nf4.into()), ("ROWS", height), ("WARPS", warps), ("STAGES", stages), self.aligned()];
        let module = self.card.module("experts", &[SHARED_SOURCE, include_str!("experts.cu")], &constants);
        let blocks = [self.most_tiles(height) * output.columns().div_ceil(32 * warps), 1, 1];

        let weight_bytes =
            self.experts.min(self.rows) * outputs * inputs * if is_nf4 { 33 } else { 128 } / 64;
        let mut arguments =
            vec![self.addresses.pointer_using(weight_bytes / 4), self.starts.pointer(), self.experts.into()];
        arguments.extend(input.arguments());
        arguments.extend([output.pointer(), output.columns().into(), reduced.map(Matrix::pointer).into()]);
        arguments.extend(match self.projection.adapters.clone() {
            Some((first, factors)) => self.factor(&Matrix::new(factors), first, factor),
            None => [0usize; 4].map(Argument::from),
        });
        let grid = Grid { blocks, threads: 32 * warps, shared_bytes: stages * stage };
        // SAFETY: the input has the routing's rows and the weights' depth. The projection holds the weights that the
        // table points to, and a buffer is freed only after the kernels that were queued before.
        unsafe { module.launch(entry, grid, arguments) };
        output
    }

    fn add_gradients(
        &self,
        first: LowRank,
        d_output: &Input<R>,
        [reduced, d_reduced]: [&Matrix<R>; 2],
        gradients: &Matrix<R>,
    ) {
        let ((module, [blocks, ranks, ..]), dims) = (self.low_rank(first.rank), self.projection.dims());
        let blocks = [dims.iter().map(|columns| columns.div_ceil(128)).sum(), self.experts, blocks];
        let [values, _, columns] = d_output.arguments();
        let mut arguments = vec![self.starts.pointer()];
        arguments.extend(self.x.arguments());
        arguments.extend([d_reduced.pointer(), values, columns, reduced.pointer()]);
        arguments.extend(self.factor(gradients, first, Factor::A));
        // Four stages of 32 rows, of both operands.
        let grid = Grid { blocks, threads: 128, shared_bytes: 4 * 32 * (2 * (128 + ranks) + 32) };
        // SAFETY: `backward` has checked the shapes of all four, and the length of the gradients.
        unsafe { module.launch("experts_gradients", grid, arguments) };
    }
}

/// The width of the adapters' reduced rows.
fn padded(rank: usize) -> usize {
    rank.next_multiple_of(16)
}

pub(in crate::cube) fn forward<R: CubeRuntime>(
    x: &Tensor<Gpu<R>, 2>,
    projection: &ExpertProjection<Gpu<R>>,
) -> Option<Projected<Gpu<R>>> {
    let grouped = Grouped::new(x, projection)?;
    let reduced = grouped.reduce(&grouped.x, Factor::A);
    let output = grouped.multiply(&grouped.x, reduced.as_ref(), Factor::B);
    Some(Projected { output: output.into_tensor(), reduced: reduced.map(Matrix::into_tensor) })
}

/// `gradients` gives the buffer to add to.
pub(in crate::cube) fn backward<R: CubeRuntime>(
    x: &Tensor<Gpu<R>, 2>,
    projection: &ExpertProjection<Gpu<R>>,
    reduced: Option<&Tensor<Gpu<R>, 2>>,
    d_output: &Tensor<Gpu<R>, 2>,
    gradients: impl FnOnce() -> Matrix<R>,
) -> Option<Tensor<Gpu<R>, 2>> {
    let grouped = Grouped::new(x, projection)?;
    let sorted = |tensor: &Tensor<Gpu<R>, 2>, columns| {
        Matrix::new(tensor.clone()).expect([grouped.rows, columns], x.dtype())
    };
    let d_output = Input::new(sorted(d_output, projection.dims()[0]), None);
    let d_reduced = grouped.reduce(&d_output, Factor::B);
    if let Some(((first, _), d_reduced)) = projection.adapters.as_ref().zip(d_reduced.as_ref()) {
        let reduced = sorted(reduced.expect("adapters leave a reduced input"), padded(first.rank));
        let gradients = gradients();
        assert!(reduced.is_dense(), "the reduced input is the forward pass's own");
        projection.check_buffer(*first, gradients.columns(), gradients.dtype());
        grouped.add_gradients(*first, &d_output, [&reduced, d_reduced], &gradients);
    }
    Some(grouped.multiply(&d_output, d_reduced.as_ref(), Factor::A).into_tensor())
}
