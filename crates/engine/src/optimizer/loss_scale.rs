//! Dynamic loss scaling, which keeps gradients within f16's narrow range.

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

/// Exponents of two for a token's gradient. At the first, a sum over 4,096 tokens is scaled as PyTorch
/// scales their mean by 32,768.
const FIRST: i32 = 3;
const LOWEST: i32 = -11;
const HIGHEST: i32 = 10;
/// The steps without an overflow after which the scale doubles.
const PATIENCE: u32 = 500;

/// What a step's gradients are multiplied by: always a power of two, so that it rounds nothing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LossScale {
    /// Only f16 has one.
    exponent: Option<i32>,
    calm_steps: u32,
}

impl LossScale {
    pub(crate) fn new(dtype: DType) -> Self {
        Self { exponent: (dtype == DType::F16).then_some(FIRST), calm_steps: 0 }
    }

    pub(crate) fn restart(&mut self) {
        *self = Self { exponent: self.exponent.map(|_| FIRST), calm_steps: 0 };
    }

    /// It does not depend on the batch, so every process of a run has the same.
    pub(crate) fn factor(&self) -> f32 {
        self.exponent.map_or(1.0, |exponent| 2f32.powi(exponent))
    }

    /// Ends a step. Returns what its totals on the device must be divided by, and whether it
    /// overflowed: its loss is finite, its gradient is not, and a lower scale may yet mend that.
    pub(crate) fn finish(&mut self, loss: f64, gradient_norm: f64) -> (f64, bool) {
        let factor = f64::from(self.factor());
        let Some(exponent) = &mut self.exponent else { return (factor, false) };
        let overflowed = loss.is_finite() && !gradient_norm.is_finite() && *exponent > LOWEST;
        self.calm_steps += 1;
        if overflowed {
            (*exponent, self.calm_steps) = (*exponent - 2, 0);
        } else if self.calm_steps == PATIENCE {
            (*exponent, self.calm_steps) = (HIGHEST.min(*exponent + 1), 0);
        }
        (factor, overflowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(scale: &mut LossScale, gradient: f32, gradient_norm: f64) -> (f32, f64, bool) {
        let scaled = gradient * scale.factor();
        let (factor, overflowed) = scale.finish(1.0, gradient_norm);
        (scaled, factor, overflowed)
    }

    #[test]
    fn backs_off_after_an_overflow_and_grows_when_calm() {
        let mut scale = LossScale::new(DType::F16);
        assert_eq!(step(&mut scale, -1.0, f64::INFINITY), (-8.0, 8.0, true));
        (0..PATIENCE).for_each(|_| assert_eq!(step(&mut scale, -1.0, 1.0), (-2.0, 2.0, false)));
        assert_eq!(step(&mut scale, 1.0, 1.0), (4.0, 4.0, false));
    }

    #[test]
    fn a_gradient_that_no_scale_mends_is_a_divergence() {
        let mut scale = LossScale::new(DType::F16);
        assert_eq!((0..20).filter(|_| step(&mut scale, -1.0, f64::NAN).2).count(), 7);
        assert_eq!(step(&mut LossScale::new(DType::BF16), -1.0, f64::NAN), (-1.0, 1.0, false));
    }
}
