//! What a method's step holds.

use std::path::PathBuf;

use engine::Divergence;

use crate::{ModelOptions, Sampling, TrainConfig};

/// What a step holds. The order of the data, the memory plan and the benchmark all follow from it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// The examples in a batch.
    pub examples: usize,
    /// The batches in a step, on all devices together.
    pub batches: usize,
    /// Whether a batch's loss is just the sum of its examples'. Devices then share a step out by examples, which is
    /// more even than by whole batches.
    pub splits_batches: bool,
    /// The steps in a row that take the same examples.
    pub repeats: u64,
    /// The sequences that an example becomes. They share its prompt.
    pub sequences: usize,
    /// How those are drawn, if the model writes them itself.
    pub sampling: Option<Sampling>,
    /// A limit on examples, which then are prompts, in place of `--max-length`.
    pub max_prompt_length: Option<usize>,
    /// The plan counts each example as at least so long, where the method adds to its tokens.
    pub least_length: usize,
    /// Whether it may call [`reference_log_probs`](crate::Trainer::reference_log_probs), which gives the policy as
    /// the run starts. A method that does not can spare the copy of a starting adapter.
    pub uses_reference: bool,
    /// Whether each prompt is scored with another example's answer too, by the policy and by the reference.
    pub mismatches_answers: bool,
    pub(crate) teaching: Option<Teaching>,
}

/// The teacher whose predictions are a step's targets.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Teaching {
    /// How to load it, unless it is the student's base.
    pub separate: Option<ModelOptions>,
    pub adapter: Option<PathBuf>,
    pub divergence: Divergence,
}

impl Workload {
    /// The config's batches, with one sequence for each example.
    pub fn new(config: &TrainConfig) -> Self {
        Self {
            examples: config.per_device_train_batch_size,
            batches: config.batches_per_step(),
            splits_batches: false,
            repeats: 1,
            sequences: 1,
            sampling: None,
            max_prompt_length: None,
            least_length: 0,
            uses_reference: true,
            mismatches_answers: false,
            teaching: None,
        }
    }

    /// `group` completions of each prompt. As in TRL, the config's batch size counts completions, and a step's
    /// prompts are sampled together.
    pub fn sampled(config: &TrainConfig, group: usize, sampling: Sampling) -> Self {
        let completions = config.per_device_train_batch_size * config.batches_per_step();
        let examples = completions.div_ceil(group.max(1));
        Self {
            examples,
            batches: 1,
            splits_batches: true,
            sequences: group,
            sampling: Some(sampling),
            ..Self::new(config)
        }
    }

    /// The tokens that an example of `length` adds to a batch, and the part of those that no pass can split.
    pub(crate) fn tokens(&self, length: usize) -> [usize; 2] {
        let length = length.max(self.least_length);
        match self.sampling.as_ref().map(|sampling| sampling.max_completion_length) {
            Some(completion) => [length + self.sequences * completion, length + completion],
            None => [self.sequences * length; 2],
        }
    }

    /// The longest example for which a pass of `tokens` is enough.
    pub(crate) fn longest_in(&self, tokens: usize) -> usize {
        match &self.sampling {
            Some(sampling) => tokens.saturating_sub(sampling.max_completion_length),
            None => tokens / self.sequences.max(1),
        }
    }
}
