//! AdamW's moments in eight bits each.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor};

/// The parameters that share a pair of scales.
pub(crate) const BLOCK: usize = 512;
/// The code of a first moment of zero, and the codes on each side of it.
pub(crate) const MIDDLE: f32 = 128.0;
pub(crate) const FIRST_STEPS: f32 = 127.0;
pub(crate) const SECOND_STEPS: f32 = 255.0;
/// Stands in for the scale of a block of zeros.
pub(crate) const SMALLEST_SCALE: f32 = 1e-36;

/// Two bytes a parameter, and two scales for each block of 512: its largest moments.
///
/// With `t = (code - 128) / 127`, a first moment is `t·|t|·scale`. A second moment is
/// `(code / 255)⁴·scale`, and its code is never 0, because the update divides by it. These powers
/// spend the codes on small values, as bitsandbytes' tables do, and need no search to encode.
#[derive(Debug, Clone)]
pub struct PackedMoments<B: Backend> {
    /// Each parameter's first and then second code, two parameters to a little-endian i32.
    pub codes: Tensor<B, 1, Int>,
    /// Each block's first and then second scale, f32.
    pub scales: Tensor<B, 1>,
}

impl<B: Backend> PackedMoments<B> {
    /// The lengths of `codes` and `scales` for so many parameters.
    pub fn lengths(parameters: usize) -> [usize; 2] {
        [BLOCK / 2, 2].map(|each| each * parameters.div_ceil(BLOCK))
    }

    /// Moments of zero.
    pub fn zeros(parameters: usize, device: &B::Device) -> Self {
        let [codes, scales] = Self::lengths(parameters);
        Self {
            codes: Tensor::zeros([codes], (device, DType::I32)),
            scales: Tensor::zeros([scales], (device, DType::F32)),
        }
    }

    pub(crate) fn assert_fits(&self, parameters: usize) {
        assert_eq!(
            [self.codes.dims()[0], self.scales.dims()[0]],
            Self::lengths(parameters),
            "the moments' lengths"
        );
    }
}
