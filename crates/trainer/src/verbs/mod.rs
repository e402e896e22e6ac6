//! The lower level: an [`Engine`], with its model's tokenizer and its adapter's record.

mod generation;
mod load;
mod prompts;
mod stop_tokens;

use std::borrow::Cow;
use std::path::Path;

use chat_data::{ChatTokenizer, Sequence};
use engine::{AdapterInfo, Batch, Engine, Finish, Policy, Predictions, Prompt, StepStats};
use lora::LoraConfig;
use objectives::Objective;
use serde::Serialize;

pub(crate) use generation::{Generation, Place, Turn};

use crate::error::AtPath;
use crate::inputs::{ModelSource, Record};
use crate::{OptimizerOptions, Result, Sampling};

/// A model on a device, with three verbs: [`forward_backward`](Self::forward_backward),
/// [`optim_step`](Self::optim_step) and [`sample`](Self::sample).
///
/// ```
/// use trainer::{Batch, CrossEntropy, LoraConfig, ModelOptions, Sequence, Trainer};
///
/// # let model = "../test-support/fixtures/qwen3";
/// let mut trainer = Trainer::load(&ModelOptions::new(model), |_| {})?;
/// trainer.new_adapter(LoraConfig::new(8), 42)?;
///
/// let batch = Batch::from_iter([Sequence::new(trainer.tokenizer().encode("Say it again.")?, 1)]);
/// let mut losses = Vec::new();
/// for _ in 0..5 {
///     trainer.forward_backward(&batch, &CrossEntropy)?;
///     losses.push(trainer.optim_step(1e-3)?.loss);
/// }
/// assert!(losses[4] < losses[0]);
/// # Ok::<(), trainer::Error>(())
/// ```
pub struct Trainer {
    pub(crate) source: ModelSource,
    pub(crate) engine: Engine,
}

/// What the model wrote.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Their text, without special tokens or the stop token. A stop string stays in it.
    pub text: String,
    /// Why it ended.
    pub finish: Finish,
}

/// The three verbs, and passes with no gradient.
impl Trainer {
    /// Adds the gradient of `objective` on `batch` to the step.
    pub fn forward_backward(&mut self, batch: &Batch, objective: &dyn Objective) -> Result<()> {
        let batch = self.ending_turns(batch);
        Ok(self.engine.forward_backward(&batch, objective)?)
    }

    /// Divides the step's gradient by its whole count, clips it, and updates the adapter.
    pub fn optim_step(&mut self, learning_rate: f64) -> Result<StepStats> {
        Ok(self.engine.optim_step(learning_rate)?)
    }

    /// Completes each prompt, as many times as it asks, from the live adapter.
    pub fn sample(&self, prompts: &[Prompt], sampling: &Sampling) -> Result<Vec<Vec<Completion>>> {
        self.sample_streaming(prompts, sampling, |_, _, _| {})
    }

    /// The same, calling `on_token` with a prompt's index, its completion's, and each token as it comes.
    pub fn sample_streaming(
        &self,
        prompts: &[Prompt],
        sampling: &Sampling,
        mut on_token: impl FnMut(usize, usize, u32),
    ) -> Result<Vec<Vec<Completion>>> {
        let (mut generation, mut turns) = (Generation::new(self, prompts, sampling, false)?, Vec::new());
        while generation.has_work() {
            turns.extend(generation.step(&mut on_token)?);
        }
        turns.sort_by_key(|turn| turn.place);
        let mut completions = turns.into_iter().map(|turn| turn.completion);
        Ok(prompts.iter().map(|prompt| completions.by_ref().take(prompt.count).collect()).collect())
    }

    /// Each sequence's supervised tokens' log-probabilities, with no dropout and no gradient.
    pub fn log_probs(&self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        Ok(self.engine.log_probs(Policy::Live, &self.ending_turns(batch))?)
    }

    /// The same under the reference policy: the bare model, unless [`fix_reference`](Self::fix_reference)
    /// has been called since the adapter was made or loaded.
    pub fn reference_log_probs(&self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        Ok(self.engine.log_probs(Policy::Reference, &self.ending_turns(batch))?)
    }

    /// The log-probability of each supervised token, and of the likeliest token in its place.
    pub fn predict(&self, batch: &Batch) -> Result<Predictions> {
        Ok(self.engine.predict(Policy::Live, &self.ending_turns(batch))?)
    }

    /// `sequences` in any order. Those that open alike share their opening, where that changes no result.
    pub fn batch_in_any_order(&self, sequences: &[Sequence]) -> Batch {
        self.engine.batch_in_any_order(sequences)
    }

    /// `batch` with the targets by which this adapter ends a turn.
    fn ending_turns<'a>(&self, batch: &'a Batch) -> Cow<'a, Batch> {
        match &self.source.turn_end {
            Some(end) => Cow::Owned(batch.clone().with_targets(|next| end.target(next))),
            None => Cow::Borrowed(batch),
        }
    }
}

/// The tokenizer and the adapter.
impl Trainer {
    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &ChatTokenizer {
        &self.source.tokenizer
    }

    /// The `--system-prompt` that the loaded adapter was trained with.
    pub fn system_prompt(&self) -> Option<&str> {
        self.source.system_prompt.as_deref()
    }

    /// The adapter's settings and size, if there is one.
    pub fn adapter(&self) -> Option<AdapterInfo> {
        self.engine.adapter()
    }

    /// Starts afresh with an untrained adapter. `seed` fixes its values and its dropout.
    pub fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.engine.new_adapter(config, seed)?;
        self.source.turn_end = None;
        Ok(())
    }

    /// The same, with an adapter that makes up for part of the quantisation's error: LoftQ.
    pub fn new_loftq_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.new_adapter(config, seed)?;
        Ok(self.engine.fit_quantization_errors()?)
    }

    /// Starts afresh from the adapter in `folder`. `seed` fixes its dropout.
    pub fn load_adapter(&mut self, folder: impl AsRef<Path>, seed: u64) -> Result<()> {
        self.source.base.check_later(&self.source.name, folder.as_ref())?;
        self.replace_adapter(folder.as_ref())?;
        self.engine.restart(seed);
        Ok(())
    }

    /// Takes the adapter in `folder`, with the way that it ends a turn.
    pub(crate) fn replace_adapter(&mut self, folder: &Path) -> Result<()> {
        self.engine.load_adapter(folder)?;
        self.source.turn_end = Record::read(folder)?.and_then(|record| record.turn_end);
        Ok(())
    }

    /// Makes the reference policy a copy of the adapter as it is now. The model is never copied.
    pub fn fix_reference(&mut self) {
        self.engine.fix_reference();
    }

    /// Writes the adapter in PEFT's format, with the tokenizer and the template. Each file is atomic.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).at(folder)?;
        self.engine.save_adapter(folder, &self.source.name)?;
        self.source.tokenizer.save(folder)?;
        self.save_stop_tokens(folder)?;
        self.source.record().write(folder)
    }
}

/// How steps are taken.
impl Trainer {
    /// Sets clipping and AdamW. The kind of state can change only before an adapter's first batch.
    pub fn set_optimizer(&mut self, options: OptimizerOptions) -> Result<()> {
        Ok(self.engine.set_optimizer(options)?)
    }

    /// The weight of a mixture of experts' load-balancing loss, which starts as in its config.
    pub fn router_loss_weight(&self) -> f64 {
        self.engine.router_loss_weight()
    }

    /// Sets that weight.
    pub fn set_router_loss_weight(&mut self, weight: f64) -> Result<()> {
        Ok(self.engine.set_router_loss_weight(weight)?)
    }

    /// Chooses whether layers are computed again in the backward pass. They are not at first.
    pub fn set_gradient_checkpointing(&mut self, recompute: bool) {
        self.engine.pass.recomputed_layers = if recompute { usize::MAX } else { 0 };
    }

    /// Chooses whether the adapter's dropout applies. It does at first.
    pub fn set_dropout(&mut self, applies: bool) {
        self.engine.pass.dropout = applies;
    }

    /// Sets what logits are divided by in all log-probabilities, as GRPO does. It is 1 at first.
    pub fn set_temperature(&mut self, temperature: f32) -> Result<()> {
        Ok(self.engine.set_temperature(temperature)?)
    }
}
