//! Eight bits a weight with a scale for each row, as bitsandbytes stores LLM.int8's weights.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, ElementConversion, Int, Tensor, TensorData};
use half::{bf16, f16};
use kernels::cpu::{Isa, RowSource};
use kernels::{Cpu, PackedWeight, floats, indices};
use rayon::prelude::*;

use crate::Error;

const LARGEST_CODE: f32 = 127.0;

/// A matrix in int8, in host memory. Each weight is its code times its row's largest magnitude over 127.
///
/// Only weights are rounded: products decode them, and take the activations as they are.
#[derive(Clone, PartialEq)]
pub struct Int8Matrix {
    dims: [usize; 2],
    codes: Vec<i8>,
    /// bitsandbytes' `SCB`.
    largest: Vec<f32>,
}

fn encode<T: Copy + Sync>(
    values: &[T],
    width: usize,
    widen: impl Fn(T) -> f32 + Sync,
) -> (Vec<i8>, Vec<f32>) {
    let mut codes = vec![0; values.len()];
    let row = |(values, codes): (&[T], &mut [i8])| {
        // Magnitudes order as their bits do, and that way a NaN wins instead of vanishing.
        let largest =
            f32::from_bits(values.iter().fold(0, |most, value| most.max(widen(*value).abs().to_bits())));
        let scale = largest.recip() * LARGEST_CODE;
        codes
            .iter_mut()
            .zip(values)
            .for_each(|(code, value)| *code = (widen(*value) * scale).round_ties_even() as i8);
        largest
    };
    let largest = values.par_chunks(width).zip(codes.par_chunks_mut(width)).map(row).collect();
    (codes, largest)
}

impl Int8Matrix {
    /// Quantises a matrix of f32, bf16 or f16, in parallel.
    pub fn quantize(data: &TensorData) -> Result<Self, Error> {
        let dims = crate::encode::matrix_dims(data)?;
        let encoded = match data.dtype {
            DType::BF16 => data.as_slice().map(|values| encode(values, dims[1], bf16::to_f32)),
            DType::F16 => data.as_slice().map(|values| encode(values, dims[1], f16::to_f32)),
            _ => data.as_slice().map(|values| encode(values, dims[1], |value: f32| value)),
        };
        let (codes, largest) = encoded.map_err(|_| crate::encode::refusal(data))?;
        match largest.iter().position(|largest| !largest.is_finite()) {
            Some(row) => Err(Error::NotFinite { index: row * dims[1] }),
            None => Ok(Self { dims, codes, largest }),
        }
    }

    /// Takes a module's `weight`, `SCB` and `weight_format` as bitsandbytes stored them.
    pub fn from_bitsandbytes(
        weight: &TensorData,
        scb: &TensorData,
        format: Option<&TensorData>,
    ) -> Result<Self, Error> {
        if format.is_some_and(|format| format.as_bytes().iter().any(|byte| *byte != 0)) {
            return Err(Error::MalformedPart {
                part: "weight_format",
                cause: "only plain rows are supported".into(),
            });
        }
        let (Ok(codes), &[rows @ (1..), columns @ (1..)]) = (weight.to_vec::<i8>(), &weight.shape[..]) else {
            return Err(Error::MalformedPart {
                part: "packed data",
                cause: "it is not a matrix of int8".into(),
            });
        };
        let largest: Vec<f32> = scb.iter().collect();
        let is_finite = |value: &f32| (f32::from(i8::MIN) * (value / LARGEST_CODE)).is_finite();
        if !scb.dtype.is_float() || largest.len() != rows || !largest.iter().all(is_finite) {
            return Err(Error::MalformedPart {
                part: "SCB",
                cause: format!("it is not {rows} finite numbers"),
            });
        }
        Ok(Self { dims: [rows, columns], codes, largest })
    }

    /// This matrix above `below`, if they are equally wide.
    pub fn stack(mut self, below: Self) -> Option<Self> {
        self.dims[0] += below.dims[0];
        self.codes.extend(below.codes);
        self.largest.extend(below.largest);
        (self.dims[1] == below.dims[1]).then_some(self)
    }

    /// `[rows, columns]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The bytes that its codes and scales take.
    pub fn bytes(&self) -> usize {
        self.codes.len() + 4 * self.largest.len()
    }

    /// Every weight, in row-major order.
    pub fn dequantize(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.codes.len()];
        self.read(Isa::current(), 0..self.dims[0], 0..self.dims[1], &mut values, self.dims[1]);
        values
    }
}

impl std::fmt::Debug for Int8Matrix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Int8Matrix").field("dims", &self.dims).finish_non_exhaustive()
    }
}

impl RowSource for Int8Matrix {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        assert!(rows.end <= self.dims[0] && columns.end <= self.dims[1], "a block lies inside its matrix");
        isa.run(
            #[inline(always)]
            || {
                for (row, out) in rows.zip(out.chunks_mut(stride)) {
                    let (codes, scale) = (
                        &self.codes[row * self.dims[1]..][columns.clone()],
                        self.largest[row] / LARGEST_CODE,
                    );
                    for (out, code) in out.iter_mut().zip(codes) {
                        *out = f32::from(*code) * scale;
                    }
                }
            },
        );
    }
}

impl PackedWeight<Cpu> for Int8Matrix {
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

/// The matrix on any backend: codes plus 128 in 32-bit words, decoded with plain burn operations.
#[derive(Debug)]
pub(crate) struct Int8Words<B: Backend> {
    dims: [usize; 2],
    words: Tensor<B, 1, Int>,
    scales: Tensor<B, 2>,
}

impl<B: Backend> Int8Words<B> {
    pub fn new(matrix: &Int8Matrix, device: &B::Device) -> Self {
        let word =
            |codes: &[i8]| codes.iter().rev().fold(0, |word, code| word << 8 | u32::from(*code as u8 ^ 0x80));
        let scales = matrix.largest.iter().map(|largest| largest / LARGEST_CODE).collect();
        Self {
            dims: matrix.dims,
            words: indices(&matrix.codes.chunks(4).map(word).collect::<Vec<_>>(), device),
            scales: floats(scales, [matrix.dims[0], 1], DType::F32, device),
        }
    }
}

impl<B: Backend> PackedWeight<B> for Int8Words<B> {
    fn dims(&self) -> [usize; 2] {
        self.dims
    }

    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        let shape = [self.words.dims()[0], 4];
        let shifts = indices::<B>(&[0, 8, 16, 24], &self.words.device()).unsqueeze::<2>().expand(shape);
        let words = self.words.clone().unsqueeze_dim::<2>(1).expand(shape);
        let codes = words.bitwise_right_shift(shifts).bitwise_and_scalar(255.elem()).flatten::<1>(0, 1);
        let codes =
            codes.narrow(0, 0, self.dims[0] * self.dims[1]).reshape(self.dims).float().cast(DType::F32);
        ((codes - 128.0) * self.scales.clone()).cast(dtype)
    }
}

#[cfg(test)]
mod tests {
    use kernels::to_floats;

    use super::*;

    #[test]
    fn every_backend_decodes_to_within_half_a_step() {
        let mut values: Vec<f32> = (0..7 * 19).map(|index| (index as f32).sin()).collect();
        values[19..38].fill(0.0);
        let matrix = Int8Matrix::quantize(&TensorData::new(values.clone(), [7, 19])).unwrap();
        let decoded = matrix.dequantize();
        assert!(decoded.iter().zip(values).all(|(found, value)| (found - value).abs() <= 0.5 / 127.0));
        assert_eq!(
            to_floats(Int8Words::<Cpu>::new(&matrix, &Default::default()).decode(DType::F32)),
            decoded
        );
    }
}
