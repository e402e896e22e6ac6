//! Frozen weights, dense or packed.

use std::fmt::Debug;
use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use crate::rows::RowSource;
use crate::tensors::update;

/// A frozen `[outputs, inputs]` matrix. It never gets a gradient, and clones share their storage.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Weight<B: Backend> {
    /// Plain floats.
    Dense(Tensor<B, 2>),
    /// A compressed form, expanded only for as long as a product needs it.
    Packed(Arc<dyn PackedWeight<B>>),
}

/// A compressed `[outputs, inputs]` matrix on one of `B`'s devices.
pub trait PackedWeight<B: Backend>: Debug + Send + Sync {
    /// `[outputs, inputs]`.
    fn dims(&self) -> [usize; 2];

    /// The whole matrix as floats.
    fn decode(&self, dtype: DType) -> Tensor<B, 2>;

    /// Writes the matrix into `target`, from `first_row` on.
    fn decode_into(&self, target: &mut Tensor<B, 2>, first_row: usize) {
        let ([rows, columns], decoded) = (self.dims(), self.decode(target.dtype()));
        update(target, |target| target.slice_assign([first_row..first_row + rows, 0..columns], decoded));
    }

    /// Writes `x·selfᵀ` into `output` from `first_column` on, if `x` has so few rows that this beats
    /// decoding the matrix first. Returns whether it did. `output` has `x`'s type, or f32.
    fn multiply_few(&self, _x: &Tensor<B, 2>, _output: &mut Tensor<B, 2>, _first_column: usize) -> bool {
        false
    }

    /// Its buffers, if it is an NF4 matrix on a GPU.
    #[cfg(feature = "cuda")]
    fn nf4_buffers(&self) -> Option<crate::cube::cuda::Nf4Buffers<'_>> {
        None
    }

    /// The matrix itself, if this only stands for one that is spread over several devices. It is fit for the
    /// products of its own layer, until another layer is fetched.
    fn fetch(&self) -> Option<Weight<B>> {
        None
    }

    /// The matrix in host memory, if it is there: CPU products then decode it a block at a time.
    fn host_rows(&self) -> Option<&dyn RowSource> {
        None
    }
}

impl<B: Backend> Weight<B> {
    /// `[outputs, inputs]`.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Dense(tensor) => tensor.dims(),
            Self::Packed(packed) => packed.dims(),
        }
    }

    /// The whole matrix as floats.
    pub fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        match self {
            Self::Dense(tensor) => tensor.clone().cast(dtype),
            Self::Packed(packed) => packed.decode(dtype),
        }
    }
}
