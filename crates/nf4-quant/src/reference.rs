//! Decoding in plain burn operations, for any backend.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, ElementConversion, Int, Tensor};
use kernels::{PackedWeight, floats, indices};

use crate::matrix::{BLOCK, LEVELS};
use crate::{Mxfp4Matrix, Nf4Matrix, mxfp4};

/// The shift that brings down each weight of a little-endian word.
const SHIFTS: [u32; 8] = [4, 0, 12, 8, 20, 16, 28, 24];

/// Codes as 32-bit words, which every backend has, and scales already expanded to f32.
#[derive(Debug)]
pub(crate) struct ReferenceWeight<B: Backend> {
    dims: [usize; 2],
    levels: [f32; 16],
    words: Tensor<B, 1, Int>,
    scales: Tensor<B, 2>,
}

impl<B: Backend> ReferenceWeight<B> {
    pub fn new(matrix: &Nf4Matrix, device: &B::Device) -> Self {
        let scales = (0..matrix.count().div_ceil(BLOCK)).map(|block| matrix.scales.of_block(block)).collect();
        Self::of_blocks(matrix.dims, (&matrix.codes, LEVELS), (scales, BLOCK), device)
    }

    pub fn of_mxfp4(matrix: &Mxfp4Matrix, device: &B::Device) -> Self {
        let scales = matrix.exponents.iter().copied().map(mxfp4::scale).collect();
        Self::of_blocks(matrix.dims, (&matrix.codes, mxfp4::LEVELS), (scales, mxfp4::BLOCK), device)
    }

    fn of_blocks(
        dims: [usize; 2],
        (codes, levels): (&[u8], [f32; 16]),
        (scales, block): (Vec<f32>, usize),
        device: &B::Device,
    ) -> Self {
        let (mut words, shape) = (vec![0u32; scales.len() * block / SHIFTS.len()], [scales.len(), 1]);
        bytemuck::cast_slice_mut(&mut words)[..codes.len()].copy_from_slice(codes);
        Self {
            dims,
            levels,
            words: indices(&words, device),
            scales: floats(scales, shape, DType::F32, device),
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
        let levels =
            floats::<B, 1>(self.levels.to_vec(), [self.levels.len()], DType::F32, &device).select(0, codes);
        let values = levels.reshape([self.scales.dims()[0] as i64, -1]) * self.scales.clone();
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
