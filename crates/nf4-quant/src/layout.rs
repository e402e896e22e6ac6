//! Packed matrices side by side in one run of words, as a layer is sent from one device to another.

use std::ops::Range;

use burn::tensor::DType;

use crate::Nf4Matrix;
use crate::matrix::{LEVELS, Scales};

/// Each part starts on a boundary of this many words, as a GPU's buffer does.
const ALIGNMENT: usize = 64;

/// Where [`Nf4Matrix::append_to`] has put a matrix. Its ranges count bytes.
#[derive(Debug, Clone)]
pub struct Nf4Layout {
    pub(crate) dims: [usize; 2],
    original: DType,
    pub(crate) codes: Range<usize>,
    pub(crate) scale_codes: Range<usize>,
    pub(crate) floats: Range<usize>,
    /// Set under double quantisation.
    pub(crate) offset: Option<f32>,
}

impl Nf4Matrix {
    /// What a GPU holds beside the codes: the scales' codes; NF4's levels, the scales' levels and the scales as one
    /// list; and under double quantisation, the scales' offset.
    pub(crate) fn scale_parts(&self) -> (&[u8], Vec<f32>, Option<f32>) {
        let (codes, levels, scales, offset) = match &self.scales {
            Scales::Plain(scales) => (&[][..], &[0.0; 256], scales, None),
            Scales::Nested { codes, levels, scales, offset } => {
                (&codes[..], &**levels, scales, Some(*offset))
            }
        };
        (codes, [&LEVELS[..], levels, scales].concat(), offset)
    }

    /// Adds the matrix to the end of `words`, in the form that a GPU multiplies by.
    pub fn append_to(&self, words: &mut Vec<u32>) -> Nf4Layout {
        let (scale_codes, floats, offset) = self.scale_parts();
        let [codes, scale_codes, floats] =
            [&self.codes, scale_codes, bytemuck::cast_slice(&floats)].map(|bytes| {
                let start = words.len().next_multiple_of(ALIGNMENT);
                words.resize(start + bytes.len().div_ceil(4).max(1), 0);
                bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
                4 * start..4 * start + bytes.len()
            });
        Nf4Layout { dims: self.dims, original: self.original, codes, scale_codes, floats, offset }
    }
}

impl Nf4Layout {
    /// The matrix, from the `bytes` of those words.
    pub(crate) fn read(&self, bytes: &[u8]) -> Nf4Matrix {
        let floats: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes[self.floats.clone()]);
        let (levels, scales) = floats[LEVELS.len()..].split_first_chunk().expect("the levels are there");
        let (codes, scales) = (bytes[self.scale_codes.clone()].to_vec(), scales.to_vec());
        let scales = match self.offset {
            Some(offset) => Scales::Nested { codes, levels: Box::new(*levels), scales, offset },
            None => Scales::Plain(scales),
        };
        Nf4Matrix {
            dims: self.dims,
            codes: bytes[self.codes.clone()].to_vec(),
            scales,
            original: self.original,
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::TensorData;

    use super::*;

    #[test]
    fn matrices_come_back_whole_with_either_kind_of_scales() {
        let matrix = |dims: [usize; 2]| {
            let values = (0..dims[0] * dims[1]).map(|index| (index as f32).sin()).collect();
            Nf4Matrix::quantize(&TensorData::new::<f32, _>(values, dims)).unwrap()
        };
        let matrices = [matrix([7, 19]), matrix([2, 64]).stack(matrix([3, 64])).unwrap(), matrix([300, 96])];
        let mut words = Vec::new();
        let layouts = matrices.each_ref().map(|matrix| matrix.append_to(&mut words));
        assert_eq!(layouts.map(|layout| layout.read(bytemuck::cast_slice(&words))), matrices);
    }
}
