//! Pairs of answers in passes, with their log-probabilities under the reference.

use std::collections::HashMap;

use objectives::{Dpo, Objective, total_log_prob};

use crate::methods::pairs::Pair;
use crate::methods::passes;
use crate::{Batch, Result, Trainer};

/// Each pair's two total log-probabilities under the reference, from when it was first met.
pub(super) type Known = HashMap<usize, [f64; 2]>;

/// Where the reference's log-probabilities come from.
pub(super) enum Reference<'a> {
    /// The loss has none.
    Absent,
    /// The policy still equals it. Nothing is kept of this, so a resumed run comes to know the same values.
    Policy,
    /// A pass of its own.
    Computed(&'a mut Known),
}

/// Pairs that go through the model together.
pub(super) struct Pass {
    pub batch: Batch,
    dpo: Dpo,
    reference: Option<Vec<[f64; 2]>>,
}

impl Pass {
    pub fn objective(&self) -> Box<dyn Objective + '_> {
        match &self.reference {
            Some(reference) => Box::new(self.dpo.against(reference)),
            None => Box::new(self.dpo.at_reference()),
        }
    }
}

fn batch<'a>(pairs: impl IntoIterator<Item = &'a Pair>) -> Batch {
    let mut batch = Batch::default();
    pairs.into_iter().for_each(|pair| batch.push_group(&pair.sides));
    batch
}

fn chosen_tokens_per_pair(pairs: &[Pair]) -> f64 {
    pairs.iter().map(Pair::chosen_tokens).sum::<usize>() as f64 / pairs.len() as f64
}

impl Reference<'_> {
    fn of(&mut self, trainer: &Trainer, pairs: &[Pair]) -> Result<Option<Vec<[f64; 2]>>> {
        let known = match self {
            Self::Absent => return Ok(Some(vec![[0.0; 2]; pairs.len()])),
            Self::Policy => return Ok(None),
            Self::Computed(known) => known,
        };
        let new: Vec<&Pair> = pairs.iter().filter(|pair| !known.contains_key(&pair.index)).collect();
        let log_probs = trainer.reference_log_probs(&batch(new.iter().copied()))?;
        for (pair, sides) in new.iter().zip(log_probs.chunks(2)) {
            known.insert(pair.index, [total_log_prob(&sides[0]), total_log_prob(&sides[1])]);
        }
        Ok(Some(pairs.iter().map(|pair| known[&pair.index]).collect()))
    }

    /// Cuts one batch into passes, and finds the reference's log-probabilities for each.
    pub fn prepare(
        &mut self,
        trainer: &Trainer,
        dpo: Dpo,
        all: &[Pair],
        pass_tokens: usize,
    ) -> Result<Vec<Pass>> {
        let prepare_pass = |pairs: &[Pair]| {
            // The cross-entropy term is a mean over the whole batch's chosen tokens, not this pass's.
            let mut dpo = dpo;
            dpo.sft_weight *= chosen_tokens_per_pair(pairs) / chosen_tokens_per_pair(all);
            Ok(Pass { batch: batch(pairs), dpo, reference: self.of(trainer, pairs)? })
        };
        passes(all, pass_tokens, Pair::rows).map(prepare_pass).collect()
    }
}
