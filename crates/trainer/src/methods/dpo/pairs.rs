//! Pairs of answers in passes, with their log-probabilities under the reference.

use std::collections::HashMap;

use chat_data::{Dataset, Sequence};
use objectives::{Dpo, Metrics, Objective, total_log_prob};

use crate::methods::passes;
use crate::{Batch, Result, Trainer};

/// Each pair's two total log-probabilities under the reference, from when it was first met.
pub(super) type Known = HashMap<usize, [f64; 2]>;

struct Pair {
    index: usize,
    sides: [Sequence; 2],
}

/// Pairs that go through the model together.
pub(super) struct Pass {
    pub batch: Batch,
    dpo: Dpo,
    reference: Vec<[f64; 2]>,
}

impl Pass {
    pub fn objective(&self) -> impl Objective {
        self.dpo.against(&self.reference)
    }

    /// Returns the summed loss with no gradient, and adds to `metrics`.
    pub fn measure(&self, trainer: &Trainer, metrics: &mut Metrics) -> Result<f64> {
        let log_probs = trainer.log_probs(&self.batch)?;
        let loss = self.objective().loss(&log_probs.iter().map(Vec::as_slice).collect::<Vec<_>>());
        metrics.merge(&loss.metrics);
        // This one needs no reference, so it says something about an untrained model too.
        let mean = |side: &[f32]| total_log_prob(side) / side.len() as f64;
        for sides in log_probs.chunks(2) {
            metrics.record("logps/accuracies", f64::from(mean(&sides[0]) > mean(&sides[1])));
        }
        Ok(loss.sum)
    }
}

impl Pair {
    fn rows(&self) -> usize {
        self.sides[0].tokens().len() + self.sides[1].tokens().len() - self.sides[0].prompt_len()
    }
}

fn batch<'a>(pairs: impl IntoIterator<Item = &'a Pair>) -> Batch {
    let mut batch = Batch::default();
    pairs.into_iter().for_each(|pair| batch.push_group(&pair.sides));
    batch
}

fn chosen_tokens_per_pair(pairs: &[Pair]) -> f64 {
    let tokens =
        pairs.iter().flat_map(|pair| pair.sides[0].supervised().iter().skip(1)).filter(|is| **is).count();
    tokens as f64 / pairs.len() as f64
}

/// Cuts one batch into passes, and finds the reference log-probabilities that are not yet `known`.
pub(super) fn prepare(
    trainer: &Trainer,
    dpo: Dpo,
    known: &mut Known,
    (dataset, examples): (&Dataset, &[usize]),
    pass_tokens: usize,
) -> Result<Vec<Pass>> {
    let pair = |&index: &usize| {
        let example = dataset.example(index);
        Pair {
            index,
            sides: [example.sequence, example.rejected.expect("a preference example has two sides")],
        }
    };
    let all: Vec<Pair> = examples.iter().map(pair).collect();
    let prepare_pass = |pairs: &[Pair]| {
        let new: Vec<&Pair> = pairs.iter().filter(|pair| !known.contains_key(&pair.index)).collect();
        let log_probs = trainer.reference_log_probs(&batch(new.iter().copied()))?;
        known.extend(
            new.iter()
                .zip(log_probs.chunks(2))
                .map(|(pair, sides)| (pair.index, [total_log_prob(&sides[0]), total_log_prob(&sides[1])])),
        );
        // The cross-entropy term is a mean over the whole batch's chosen tokens, not this pass's.
        let mut dpo = dpo;
        dpo.sft_weight *= chosen_tokens_per_pair(pairs) / chosen_tokens_per_pair(&all);
        Ok(Pass {
            batch: batch(pairs),
            dpo,
            reference: pairs.iter().map(|pair| known[&pair.index]).collect(),
        })
    };
    passes(&all, pass_tokens, Pair::rows).map(prepare_pass).collect()
}
