//! Packed weights on a backend.

use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::cpu::RowSource;
use kernels::{Cpu, Kernels, PackedWeight, Weight, floats};

use crate::int8::Int8Words;
use crate::reference::ReferenceWeight;
use crate::{Error, Int8Matrix, Nf4Matrix};

/// A backend that can hold NF4 weights. An empty `impl` decodes them with plain burn operations.
pub trait Nf4Backend: Kernels {
    /// [`Nf4Matrix::quantize`], with `device`'s help if it has any to give.
    fn nf4_quantize(data: &TensorData, _device: &Self::Device) -> Result<Nf4Matrix, Error> {
        Nf4Matrix::quantize(data)
    }

    /// Moves `matrix` to `device`, still packed.
    fn nf4_weight(matrix: Nf4Matrix, device: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(ReferenceWeight::new(&matrix, device)))
    }

    /// The same for int8.
    fn int8_weight(matrix: Int8Matrix, device: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(Int8Words::new(&matrix, device)))
    }
}

impl Nf4Backend for Cpu {
    fn nf4_weight(matrix: Nf4Matrix, _: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(matrix))
    }

    fn int8_weight(matrix: Int8Matrix, _: &Self::Device) -> Weight<Self> {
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
