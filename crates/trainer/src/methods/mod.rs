//! SFT, DPO and GRPO: what each does with the verbs in one step, and how it is evaluated.

mod command;
mod dpo;
mod grpo;
mod judge;
mod sft;

use chat_data::{DataOptions, Dataset};
use objectives::Metrics;
use serde_json::Value;

pub(crate) use judge::{Judge, OwnRewards};

use crate::event::Events;
use crate::{Evaluation, Event, Method, MethodOptions, Result, Trainer};

/// One step's share of the data.
pub(crate) struct Step<'a> {
    /// The steps before it.
    pub done: u64,
    pub dataset: &'a Dataset,
    pub batches: Vec<&'a [usize]>,
    /// The most tokens in one pass through the model, unless one example has more.
    pub pass_tokens: usize,
}

/// What a step did, beyond what its objective reports.
#[derive(Default)]
pub(crate) struct Work {
    /// Tokens that count as read, though they needed no pass.
    pub skipped_tokens: usize,
    pub metrics: Metrics,
    /// Lines for `completions.jsonl`.
    pub completions: Vec<Value>,
}

/// Held-out data, and how much of it goes through the model at once.
#[derive(Clone, Copy)]
pub(crate) struct HeldOut<'a> {
    pub dataset: &'a Dataset,
    pub batch_size: usize,
    pub pass_tokens: usize,
}

pub(crate) trait Learner {
    /// Refuses data that it could not use. This comes before the weights are loaded.
    fn check(
        &self,
        _dataset: &Dataset,
        _prompt_text: &dyn Fn(&[u32]) -> Result<String>,
        _events: Events<'_>,
    ) -> Result<()> {
        Ok(())
    }

    /// `dataset` without the rows that [`check`](Self::check) would refuse, for `--skip-invalid`.
    fn usable(&self, dataset: &Dataset, _events: Events<'_>) -> Result<Dataset> {
        Ok(dataset.clone())
    }

    /// Readies a trainer whose adapter is the run's starting one.
    fn begin(&mut self, _trainer: &mut Trainer, _events: Events<'_>) -> Result<()> {
        Ok(())
    }

    /// Prepares what it can of the next step, while a GPU is still at work on this one.
    fn look_ahead(&mut self, _trainer: &Trainer, _step: &Step<'_>) {}

    /// Adds the step's gradient to the trainer.
    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, events: Events<'_>) -> Result<Work>;

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation>;

    /// The metrics that an evaluation has besides its loss.
    fn metric_names(&self) -> Vec<String>;

    /// What a checkpoint must keep. What can be computed again is left out.
    fn state(&self) -> Value {
        Value::Null
    }

    fn restore(&mut self, _state: Value) -> serde_json::Result<()> {
        Ok(())
    }
}

/// `batch_size` is the completions in one of GRPO's batches.
pub(crate) fn learner<'a>(
    method: Method,
    options: &MethodOptions,
    rewards: OwnRewards<'a>,
    (seed, batch_size): (u64, usize),
    events: Events<'_>,
) -> Result<Box<dyn Learner + 'a>> {
    for option in options.idle_options(method) {
        events(Event::Warning(format!(
            "--{option} has no effect with --method {}",
            crate::config::spelling(&method)
        )));
    }
    Ok(match method {
        Method::Grpo => Box::new(grpo::GrpoLearner::new(options, rewards, seed, batch_size)?),
        _ if !rewards.is_empty() => return Err(crate::Error::Misuse("only GRPO uses rewards".into())),
        Method::Sft => Box::new(sft::SftLearner::default()),
        Method::Dpo => Box::new(dpo::DpoLearner::new(options.dpo_objective()?)),
    })
}

/// `data`, with GRPO's own limit on prompts applied.
pub(crate) fn data_options(method: Method, options: &MethodOptions, data: &DataOptions) -> DataOptions {
    let mut data = data.clone();
    if method == Method::Grpo {
        data.max_length = options.grpo.max_prompt_length.unwrap_or(data.max_length);
    }
    data
}

/// `items` in runs whose `tokens` add up to at most `limit`. A run has at least one item.
fn passes<T>(mut items: &[T], limit: usize, tokens: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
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

/// Calls `measure` on each batch of held-out examples, and reports the progress.
fn for_each_batch(
    held_out: HeldOut<'_>,
    events: Events<'_>,
    mut measure: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    let plan = held_out.dataset.plan(chat_data::Order::Sequential, held_out.batch_size);
    for (done, examples) in (1..).zip(plan.iter()) {
        measure(examples)?;
        events(Event::Progress { phase: crate::Phase::Evaluating, done, total: plan.len() as u64 });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn passes_keep_the_order_and_never_drop_a_long_item() {
        let found: Vec<_> = super::passes(&[3, 4, 1, 9, 7, 1], 7, |tokens| *tokens).collect();
        assert_eq!(found, [&[3, 4][..], &[1], &[9], &[7], &[1]]);
    }
}
