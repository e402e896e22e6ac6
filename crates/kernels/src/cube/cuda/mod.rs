//! Kernels in CUDA C++, for Ampere and later in 16-bit types. They need [`cuda_runtime::Runtime`]'s stream.

pub(super) mod attention;
pub(super) mod blas;
pub(super) mod delta;
mod draw;
pub(super) mod experts;
pub(super) mod few_rows;
mod offload;
mod replay;
pub(super) mod routing;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
pub use cuda_runtime::{Argument, Field, Grid};
use cuda_runtime::{Source, Stream, Version};

use super::copy::copy_rows;
use super::matrix::{Matrix, note_operand};
use super::switches::{CUDA_KERNELS, enabled};
pub(super) use draw::draw;
pub use few_rows::Nf4Buffers;
pub(crate) use offload::Offloaded;
pub(crate) use replay::Recordings;

/// A card that can run these kernels, and the type of their values.
#[derive(Debug, Clone)]
pub struct Card {
    stream: Stream,
    dtype: DType,
}

impl Card {
    /// The card under `matrix`, if these kernels run there in its type.
    pub fn of<R: CubeRuntime>(matrix: &Matrix<R>) -> Option<Self> {
        let has_tensor_cores = |card: &Self| card.stream.card().capability >= Version(8, 0);
        Self::any(matrix)
            .filter(|card| has_tensor_cores(card) && matches!(card.dtype, DType::BF16 | DType::F16))
    }

    /// The same for a kernel that uses neither tensor cores nor 16-bit values.
    pub fn any<R: CubeRuntime>(matrix: &Matrix<R>) -> Option<Self> {
        Some(Self {
            stream: Stream::of(matrix.client()).filter(|_| enabled(CUDA_KERNELS))?,
            dtype: matrix.dtype(),
        })
    }

    /// Its stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The most shared memory that one block may have.
    pub fn shared_bytes(&self) -> usize {
        self.stream.card().shared_bytes
    }

    /// Its streaming multiprocessors.
    pub fn processors(&self) -> usize {
        self.stream.card().processors
    }

    /// `files` after `common.cuh`, with `constants` as macros. `name` must tell it from every module with other files.
    pub fn module(
        &self,
        name: &'static str,
        files: &[&'static str],
        constants: &[(&'static str, usize)],
    ) -> Module<'_> {
        let kind = [("BF16", usize::from(self.dtype == DType::BF16))];
        let constants = kind.iter().chain(constants).map(|(name, value)| (*name, *value as i64)).collect();
        let files = [&[include_str!("common.cuh")], files].concat();
        Module { stream: &self.stream, source: Source { name, files, constants } }
    }
}

/// Kernels that are compiled together, on first use.
#[derive(Debug)]
pub struct Module<'a> {
    stream: &'a Stream,
    source: Source,
}

impl Module<'_> {
    /// Queues the kernel `entry`.
    ///
    /// # Safety
    /// The arguments must be its parameters, and keep it within their buffers.
    pub unsafe fn launch(&self, entry: &'static str, grid: Grid, arguments: Vec<Argument>) {
        // SAFETY: the caller vouches for them.
        unsafe { self.stream.launch(&self.source, entry, grid, arguments) }
    }
}

impl<R: CubeRuntime> Matrix<R> {
    /// The address of its first value, as a kernel's argument.
    pub fn pointer(&self) -> Argument {
        self.pointer_using(self.values())
    }

    /// The same for a kernel that touches only `values` of its values.
    pub fn pointer_using(&self, values: usize) -> Argument {
        note_operand(values, self.dtype());
        (&self.0.handle).into()
    }

    /// Itself if it [is dense](Self::is_dense), and otherwise a copy that is.
    pub fn into_dense(self) -> Self {
        if self.is_dense() { self } else { self.copied() }
    }

    fn copied(&self) -> Self {
        let copy = self.empty_rows(self.columns());
        copy_rows((self, 0), (&copy, 0), self.rows(), 1.0);
        copy
    }

    /// Whether its rows follow one another, from an address that vectors of 16 bytes may use.
    pub fn is_dense(&self) -> bool {
        self.stride() == self.columns() && self.0.handle.offset_start.unwrap_or(0).is_multiple_of(16)
    }
}
