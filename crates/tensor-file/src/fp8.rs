//! Eight-bit floats, for which burn has no type.

use safetensors::Dtype;

/// A layout of a float in one byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fp8 {
    /// PyTorch's `float8_e4m3fn`, which has no infinity.
    E4M3,
    /// PyTorch's `float8_e5m2`.
    E5M2,
    /// A power of two, for scales.
    E8M0,
}

impl Fp8 {
    pub(crate) fn of(stored: Dtype) -> Option<Self> {
        match stored {
            Dtype::F8_E4M3 => Some(Self::E4M3),
            Dtype::F8_E5M2 => Some(Self::E5M2),
            Dtype::F8_E8M0 => Some(Self::E8M0),
            _ => None,
        }
    }

    /// What each byte stands for.
    pub fn values(self) -> [f32; 256] {
        std::array::from_fn(|byte| {
            let (sign, bits) = (if byte < 128 { 1.0 } else { -1.0 }, byte as i32 & 127);
            let (fraction_bits, bias) = match (self, byte, bits) {
                (Self::E8M0, 255, _) | (Self::E4M3, _, 127) | (Self::E5M2, _, 125..) => return f32::NAN,
                (Self::E8M0, ..) => return 2f64.powi(byte as i32 - 127) as f32,
                (Self::E5M2, _, 124) => return sign * f32::INFINITY,
                (Self::E4M3, ..) => (3, 7),
                (Self::E5M2, ..) => (2, 15),
            };
            let (exponent, fraction) = (bits >> fraction_bits, bits & ((1 << fraction_bits) - 1));
            let significand = fraction + (i32::from(exponent > 0) << fraction_bits);
            sign * significand as f32 * 2f32.powi(exponent.max(1) - bias - fraction_bits)
        })
    }
}
