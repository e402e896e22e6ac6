//! Pairs of answers, as the methods that compare them take them.

use chat_data::{Dataset, Sequence};
use objectives::{Objective, total_log_prob};

use super::tally::Tally;

pub(super) struct Pair {
    pub index: usize,
    /// The chosen side and the rejected one.
    pub sides: [Sequence; 2],
}

impl Pair {
    pub fn all(dataset: &Dataset, examples: &[usize]) -> Vec<Self> {
        let pair = |&index: &usize| {
            let example = dataset.example(index);
            Self { index, sides: [example.sequence, example.rejected.expect("a pair has two sides")] }
        };
        examples.iter().map(pair).collect()
    }

    /// The tokens that go through the model, which reads the prompt once.
    pub fn rows(&self) -> usize {
        self.sides[0].tokens().len() + self.sides[1].tokens().len() - self.sides[0].prompt_len()
    }

    /// The chosen answer's tokens in the loss.
    pub fn chosen_tokens(&self) -> usize {
        self.sides[0].supervised().iter().skip(1).filter(|is_supervised| **is_supervised).count()
    }
}

/// The metrics that an evaluation on pairs has.
pub(super) fn metric_names() -> Vec<String> {
    let rewards = ["chosen", "rejected", "margins", "accuracies"].map(|name| format!("rewards/{name}"));
    let logps = ["chosen", "rejected", "accuracies"].map(|name| format!("logps/{name}"));
    rewards.into_iter().chain(logps).collect()
}

/// Adds a pass to an evaluation. Each pair has `parts` of `log_probs`, and the last two are its answers.
pub(super) fn measure(objective: &dyn Objective, log_probs: &[Vec<f32>], parts: usize, tally: &mut Tally) {
    tally.add(objective, log_probs);
    // This one needs no reference, so it says something about an untrained model too.
    let mean = |side: &[f32]| total_log_prob(side) / side.len() as f64;
    for pair in log_probs.chunks(parts) {
        tally.metrics.record("logps/accuracies", f64::from(mean(&pair[parts - 2]) > mean(&pair[parts - 1])));
    }
}
