//! Decoding in plain burn operations, for any backend.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, ElementConversion, Int, Tensor};
use kernels::{PackedWeight, floats, indices};

use crate::Nf4Matrix;
use crate::matrix::{BLOCK, LEVELS};

/// The shift that brings down each weight of a little-endian word.
const SHIFTS: [u32; 8] = [4, 0, 12, 8, 20, 16, 28, 24];

/// Codes as 32-bit words, which every backend has, and scales already expanded to f32.
#[derive(Debug)]
pub(crate) struct ReferenceWeight<B: Backend> {
    dims: [usize; 2],
    words: Tensor<B, 1, Int>,
    scales: Tensor<B, 2>,
}

impl<B: Backend> ReferenceWeight<B> {
    pub fn new(matrix: &Nf4Matrix, device: &B::Device) -> Self {
        let blocks = matrix.count().div_ceil(BLOCK);
        let mut words = vec![0u32; blocks * BLOCK / SHIFTS.len()];
        bytemuck::cast_slice_mut(&mut words)[..matrix.codes.len()].copy_from_slice(&matrix.codes);
        let scales = (0..blocks).map(|block| matrix.scales.of_block(block)).collect();
        Self {
            dims: matrix.dims,
            words: indices(&words, device),
            scales: floats(scales, [blocks, 1], DType::F32, device),
        }
    }
}

impl<B: Backend> PackedWeight<B> for ReferenceWeight<B> {
    fn dims(&self) -> [usize; 2] {
        self.dims
    }

    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        let (device, shape) = (self.words.device(), [self.words.dims()[0], SHIFTS.len()]);
        let shifts = indices::<B>(&SHIFTS, &device).unsqueeze::<2>().expand(shape);
        let words = self.words.clone().unsqueeze_dim::<2>(1).expand(shape);
        let codes = words.bitwise_right_shift(shifts).bitwise_and_scalar(15.elem()).flatten(0, 1);
        let levels = floats::<B, 1>(LEVELS.to_vec(), [LEVELS.len()], DType::F32, &device).select(0, codes);
        let values = levels.reshape([self.scales.dims()[0], BLOCK]) * self.scales.clone();
        values.flatten::<1>(0, 1).narrow(0, 0, self.dims[0] * self.dims[1]).reshape(self.dims).cast(dtype)
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::TensorData;
    use kernels::{Cpu, to_floats};

    use super::*;

    #[test]
    fn decodes_as_the_host_does() {
        for dims in [[1, 1], [7, 19], [130, 128]] {
            let values: Vec<f32> =
                (0..dims[0] * dims[1]).map(|index| (index as f32).sin() * index as f32).collect();
            let matrix = Nf4Matrix::quantize(&TensorData::new(values, dims)).unwrap();
            let weight = ReferenceWeight::<Cpu>::new(&matrix, &Default::default());
            assert_eq!(to_floats(weight.decode(DType::F32)), matrix.dequantize());
        }
    }
}
