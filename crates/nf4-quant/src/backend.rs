//! Packed weights on a backend.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use kernels::cpu::RowSource;
use kernels::{Cpu, Kernels, PackedWeight, Weight, floats};

use crate::Nf4Matrix;
use crate::reference::ReferenceWeight;

/// A backend that can hold NF4 weights. An empty `impl` decodes them with plain burn operations.
pub trait Nf4Backend: Kernels {
    /// Moves `matrix` to `device`, still packed.
    fn nf4_weight(matrix: Nf4Matrix, device: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(ReferenceWeight::new(&matrix, device)))
    }
}

impl Nf4Backend for Cpu {
    fn nf4_weight(matrix: Nf4Matrix, _: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(matrix))
    }
}

impl PackedWeight<Cpu> for Nf4Matrix {
    fn dims(&self) -> [usize; 2] {
        self.dims
    }

    fn decode(&self, dtype: DType) -> Tensor<Cpu, 2> {
        floats(self.dequantize(), self.dims, dtype, &Default::default())
    }

    fn host_rows(&self) -> Option<&dyn RowSource> {
        Some(self)
    }
}
