//! Direct preference optimisation.

use crate::{Loss, Objective, total_log_prob};

/// The loss on one pair, as TRL defines it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DpoLoss {
    /// The original. With label smoothing it is conservative DPO.
    #[default]
    Sigmoid,
    /// A squared error on the per-token margin.
    Ipo,
    /// Zero once the margin reaches 1.
    Hinge,
    /// Unbiased when a `label_smoothing` share of the labels are flipped.
    Robust,
    /// Raises the chosen answer and lowers the rejected one, each on its own.
    ApoZero,
}

/// DPO's settings.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Dpo {
    /// The loss on each pair.
    pub loss: DpoLoss,
    /// What log-ratios are multiplied by. It must be positive.
    pub beta: f64,
    /// The share of labels taken to be wrong, below 0.5. Only `Sigmoid` and `Robust` use it.
    pub label_smoothing: f64,
    /// The weight of the cross-entropy over the batch's chosen tokens.
    pub sft_weight: f64,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `log(1 + exp(x))`, without overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

impl Dpo {
    /// No smoothing, and no cross-entropy term.
    pub fn new(loss: DpoLoss, beta: f64) -> Self {
        Self { loss, beta, label_smoothing: 0.0, sft_weight: 0.0 }
    }

    /// The objective for a batch whose sequences are each pair's chosen and then rejected side.
    /// `reference` has each one's [`total_log_prob`] under the reference policy. The objective panics
    /// on a batch with another number of pairs.
    pub fn against(self, reference: &[[f64; 2]]) -> impl Objective {
        Pairs { dpo: self, reference }
    }

    /// One pair's loss, and its derivative for each side's log-ratio.
    fn pair(&self, [chosen, rejected]: [f64; 2], lengths: [usize; 2]) -> (f64, [f64; 2]) {
        let Self { beta, label_smoothing: flipped, .. } = *self;
        let margin = beta * (chosen - rejected);
        let on_margin = |loss, derivative: f64| (loss, [derivative * beta, -derivative * beta]);
        let mixed = |kept: f64, flipped: f64| {
            on_margin(
                kept * softplus(-margin) + flipped * softplus(margin),
                flipped * sigmoid(margin) - kept * sigmoid(-margin),
            )
        };
        match self.loss {
            DpoLoss::Sigmoid => mixed(1.0 - flipped, flipped),
            DpoLoss::Robust => {
                mixed((1.0 - flipped) / (1.0 - 2.0 * flipped), -flipped / (1.0 - 2.0 * flipped))
            }
            DpoLoss::Hinge if margin >= 1.0 => on_margin(0.0, 0.0),
            DpoLoss::Hinge => on_margin(1.0 - margin, -1.0),
            DpoLoss::Ipo => {
                let [chosen_length, rejected_length] = lengths.map(|length| length.max(1) as f64);
                let error = chosen / chosen_length - rejected / rejected_length - 0.5 / beta;
                (error * error, [2.0 * error / chosen_length, -2.0 * error / rejected_length])
            }
            DpoLoss::ApoZero => {
                let (up, down) = (sigmoid(beta * chosen), sigmoid(beta * rejected));
                (1.0 - up + down, [-beta * up * (1.0 - up), beta * down * (1.0 - down)])
            }
        }
    }
}

struct Pairs<'a> {
    dpo: Dpo,
    reference: &'a [[f64; 2]],
}

impl Objective for Pairs<'_> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        assert_eq!(log_probs.len(), 2 * self.reference.len(), "two sequences for each pair");
        let pairs = log_probs.as_chunks::<2>().0;
        let chosen_tokens: usize = pairs.iter().map(|[chosen, _]| chosen.len()).sum();
        // A mean over tokens, in a loss that is summed over pairs.
        let sft_gradient = -self.dpo.sft_weight * pairs.len() as f64 / chosen_tokens.max(1) as f64;

        let mut result = Loss::new(0.0, pairs.len() as f64, Vec::new());
        for (sides, reference) in pairs.iter().zip(self.reference) {
            let (totals, lengths) = (sides.map(total_log_prob), sides.map(<[f32]>::len));
            let ratios = [totals[0] - reference[0], totals[1] - reference[1]];
            let (loss, gradients) = self.dpo.pair(ratios, lengths);
            result.sum += loss + sft_gradient * totals[0];
            result.gradient.extend(std::iter::repeat_n((gradients[0] + sft_gradient) as f32, lengths[0]));
            result.gradient.extend(std::iter::repeat_n(gradients[1] as f32, lengths[1]));

            let [chosen, rejected] = ratios.map(|ratio| self.dpo.beta * ratio);
            for (name, value) in [
                ("rewards/chosen", chosen),
                ("rewards/rejected", rejected),
                ("rewards/margins", chosen - rejected),
                ("rewards/accuracies", f64::from(chosen > rejected)),
                ("logps/chosen", totals[0]),
                ("logps/rejected", totals[1]),
            ] {
                result.metrics.record(name, value);
            }
        }
        result
    }
}
