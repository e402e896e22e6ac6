//! Dynamic loss scaling, which keeps gradients within f16's narrow range.

use serde::{Deserialize, Serialize};

use crate::Precision;

/// Exponents of two for a token's slope. At the first, a sum over 4,096 tokens is scaled as PyTorch
/// scales their mean by 32,768.
const FIRST: i32 = 3;
const LOWEST: i32 = -11;
const HIGHEST: i32 = 10;
/// The steps without an overflow after which the scale doubles.
const PATIENCE: u32 = 500;

/// What a step's slopes are multiplied by: always a power of two, so that it rounds nothing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LossScale {
    /// The largest slope is brought to about two to this power. Only f16 has one.
    exponent: Option<i32>,
    calm_steps: u32,
    /// Fixed by the step's first slope that is not zero, since objectives differ widely in theirs.
    factor: Option<f32>,
}

impl LossScale {
    pub fn new(precision: Precision) -> Self {
        Self { exponent: (precision == Precision::F16).then_some(FIRST), calm_steps: 0, factor: None }
    }

    pub fn restart(&mut self) {
        *self = Self { exponent: self.exponent.map(|_| FIRST), calm_steps: 0, factor: None };
    }

    /// Scales one micro-batch's slopes.
    pub fn apply(&mut self, slopes: &mut [f32]) {
        let Some(exponent) = self.exponent else { return };
        if self.factor.is_none() {
            let largest = slopes.iter().fold(0f32, |largest, slope| largest.max(slope.abs()));
            let shift = || exponent - (largest.log2().ceil() as i32).clamp(-40, 40);
            self.factor = largest.is_normal().then(|| 2f32.powi(shift()));
        }
        slopes.iter_mut().for_each(|slope| *slope *= self.factor.unwrap_or(1.0));
    }

    /// Ends a step. Returns what its totals on the device must be divided by, and whether it
    /// overflowed: its loss is finite, its gradient is not, and a lower scale may yet mend that.
    pub fn finish(&mut self, loss: f64, gradient_norm: f64) -> (f64, bool) {
        let factor = self.factor.take().map_or(1.0, f64::from);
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

    fn step(scale: &mut LossScale, slope: f32, gradient_norm: f64) -> (f32, f64, bool) {
        let mut slopes = [slope];
        scale.apply(&mut slopes);
        let (factor, overflowed) = scale.finish(1.0, gradient_norm);
        (slopes[0], factor, overflowed)
    }

    #[test]
    fn backs_off_after_an_overflow_and_grows_when_calm() {
        let mut scale = LossScale::new(Precision::F16);
        assert_eq!(step(&mut scale, -1.0, f64::INFINITY), (-8.0, 8.0, true));
        (0..PATIENCE).for_each(|_| assert_eq!(step(&mut scale, -1.0, 1.0), (-2.0, 2.0, false)));
        assert_eq!(step(&mut scale, 1.0 / 1024.0, 1.0), (4.0, 4096.0, false));
    }

    #[test]
    fn a_gradient_that_no_scale_mends_is_a_divergence() {
        let mut scale = LossScale::new(Precision::F16);
        assert_eq!((0..20).filter(|_| step(&mut scale, -1.0, f64::NAN).2).count(), 7);
        assert_eq!(step(&mut LossScale::new(Precision::Bf16), -1.0, f64::NAN), (-1.0, 1.0, false));
    }

    #[test]
    fn one_factor_serves_the_whole_step() {
        let (mut scale, mut batches) = (LossScale::new(Precision::F16), [[0.0], [0.5], [4.0]]);
        batches.iter_mut().for_each(|slopes| scale.apply(slopes));
        assert_eq!((batches, scale.finish(1.0, 1.0)), ([[0.0], [8.0], [64.0]], (16.0, false)));
    }
}
