//! Direct preference optimisation, and its forms that need no reference.

use crate::logistic::{sigmoid, softplus};
use crate::{Loss, Metrics, Objective, total_log_prob};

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
    /// Lowers both answers, and the rejected one more.
    ApoDown,
    /// Classifies each answer on its own, by its reward's sign.
    BcoPair,
    /// Noise-contrastive alignment, which keeps the chosen answer's reward from falling.
    NcaPair,
    /// A squared error that takes each log-ratio to a value of its own.
    SppoHard,
    /// The original, on each answer's log-ratio over its length.
    SigmoidNorm,
    /// The same on mean log-probabilities, with no reference, and with a margin to reach.
    Simpo,
}

impl DpoLoss {
    const ALL: [Self; 11] = [
        Self::Sigmoid,
        Self::Ipo,
        Self::Hinge,
        Self::Robust,
        Self::ApoZero,
        Self::ApoDown,
        Self::BcoPair,
        Self::NcaPair,
        Self::SppoHard,
        Self::SigmoidNorm,
        Self::Simpo,
    ];

    /// Whether [`Dpo::label_smoothing`] changes it.
    pub fn smooths_labels(self) -> bool {
        matches!(self, Self::Sigmoid | Self::Robust | Self::SigmoidNorm | Self::Simpo)
    }
}

/// DPO's settings.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Dpo {
    /// Each loss's weight, in the order of [`DpoLoss::ALL`].
    weights: [f64; DpoLoss::ALL.len()],
    /// What log-ratios are multiplied by. It must be positive.
    pub beta: f64,
    /// The share of labels taken to be wrong, below 0.5. See [`DpoLoss::smooths_labels`].
    pub label_smoothing: f64,
    /// The weight of the cross-entropy over the batch's chosen tokens.
    pub sft_weight: f64,
    /// The margin that `Simpo` wants between the two rewards.
    pub simpo_gamma: f64,
}

/// A pair's chosen and rejected side.
#[derive(Clone, Copy)]
struct Sides {
    totals: [f64; 2],
    /// The totals, less the reference's.
    ratios: [f64; 2],
    lengths: [f64; 2],
}

impl Dpo {
    /// One loss, with no smoothing and no cross-entropy term.
    pub fn new(loss: DpoLoss, beta: f64) -> Self {
        Self::weighted([(loss, 1.0)], beta)
    }

    /// The sum of several losses, each times its weight.
    pub fn weighted(losses: impl IntoIterator<Item = (DpoLoss, f64)>, beta: f64) -> Self {
        let mut weights = [0.0; DpoLoss::ALL.len()];
        losses.into_iter().for_each(|(loss, weight)| weights[loss as usize] += weight);
        Self { weights, beta, label_smoothing: 0.0, sft_weight: 0.0, simpo_gamma: 0.5 }
    }

    /// The losses whose weight is not 0.
    pub fn losses(&self) -> impl Iterator<Item = (DpoLoss, f64)> + use<> {
        DpoLoss::ALL.into_iter().zip(self.weights).filter(|(_, weight)| *weight != 0.0)
    }

    /// Whether any of them reads the reference.
    pub fn uses_reference(&self) -> bool {
        self.losses().any(|(loss, _)| loss != DpoLoss::Simpo)
    }

    /// The objective for a batch whose sequences are each pair's chosen and then rejected side.
    /// `reference` has each one's [`total_log_prob`] under the reference policy; zeros make any loss
    /// reference-free. The objective panics on a batch with another number of pairs.
    pub fn against(self, reference: &[[f64; 2]]) -> impl Objective {
        Pairs { dpo: self, reference: Some(reference) }
    }

    /// The same for a policy that still equals its reference, and so needs no pass for it.
    pub fn at_reference(self) -> impl Objective {
        Pairs { dpo: self, reference: None }
    }

    /// One pair's loss, and its derivative for each side's total.
    fn pair(&self, loss: DpoLoss, Sides { totals, ratios, lengths }: Sides) -> (f64, [f64; 2]) {
        let Self { beta, label_smoothing: flipped, .. } = *self;
        let ([chosen, rejected], per_token) = (ratios.map(|ratio| beta * ratio), lengths.map(|it| beta / it));
        // The logistic loss on a margin between `scores`, each times its scale.
        let logistic = |scores: [f64; 2], scales: [f64; 2], wanted: f64, [kept, flipped]: [f64; 2]| {
            let margin = scales[0] * scores[0] - scales[1] * scores[1] - wanted;
            let derivative = flipped * sigmoid(margin) - kept * sigmoid(-margin);
            let loss = kept * softplus(-margin) + flipped * softplus(margin);
            (loss, [derivative * scales[0], -derivative * scales[1]])
        };
        let (shares, d_sigmoid) = ([1.0 - flipped, flipped], |x: f64| beta * sigmoid(x) * sigmoid(-x));
        match loss {
            DpoLoss::Sigmoid => logistic(ratios, [beta; 2], 0.0, shares),
            DpoLoss::SigmoidNorm => logistic(ratios, per_token, 0.0, shares),
            DpoLoss::Simpo => logistic(totals, per_token, self.simpo_gamma, shares),
            DpoLoss::Robust => logistic(
                ratios,
                [beta; 2],
                0.0,
                [1.0 - flipped, -flipped].map(|it| it / (1.0 - 2.0 * flipped)),
            ),
            DpoLoss::Hinge if chosen - rejected >= 1.0 => (0.0, [0.0; 2]),
            DpoLoss::Hinge => (1.0 - chosen + rejected, [-beta, beta]),
            DpoLoss::Ipo => {
                let error = ratios[0] / lengths[0] - ratios[1] / lengths[1] - 0.5 / beta;
                (error * error, [2.0 * error / lengths[0], -2.0 * error / lengths[1]])
            }
            DpoLoss::ApoZero => {
                (sigmoid(-chosen) + sigmoid(rejected), [-d_sigmoid(chosen), d_sigmoid(rejected)])
            }
            DpoLoss::ApoDown => {
                let closing = d_sigmoid(rejected - chosen);
                (sigmoid(chosen) + sigmoid(rejected - chosen), [d_sigmoid(chosen) - closing, closing])
            }
            DpoLoss::BcoPair => {
                (softplus(-chosen) + softplus(rejected), [-beta * sigmoid(-chosen), beta * sigmoid(rejected)])
            }
            DpoLoss::NcaPair => (
                softplus(-chosen) + 0.5 * (softplus(chosen) + softplus(rejected)),
                [beta * (0.5 * sigmoid(chosen) - sigmoid(-chosen)), 0.5 * beta * sigmoid(rejected)],
            ),
            DpoLoss::SppoHard => {
                let errors = [ratios[0] - 0.5 / beta, ratios[1] + 0.5 / beta];
                (errors[0] * errors[0] + errors[1] * errors[1], errors.map(|error| 2.0 * error))
            }
        }
    }
}

/// Adds TRL's metrics of one pair.
pub(crate) fn record_pair(metrics: &mut Metrics, [chosen, rejected]: [f64; 2], log_probs: [f64; 2]) {
    for (name, value) in [
        ("rewards/chosen", chosen),
        ("rewards/rejected", rejected),
        ("rewards/margins", chosen - rejected),
        ("rewards/accuracies", f64::from(chosen > rejected)),
        ("logps/chosen", log_probs[0]),
        ("logps/rejected", log_probs[1]),
    ] {
        metrics.record(name, value);
    }
}

struct Pairs<'a> {
    dpo: Dpo,
    /// `None` stands for the policy's own.
    reference: Option<&'a [[f64; 2]]>,
}

impl Objective for Pairs<'_> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let (dpo, pairs) = (&self.dpo, log_probs.as_chunks::<2>().0);
        let expected = 2 * self.reference.map_or(pairs.len(), <[_]>::len);
        assert_eq!(log_probs.len(), expected, "two sequences for each pair");
        let chosen_tokens: usize = pairs.iter().map(|[chosen, _]| chosen.len()).sum();
        // A mean over tokens, in a loss that is summed over pairs.
        let sft_gradient = -dpo.sft_weight * pairs.len() as f64 / chosen_tokens.max(1) as f64;

        let mut result = Loss::new(0.0, pairs.len() as f64, Vec::new());
        for (index, pair) in pairs.iter().enumerate() {
            let (totals, lengths) = (pair.map(total_log_prob), pair.map(|side| side.len().max(1) as f64));
            let reference = self.reference.map_or(totals, |all| all[index]);
            let ratios = [totals[0] - reference[0], totals[1] - reference[1]];
            let (mut sum, mut gradients) = (sft_gradient * totals[0], [sft_gradient, 0.0]);
            for (loss, weight) in dpo.losses() {
                let (loss, own) = dpo.pair(loss, Sides { totals, ratios, lengths });
                sum += weight * loss;
                gradients = [0, 1].map(|side| gradients[side] + weight * own[side]);
            }
            result.sum += sum;
            for (side, gradient) in pair.iter().zip(gradients) {
                result.gradient.extend(std::iter::repeat_n(gradient as f32, side.len()));
            }

            // SimPO's reward is the mean log-probability, and TRL logs that in place of the total.
            let means = [0, 1].map(|side| totals[side] / lengths[side]);
            let (scores, logged) = if dpo.uses_reference() { (ratios, totals) } else { (means, means) };
            record_pair(&mut result.metrics, scores.map(|score| dpo.beta * score), logged);
        }
        result
    }
}
