//! The adapters' three kinds of product, each in one launch for all parts of a projection.

mod factor;
mod kernels;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::grid::units;
use super::matrix::Matrix;
use super::tile::Tiling;
use super::timed;
pub(super) use factor::Placement;
use factor::arguments;
use kernels::{
    RANKS, READ_COLUMNS, WRITE_COLUMNS, gradient_tokens, low_rank_down_kernel, low_rank_down_sum_kernel,
    low_rank_gradient_kernel, low_rank_gradient_sum_kernel, low_rank_up_kernel,
};

/// Factors that share a wide matrix, checked to lie within it and within the flat buffer.
pub(super) struct Factors<'a, R: CubeRuntime> {
    placements: &'a [Placement],
    wide: &'a Matrix<R>,
    flat: &'a Matrix<R>,
    tiling: Tiling,
    vector: usize,
    dropout: bool,
}

impl<'a, R: CubeRuntime> Factors<'a, R> {
    /// `flat` holds the factors, or their gradients. The narrow columns must follow one another from 0.
    pub fn new(placements: &'a [Placement], wide: &'a Matrix<R>, flat: &'a Matrix<R>) -> Self {
        placements.iter().fold(0, |rank, placement| {
            let end = placement.offset + placement.narrow.len() * placement.wide.len();
            assert!(
                placement.wide.end <= wide.columns() && end <= flat.columns(),
                "a factor is out of bounds"
            );
            assert_eq!((placement.narrow.start, flat.dtype()), (rank, DType::F32));
            placement.narrow.end
        });
        let edges: Vec<_> =
            placements.iter().map(|placement| placement.wide.start | placement.wide.end).collect();
        Self {
            placements,
            wide,
            flat,
            tiling: Tiling::new(wide.client(), wide.dtype()),
            vector: Matrix::vector_size(&[wide], &edges),
            dropout: placements.iter().any(|placement| placement.dropout.is_some()),
        }
    }

    fn largest(&self, size: impl Fn(&Placement) -> usize) -> usize {
        self.placements.iter().map(size).max().expect("there is at least one factor")
    }

    fn flat_array(&self) -> ArrayArg<R> {
        let values = self.placements.iter().map(|placement| placement.narrow.len() * placement.wide.len());
        self.flat.array_using(values.sum())
    }

    fn narrow_shape(&self) -> [usize; 2] {
        [self.wide.rows(), self.largest(|placement| placement.narrow.end)]
    }

    /// The cubes that cover every factor's ranks, `ranks` at a time.
    fn rank_cubes(&self, ranks: usize) -> usize {
        self.placements.len() * self.largest(|placement| placement.narrow.len()).div_ceil(ranks)
    }

    /// How much of a sum over `length` each split takes, in `step`s, for `cubes` to fill the device.
    fn span(&self, length: usize, step: usize, cubes: usize) -> usize {
        let processors = self.wide.client().properties().hardware.num_streaming_multiprocessors;
        let splits = (6 * processors.unwrap_or(32) as usize).div_ceil(cubes);
        length.div_ceil(splits).next_multiple_of(step).max(2 * step)
    }

    /// `scale·mask(wide)·factorᵀ` for each factor, side by side.
    pub fn down(&self) -> Matrix<R> {
        let (client, dtype, [rows, ranks]) = (self.wide.client(), self.wide.dtype(), self.narrow_shape());
        let _span = timed!(client, "low_rank_down");
        let (across, down) = (self.rank_cubes(RANKS), rows.div_ceil(self.tiling.cube_rows()));
        let width = self.largest(|placement| placement.wide.len());
        let span = self.span(width, READ_COLUMNS, across * down);
        let splits = width.div_ceil(span);
        let parts = self.wide.empty([splits * rows, ranks], DType::F32);
        let narrow = self.wide.empty([rows, ranks], dtype);
        let (count, dim) = units(rows * ranks);
        // SAFETY: `new` checked the factors, and both results were made to fit them.
        unsafe {
            low_rank_down_kernel::launch_unchecked(
                client,
                CubeCount::new_3d(across as u32, splits as u32, down as u32),
                self.tiling.cube_dim(),
                self.vector,
                self.wide.argument(self.vector),
                self.flat_array(),
                arguments(self.placements),
                parts.argument(1),
                rows,
                span,
                self.tiling,
                self.dropout,
                dtype.into(),
            );
            let (parts, narrow) = (parts.array(), narrow.array());
            low_rank_down_sum_kernel::launch_unchecked(
                client,
                count,
                dim,
                parts,
                narrow,
                splits,
                dtype.into(),
            );
        }
        narrow
    }

    /// Sets the wide matrix to the sum of `mask(narrow·factor)` over the factors.
    pub fn up(&self, narrow: Matrix<R>) {
        let (wide, narrow) = (self.wide, narrow.expect(self.narrow_shape(), self.wide.dtype()));
        let _span = timed!(wide.client(), "low_rank_up");
        let (across, down) =
            (wide.columns().div_ceil(WRITE_COLUMNS), wide.rows().div_ceil(self.tiling.cube_rows()));
        // SAFETY: `new` checked the factors, and the narrow matrix was just checked.
        unsafe {
            low_rank_up_kernel::launch_unchecked(
                wide.client(),
                CubeCount::new_2d(across as u32, down as u32),
                self.tiling.cube_dim(),
                self.vector,
                narrow.argument(1),
                self.flat_array(),
                arguments(self.placements),
                wide.argument(self.vector),
                wide.rows(),
                wide.columns(),
                self.tiling,
                self.dropout,
                wide.dtype().into(),
            );
        }
    }

    /// Adds `narrowᵀ·mask(wide)` to the flat buffer, for each factor.
    pub fn add_gradients(&self, narrow: Matrix<R>) {
        let (wide, narrow) = (self.wide, narrow.expect(self.narrow_shape(), self.wide.dtype()));
        let _span = timed!(wide.client(), "low_rank_gradient");
        let ranks = self.rank_cubes(self.tiling.rows);
        let across = self.largest(|placement| placement.wide.len()).div_ceil(READ_COLUMNS);
        let span = self.span(wide.rows(), gradient_tokens(&self.tiling), ranks * across);
        let splits = wide.rows().div_ceil(span);
        let length = self.largest(|placement| placement.narrow.len() * placement.wide.len());
        let parts = wide.empty([splits * self.placements.len(), length], DType::F32);
        let (count, dim) = units(length);
        // SAFETY: `new` checked the factors, and the narrow matrix was just checked.
        unsafe {
            low_rank_gradient_kernel::launch_unchecked(
                wide.client(),
                CubeCount::new_3d(ranks as u32, across as u32, splits as u32),
                self.tiling.cube_dim(),
                self.vector,
                narrow.argument(1),
                wide.argument(self.vector),
                arguments(self.placements),
                parts.argument(1),
                wide.rows(),
                span,
                self.tiling,
                self.dropout,
                wide.dtype().into(),
            );
            let (parts, factors, flat) = (parts.argument(1), arguments(self.placements), self.flat_array());
            low_rank_gradient_sum_kernel::launch_unchecked(
                wide.client(),
                count,
                dim,
                parts,
                factors,
                flat,
                splits,
            );
        }
    }
}
