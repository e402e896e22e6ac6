//! Packed weights on a backend.

use std::sync::Arc;

use burn::tensor::{DType, Int, Tensor, TensorData};
use kernels::cpu::RowSource;
use kernels::{Cpu, Kernels, PackedWeight, Weight, floats};

use crate::int8::Int8Words;
use crate::reference::ReferenceWeight;
use crate::{Error, Int8Matrix, Mxfp4Matrix, Nf4Layout, Nf4Matrix};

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

    /// The matrices that `layouts` place in `words`. They may be views of it.
    fn nf4_weights_in(words: Tensor<Self, 1, Int>, layouts: &[Nf4Layout]) -> Vec<Weight<Self>> {
        copies_from(words, layouts)
    }

    /// Moves an int8 matrix to `device`, still packed.
    fn int8_weight(matrix: Int8Matrix, device: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(Int8Words::new(&matrix, device)))
    }

    /// The same for MXFP4.
    fn mxfp4_weight(matrix: Mxfp4Matrix, device: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(ReferenceWeight::of_mxfp4(&matrix, device)))
    }
}

pub(crate) fn copies_from<B: Nf4Backend>(words: Tensor<B, 1, Int>, layouts: &[Nf4Layout]) -> Vec<Weight<B>> {
    let (device, words) = (words.device(), words.into_data());
    layouts.iter().map(|layout| B::nf4_weight(layout.read(words.as_bytes()), &device)).collect()
}

impl Nf4Backend for Cpu {
    fn nf4_weight(matrix: Nf4Matrix, _: &Self::Device) -> Weight<Self> {
        Weight::Packed(Arc::new(matrix))
    }

    fn mxfp4_weight(matrix: Mxfp4Matrix, _: &Self::Device) -> Weight<Self> {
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
