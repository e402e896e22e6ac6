//! The Open Compute Project's MXFP4, as gpt-oss's checkpoints store it.

use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::cpu::{Isa, RowSource};
use kernels::{Cpu, PackedWeight, floats};
use rayon::prelude::*;

use crate::Error;

/// The weights that share a scale.
pub(crate) const BLOCK: usize = 32;
/// A float of two bits of exponent and one of mantissa, under its sign.
pub(crate) const LEVELS: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
/// Six times any larger scale is past f32's range.
const LARGEST_EXPONENT: u8 = 252;

/// A matrix in MXFP4, in host memory. Each weight is one of 16 levels, times a power of two for every 32 in a row.
#[derive(Clone, PartialEq)]
pub struct Mxfp4Matrix {
    pub(crate) dims: [usize; 2],
    /// Two weights a byte, high nibble first, as in NF4.
    pub(crate) codes: Vec<u8>,
    /// Each block's, plus 127.
    pub(crate) exponents: Vec<u8>,
}

/// Two to the power of `exponent - 127`.
#[inline(always)]
pub(crate) fn scale(exponent: u8) -> f32 {
    f32::from_bits((u32::from(exponent) << 23).max(1 << 22))
}

impl Mxfp4Matrix {
    /// The values that a weight can have, as multiples of its block's scale.
    pub const LEVELS: [f32; 16] = LEVELS;
    /// The weights in a block.
    pub const BLOCK: usize = BLOCK;

    /// Takes bytes as transformers stores them: `blocks` as `[rows, blocks, 16]`, and `scales` as `[rows, blocks]`.
    pub fn from_blocks(blocks: &TensorData, scales: &TensorData) -> Result<Self, Error> {
        let malformed = |part, cause: &str| Err(Error::MalformedPart { part, cause: cause.into() });
        let (DType::U8, &[rows @ (1..), count @ (1..), 16]) = (blocks.dtype, &blocks.shape[..]) else {
            return malformed("blocks", "it is not rows of blocks of 16 bytes");
        };
        if scales.dtype != DType::U8 || scales.shape[..] != [rows, count] {
            return malformed("scales", "it is not a byte for each block");
        }
        if scales.as_bytes().iter().any(|exponent| *exponent > LARGEST_EXPONENT) {
            return malformed("scales", "it makes a weight infinite or NaN");
        }
        let codes = blocks.as_bytes().iter().map(|byte| byte.rotate_left(4)).collect();
        Ok(Self { dims: [rows, count * BLOCK], codes, exponents: scales.as_bytes().to_vec() })
    }

    /// A made-up matrix of about the size of fresh weights, whose rows are whole blocks.
    pub fn random(dims: [usize; 2], seed: u64) -> Self {
        assert!(dims[1].is_multiple_of(BLOCK), "a row is whole blocks");
        let byte = |index: u64| {
            ((index ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_mul(index | 1) >> 56) as u8
        };
        let count = (dims[0] * dims[1]) as u64;
        let exponents = (0..count / BLOCK as u64).map(|block| 118 + byte(block) % 3).collect();
        Self { dims, codes: (0..count / 2).map(byte).collect(), exponents }
    }

    /// `[rows, columns]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The bytes that its codes and scales take.
    pub fn bytes(&self) -> usize {
        self.codes.len() + self.exponents.len()
    }

    /// Every weight, in row-major order.
    pub fn dequantize(&self) -> Vec<f32> {
        let (isa, [rows, width]) = (Isa::current(), self.dims);
        let mut values = vec![0.0; rows * width];
        let read = |(row, out): (usize, &mut [f32])| self.read(isa, row..row + 1, 0..width, out, width);
        values.par_chunks_mut(width).enumerate().for_each(read);
        values
    }
}

impl std::fmt::Debug for Mxfp4Matrix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Mxfp4Matrix").field("dims", &self.dims).finish_non_exhaustive()
    }
}

impl RowSource for Mxfp4Matrix {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        assert!(rows.end <= self.dims[0] && columns.end <= self.dims[1], "a block lies inside its matrix");
        let (is_whole, ahead) =
            ((columns.start | columns.end).is_multiple_of(BLOCK), rows.len() * self.dims[1]);
        for (row, out) in rows.zip(out.chunks_mut(stride)) {
            let (start, out) = (row * self.dims[1] + columns.start, &mut out[..columns.len()]);
            if is_whole {
                // The next block is usually the same columns of the rows below.
                isa.prefetch(&self.codes, (start + ahead) / 2..(start + ahead + out.len()) / 2);
                let scales = self.exponents[start / BLOCK..].iter().copied().map(scale);
                isa.expand_nibbles::<BLOCK>(&self.codes[start / 2..][..out.len() / 2], &LEVELS, scales, out);
                continue;
            }
            for (index, value) in (start..).zip(out) {
                let code = self.codes[index / 2] >> (4 - index % 2 * 4) & 15;
                *value = LEVELS[usize::from(code)] * scale(self.exponents[index / BLOCK]);
            }
        }
    }
}

impl PackedWeight<Cpu> for Mxfp4Matrix {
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

#[cfg(test)]
mod tests {
    use kernels::to_floats;

    use super::*;
    use crate::reference::ReferenceWeight;

    fn matrix(exponents: [u8; 2]) -> Result<Mxfp4Matrix, Error> {
        let blocks = TensorData::new([[0x71u8; 16], [0x2d; 16]].concat(), [1, 2, 16]);
        Mxfp4Matrix::from_blocks(&blocks, &TensorData::new(exponents.to_vec(), [1, 2]))
    }

    #[test]
    fn the_low_nibble_comes_first_and_a_scale_is_a_power_of_two() {
        let (matrix, expected) =
            (matrix([128, 125]).unwrap(), [[1.0, 12.0].repeat(16), [-0.75, 0.25].repeat(16)].concat());
        assert_eq!(matrix.dequantize(), expected);
        assert_eq!(
            to_floats(ReferenceWeight::<Cpu>::of_mxfp4(&matrix, &Default::default()).decode(DType::F32)),
            expected
        );
        let mut part = [0.0; 3];
        matrix.read(Isa::current(), 0..1, 31..34, &mut part, 3);
        assert_eq!(part, expected[31..34]);
    }

    #[test]
    fn a_scale_that_is_not_a_number_is_refused() {
        assert!(matches!(matrix([127, 255]), Err(Error::MalformedPart { part: "scales", .. })));
    }
}
