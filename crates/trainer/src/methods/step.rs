//! What a method is given for a step or an evaluation, and what it gives back.

use chat_data::{Dataset, Order};
use engine::World;
use objectives::Metrics;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::event::Events;
use crate::{Event, Phase, Result, TrainConfig, Trainer};

const ROUNDS: usize = 32;

/// One step's share of the data.
#[non_exhaustive]
pub struct Step<'a> {
    /// The run's settings.
    pub config: &'a TrainConfig,
    /// The steps before it.
    pub done: u64,
    /// All the run's steps.
    pub steps: u64,
    /// All the training data.
    pub dataset: &'a Dataset,
    /// The step's batches, as indices of examples. With several devices, they are this one's share, which may be
    /// empty. Gradients, counts and outcomes are then added up over all.
    pub batches: Vec<&'a [usize]>,
    /// The most tokens that the memory plan allows in one pass through the model. See [`passes`].
    pub pass_tokens: usize,
}

/// What a step did, beyond what its objective reports.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepOutcome {
    /// Tokens that count as read, though they needed no pass.
    pub skipped_tokens: usize,
    /// Figures for the step's event and for `metrics.jsonl`.
    pub metrics: Metrics,
    /// Lines for `completions.jsonl`.
    pub completions: Vec<Value>,
}

impl StepOutcome {
    pub(crate) fn plus(mut self, other: Self) -> Self {
        self.skipped_tokens += other.skipped_tokens;
        self.metrics.merge(&other.metrics);
        self.completions.extend(other.completions);
        self
    }
}

/// Held-out data, and how much of it goes through the model at once.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct HeldOut<'a> {
    /// The run's settings.
    pub config: &'a TrainConfig,
    /// The examples.
    pub dataset: &'a Dataset,
    /// The examples in a batch.
    pub batch_size: usize,
    /// As in [`Step`].
    pub pass_tokens: usize,
}

impl HeldOut<'_> {
    /// Calls `measure` with the indices of each batch, and reports the progress.
    pub fn for_each_batch(
        self,
        events: Events<'_>,
        mut measure: impl FnMut(&[usize]) -> Result<()>,
    ) -> Result<()> {
        let batches = self.dataset.plan(Order::Sequential, self.batch_size);
        for (done, examples) in (1..).zip(batches.iter()) {
            measure(examples)?;
            events(Event::Progress { phase: Phase::Evaluating, done, total: batches.len() as u64 });
        }
        Ok(())
    }

    /// What `measure` gives for each batch, in order. With several devices, each measures a share and all get all.
    pub fn map_batches<T: Serialize + DeserializeOwned>(
        self,
        trainer: &Trainer,
        events: Events<'_>,
        measure: impl FnMut(&[usize]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let batches = self.dataset.plan(Order::Sequential, self.batch_size);
        map_among(trainer.world(), (&Vec::from_iter(batches.iter()), Phase::Evaluating), events, measure)
    }
}

/// What `measure` gives for each of `batches`, which the processes take in turn. A score's progress counts rows.
pub(super) fn map_among<E, T: Serialize + DeserializeOwned>(
    world: &World,
    (batches, phase): (&[&[E]], Phase),
    events: Events<'_>,
    mut measure: impl FnMut(&[E]) -> Result<T>,
) -> Result<Vec<T>> {
    let units = |batches: &[&[E]]| match phase {
        Phase::Scoring => batches.iter().map(|batch| batch.len() as u64).sum(),
        _ => batches.len() as u64,
    };
    let (mut all, total, mut done) = (Vec::new(), units(batches), 0);
    // Many rounds go between two exchanges, so that uneven batches average out.
    for rounds in batches.chunks(ROUNDS * world.size()) {
        let mut own = Vec::new();
        for round in rounds.chunks(world.size()) {
            own.extend(round.get(world.rank()).map(|batch| measure(batch)).transpose()?);
            done += units(round);
            events(Event::Progress { phase: phase.clone(), done, total });
        }
        let mut parts = Vec::from_iter(world.gather(own)?.into_iter().map(Vec::into_iter));
        all.extend((0..rounds.len()).filter_map(|batch| parts[batch % world.size()].next()));
    }
    Ok(all)
}

/// `items` in runs whose `tokens` add up to at most `limit`. A run has at least one item.
pub fn passes<T>(mut items: &[T], limit: usize, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fitting = items.iter().take_while(|item| {
            total += tokens(item);
            total <= limit
        });
        let count = fitting.count().max(1);
        items.split_off(..count)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn passes_keep_the_order_and_never_drop_a_long_item() {
        let found: Vec<_> = super::passes(&[3, 4, 1, 9, 7, 1], 7, |tokens| *tokens).collect();
        assert_eq!(found, [&[3, 4][..], &[1], &[9], &[7], &[1]]);
    }
}
