//! What a method must say and do.

use chat_data::{ChatTokenizer, Dataset, Task};
use serde_json::Value;

use super::step::{HeldOut, Step, StepOutcome};
use super::workload::Workload;
use crate::event::Events;
use crate::{Evaluation, MethodOptions, Result, TrainConfig, Trainer};

/// A way to turn a step's examples into a gradient. SFT, DPO and GRPO are three.
///
/// Give one to [`Run::with_method`](crate::Run::with_method), and the run brings the rest: the data and its order,
/// the memory plan, the schedule and the optimiser, checkpoints, evaluation, scores and events.
///
/// A resumed run gives the same bytes as an unbroken one if all the method's randomness comes from the config's
/// seed and [`Step::done`], and all that it carries between steps is in its [`state`](Self::state).
///
/// ```
/// use trainer::chat_data::Task;
/// use trainer::*;
///
/// /// Supervised fine-tuning, one example at a time.
/// struct Plain;
///
/// impl TrainingMethod for Plain {
///     fn name(&self) -> &str { "plain" }
///     fn task(&self) -> Task { Task::Supervised }
///     fn learning_rate(&self) -> f64 { 2e-4 }
///     fn workload(&self, config: &TrainConfig) -> Workload { Workload::new(config) }
///
///     fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
///         for index in step.batches.concat() {
///             trainer.forward_backward(&Batch::from_iter([step.dataset.example(index).sequence]), &CrossEntropy)?;
///         }
///         Ok(StepOutcome::default())
///     }
///
///     fn evaluate(&mut self, trainer: &Trainer, held_out: HeldOut<'_>, _: Events<'_>) -> Result<Evaluation> {
///         let batch = held_out.dataset.examples().map(|example| example.sequence).collect();
///         let log_probs = trainer.log_probs(&batch)?.concat();
///         let loss = -objectives::total_log_prob(&log_probs) / log_probs.len() as f64;
///         Ok(Evaluation::new(loss, log_probs.len(), held_out.dataset, Default::default()))
///     }
/// }
///
/// # let (model, chats) = ("../test-support/fixtures/qwen3", "../test-support/fixtures/chats.jsonl");
/// # let folder = tempfile::tempdir()?;
/// let mut config = TrainConfig::sft(model, chats).with_output_dir(folder.path());
/// config.schedule.max_steps = Some(2);
/// # config.data.dataset_cache_dir = Some(folder.path().join("cache"));
/// assert_eq!(Run::new(&config).with_method(Plain).train(|_| {})?.steps, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait TrainingMethod {
    /// What messages and the run's files call it.
    fn name(&self) -> &str;

    /// What it takes from a row of data.
    fn task(&self) -> Task;

    /// The learning rate of a config that sets none.
    fn learning_rate(&self) -> f64;

    /// What a step holds, for the order of the data and the memory plan.
    fn workload(&self, config: &TrainConfig) -> Workload;

    /// Adds the step's gradient to the trainer, with [`Trainer::forward_backward`]. The run then takes the step.
    fn accumulate(
        &mut self,
        trainer: &mut Trainer,
        step: &Step<'_>,
        events: Events<'_>,
    ) -> Result<StepOutcome>;

    /// Measures the adapter as it is. A lower loss must mean a better adapter.
    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation>;

    /// What a model card calls it.
    fn description(&self) -> &str {
        self.name()
    }

    /// The metrics that an evaluation has besides its loss.
    fn metric_names(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether it reads `option`: one of [`MethodOptions`] or `neftune-noise-alpha`, as its flag spells it. The
    /// user hears of any other that was given.
    fn uses_option(&self, _option: &str) -> bool {
        false
    }

    /// Refuses values of those options that make no sense, in training or in an evaluation.
    fn validate(&self, _options: &MethodOptions) -> Result<()> {
        Ok(())
    }

    /// Fills in its defaults for a run, and refuses what it cannot train with. It may be called more than once.
    fn resolve(&self, _config: &mut TrainConfig, _events: Events<'_>) -> Result<()> {
        Ok(())
    }

    /// The settings that define its loss. A run does not resume with others, nor does a sweep compare losses.
    fn loss_settings(&self, _config: &TrainConfig) -> Value {
        Value::Null
    }

    /// A metric that means the same whatever those settings are, for a sweep to rank by.
    fn comparable_metric(&self) -> Option<&'static str> {
        None
    }

    /// Starts what it needs, once, before the data is read.
    fn start(&mut self, _config: &TrainConfig) -> Result<()> {
        Ok(())
    }

    /// Refuses data that it could not use. This comes before the weights are loaded.
    fn check(&self, _dataset: &Dataset, _tokenizer: &ChatTokenizer, _events: Events<'_>) -> Result<()> {
        Ok(())
    }

    /// `dataset` without the rows that [`check`](Self::check) would refuse, for `--skip-invalid`.
    fn usable(&self, dataset: &Dataset, _events: Events<'_>) -> Result<Dataset> {
        Ok(dataset.clone())
    }

    /// Loads what it needs beside the model, for an evaluation on its own. In a run that is [`begin`](Self::begin)'s job.
    fn load(&mut self, _trainer: &mut Trainer, _config: &TrainConfig, _events: Events<'_>) -> Result<()> {
        Ok(())
    }

    /// Readies a trainer whose adapter is the run's starting one. A retry after a fault begins again.
    fn begin(&mut self, _trainer: &mut Trainer, _config: &TrainConfig, _events: Events<'_>) -> Result<()> {
        Ok(())
    }

    /// Prepares what it can of the next step, while a GPU is still at work on this one.
    fn look_ahead(&mut self, _trainer: &Trainer, _step: &Step<'_>) {}

    /// What a checkpoint must keep. What can be computed again is left out.
    fn state(&self) -> Value {
        Value::Null
    }

    /// Takes that state back, after [`begin`](Self::begin).
    fn restore(&mut self, _state: Value) -> serde_json::Result<()> {
        Ok(())
    }
}
