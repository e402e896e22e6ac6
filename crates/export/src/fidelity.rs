//! How much of a fine-tune a rounded model keeps, judged by its answers.

use std::fmt;

use serde::Serialize;

/// A long answer counts as one for each so many tokens.
const PIECE_TOKENS: usize = 32;
/// Fine-tuning has decided a token if it made it the likeliest, and raised its probability by this much,
const DECISIVE_GAIN: f32 = 0.2;
/// and to at least this. A nearer tie falls either way under any rounding, and as often for the better.
const DECISIVE_PROBABILITY: f32 = 0.5;
/// A merged model has no base to compare with, so every token counts that it is this sure of.
const SURE_PROBABILITY: f32 = 0.8;
/// Fewer changed answers than this say nothing of the share that is kept.
const FEWEST_ANSWERS: usize = 8;

/// What a model expects after one token.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Prediction {
    /// The likeliest token, and its log-probability.
    pub top: (usize, f32),
    /// The log-probability of the token that was asked about.
    pub asked: f32,
}

/// An export beside the trained model, on sample text.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fidelity {
    /// The answers in which fine-tuning decided some token. A long one counts once for every 32 tokens.
    pub answers_changed: usize,
    /// Those in which the export chooses every such token too.
    pub answers_kept: usize,
    /// The mean KL divergence of the export from the trained model, over whether the trained model's
    /// likeliest token comes next.
    pub divergence: f64,
    /// The tokens of the answers.
    pub num_tokens: usize,
}

impl Fidelity {
    /// The others were asked about `trained`'s top tokens. `answers` has each answer's number of tokens.
    pub(crate) fn new(
        [trained, written]: [&[Prediction]; 2],
        untrained: Option<&[Prediction]>,
        answers: &[usize],
    ) -> Self {
        let is_decided = |at: &usize| {
            let (token, own) = (trained[*at].top.0, trained[*at].top.1.exp());
            untrained.map_or(own >= SURE_PROBABILITY, |untrained| {
                let before = untrained[*at];
                token != before.top.0
                    && own >= DECISIVE_PROBABILITY
                    && own - before.asked.exp() >= DECISIVE_GAIN
            })
        };
        let (mut answers_changed, mut answers_kept, places) = (0, 0, Vec::from_iter(0..trained.len()));
        let mut rest = &places[..];
        for length in answers {
            for piece in rest.split_off(..*length).expect("a prediction for each token").chunks(PIECE_TOKENS)
            {
                let mut decided = piece.iter().copied().filter(is_decided).peekable();
                if decided.peek().is_some() {
                    answers_changed += 1;
                    answers_kept += usize::from(decided.all(|at| written[at].top.0 == trained[at].top.0));
                }
            }
        }
        let divergence = |(trained, written): (&Prediction, &Prediction)| {
            let [p, q] =
                [trained.top.1, written.asked].map(|log| f64::from(log).exp().clamp(1e-9, 1.0 - 1e-6));
            p * (p / q).ln() + (1.0 - p) * ((1.0 - p) / (1.0 - q)).ln()
        };
        let total: f64 = trained.iter().zip(written).map(divergence).sum();
        Self {
            answers_changed,
            answers_kept,
            divergence: total / trained.len() as f64,
            num_tokens: trained.len(),
        }
    }

    /// The share of the changed answers that it keeps, if there are enough of those to tell.
    pub fn kept(&self) -> Option<f64> {
        (self.answers_changed >= FEWEST_ANSWERS)
            .then(|| self.answers_kept as f64 / self.answers_changed as f64)
    }
}

/// The share that an export keeps of the way that fine-tuning moved these log-probabilities. Noise averages out.
pub(crate) fn shift_kept([trained, untrained, written]: [&[Prediction]; 3]) -> f64 {
    let (mut kept, mut whole) = (0.0, 0.0);
    for ((trained, untrained), written) in trained.iter().zip(untrained).zip(written) {
        let shift = f64::from(trained.top.1 - untrained.asked);
        kept += shift * f64::from(written.asked - untrained.asked);
        whole += shift * shift;
    }
    kept / whole
}

impl fmt::Display for Fidelity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { answers_changed, answers_kept, divergence, .. } = self;
        match self.kept() {
            Some(kept) => write!(
                formatter,
                "keeps {answers_kept} of the {answers_changed} sample answers that fine-tuning changed ({:.0}%)",
                100.0 * kept
            )?,
            None => write!(formatter, "has too few sample answers that fine-tuning changed to count them")?,
        }
        write!(formatter, "; its divergence from the trained model is {divergence:.4} a token")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn predictions(tokens: &[(usize, f32, f32)]) -> Vec<Prediction> {
        tokens
            .iter()
            .map(|&(top, own, asked)| Prediction { top: (top, own.ln()), asked: asked.ln() })
            .collect()
    }

    #[test]
    fn an_answer_is_kept_if_every_token_that_training_decided_is() {
        let trained =
            predictions(&[(1, 0.9, 0.0), (2, 0.9, 0.0), (3, 0.9, 0.0), (4, 0.9, 0.0), (5, 0.3, 0.0)]);
        // The fourth was the base's choice already, and the fifth is nearly a tie.
        let untrained =
            predictions(&[(0, 0.5, 0.1), (0, 0.5, 0.1), (0, 0.5, 0.1), (4, 0.5, 0.5), (0, 0.3, 0.2)]);
        let written =
            predictions(&[(1, 0.9, 0.9), (0, 0.6, 0.3), (3, 0.9, 0.9), (0, 0.9, 0.9), (0, 0.4, 0.3)]);
        let found = Fidelity::new([&trained, &written], Some(&untrained), &[2, 2, 1]);
        assert_eq!((found.answers_changed, found.answers_kept, found.kept()), (2, 1, None));
        let unaided = Fidelity::new([&trained, &written], None, &[1, 1, 1, 1, 1]);
        assert_eq!((unaided.answers_changed, unaided.answers_kept), (4, 2));
        let expected = (0.9 * 3f64.ln() + 0.1 * (1.0 / 7f64).ln()) / 5.0;
        assert!((found.divergence - expected).abs() < 1e-6);
    }
}
