//! Whole runs.

use std::path::PathBuf;

use chat_data::{DataOptions, Task};
use clap::{ArgAction, Args};
use lora::LoraConfig;
use serde::{Deserialize, Serialize};

use super::{
    Bytes, CheckpointOptions, EvaluationOptions, LoggingOptions, LoraOptions, Method, MethodOptions,
    ModelOptions, OptimizerOptions, ParallelOptions, PushOptions, Quantization, ScheduleOptions,
    SyntheticOptions, named_rewards, require_count, require_not_negative,
};
use crate::{Error, Result};

/// Everything about a training run.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct TrainConfig {
    /// How to train
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,

    /// The training data: files, globs, a folder, or `OWNER/NAME[/SUBSET][:SPLIT]` on the Hub; `-` is standard
    /// input. A JSON object with a `path` gives one dataset its own columns, limit or weight
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// Held-out data
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub eval_dataset: Vec<PathBuf>,

    /// Where the adapter, the checkpoints and the metrics go; a run that is there is resumed
    #[arg(long, value_name = "DIR", default_value = "runs/latest")]
    pub output_dir: PathBuf,

    /// Fixes the adapter's start, the order of the data, dropout and sampling
    #[arg(long, default_value_t = 42)]
    pub seed: u64,

    /// Fixes the order of the data and the rows of --eval-split [default: that of the adapter's split, else --seed]
    #[arg(long, value_name = "SEED")]
    pub data_seed: Option<u64>,

    /// Take the examples in a new random order each epoch
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    pub shuffle: bool,

    /// The examples in a batch: packs with --packing, pairs in DPO, completions in GRPO
    #[arg(long, alias = "batch-size", value_name = "EXAMPLES", default_value_t = 8)]
    pub per_device_train_batch_size: usize,

    /// The batches in one optimiser step
    #[arg(long, alias = "grad-acc", value_name = "BATCHES", default_value_t = 1)]
    pub gradient_accumulation_steps: usize,

    /// Keep only each layer's input and compute the rest again: slower, in far less memory
    /// [default: for as many layers as memory demands]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub gradient_checkpointing: Option<bool>,

    /// Keep those inputs in host memory. It implies --gradient-checkpointing
    #[arg(long, alias = "activation-offloading", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub offload_activations: bool,

    /// The weight of a mixture of experts' load-balancing loss [default: as in its config.json]
    #[arg(long, value_name = "WEIGHT")]
    pub router_aux_loss_coef: Option<f64>,

    /// Add noise to the embeddings in SFT (NEFTune); 5 to 15 is usual
    #[arg(long, value_name = "ALPHA")]
    pub neftune_noise_alpha: Option<f64>,

    /// A batch with more tokens goes through the model in pieces, which changes no update
    /// [default: as many as fit]
    #[arg(long, value_name = "TOKENS")]
    pub micro_batch_tokens: Option<usize>,

    /// The memory to plan for, such as 8GiB [default: what the device has free]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,

    /// Resume a run although a script of its rewards or tools was edited, as after mending a crash
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub allow_edited_reward: bool,

    /// Try the settings out: 20 short steps on a few rows, in `smoke` inside the output folder
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub smoke: bool,

    /// The model.
    #[command(flatten)]
    #[serde(flatten)]
    pub model: ModelOptions,

    /// How rows become examples.
    #[command(flatten, next_help_heading = "Data")]
    #[serde(flatten)]
    pub data: DataOptions,

    /// The adapter.
    #[command(flatten)]
    #[serde(flatten)]
    pub lora: LoraOptions,

    /// The run's length and learning rate.
    #[command(flatten)]
    #[serde(flatten)]
    pub schedule: ScheduleOptions,

    /// The optimiser.
    #[command(flatten)]
    #[serde(flatten)]
    pub optimizer: OptimizerOptions,

    /// Several devices.
    #[command(flatten)]
    #[serde(flatten)]
    pub parallel: ParallelOptions,

    /// Checkpoints.
    #[command(flatten)]
    #[serde(flatten)]
    pub checkpoints: CheckpointOptions,

    /// Evaluation along the way.
    #[command(flatten)]
    #[serde(flatten)]
    pub evaluation: EvaluationOptions,

    /// Metrics.
    #[command(flatten)]
    #[serde(flatten)]
    pub logging: LoggingOptions,

    /// The settings of the methods beyond SFT.
    #[command(flatten)]
    #[serde(flatten)]
    pub objective: MethodOptions,

    /// Making the data first.
    #[command(flatten, next_help_heading = "Synthetic data")]
    #[serde(flatten)]
    pub synthetic: SyntheticOptions,

    /// Uploading the result.
    #[command(flatten, next_help_heading = "Publishing")]
    #[serde(flatten)]
    pub publishing: PushOptions,
}

impl TrainConfig {
    /// Training `model`, a folder or a Hub name, by `method`, with the defaults.
    pub fn new(method: Method, model: impl Into<String>, dataset: impl Into<PathBuf>) -> Self {
        Self { method, model: ModelOptions::new(model), dataset: vec![dataset.into()], ..Self::default() }
    }

    /// The same, for supervised fine-tuning.
    pub fn sft(model: impl Into<String>, dataset: impl Into<PathBuf>) -> Self {
        Self::new(Method::Sft, model, dataset)
    }

    /// Sets how the frozen weights are held.
    pub fn with_quantization(mut self, quantization: Quantization) -> Self {
        self.model.quantization = Some(quantization);
        self
    }

    /// Sets the adapter.
    pub fn with_lora(self, lora: LoraConfig) -> Self {
        Self { lora: lora.into(), ..self }
    }

    /// Sets where the adapter and the metrics go.
    pub fn with_output_dir(self, output_dir: impl Into<PathBuf>) -> Self {
        Self { output_dir: output_dir.into(), ..self }
    }

    /// Refuses what is wrong whatever the method.
    pub(crate) fn validate_groups(&self, task: Task) -> Result<()> {
        self.lora.validate()?;
        self.schedule.validate(self.learning_rate())?;
        self.optimizer.validate()?;
        self.data.validate(task)?;
        self.checkpoints.validate()?;
        self.evaluation.validate()?;
        self.logging.validate()?;
        require_not_negative("neftune-noise-alpha", self.neftune_noise_alpha.unwrap_or(0.0))?;
        require_count("per-device-train-batch-size", self.per_device_train_batch_size)?;
        require_count("gradient-accumulation-steps", self.gradient_accumulation_steps)?;
        require_count("micro-batch-tokens", self.micro_batch_tokens.unwrap_or(1))?;
        if let Some(option) = self.option_that_recomputes().filter(|_| self.recomputes() == Some(false)) {
            return Err(Error::option(
                option,
                "needs recomputation; leave out --gradient-checkpointing false",
            ));
        }
        Ok(())
    }

    fn option_that_recomputes(&self) -> Option<&'static str> {
        let chunks = self.model.mlp_chunk_tokens.map(|_| "mlp-chunk-tokens");
        let shards = self.parallel.shards().then_some("shard-weights");
        chunks.or(self.offload_activations.then_some("offload-activations")).or(shards)
    }

    /// Whether all layers are computed again, or none. `None` leaves it to the memory that there is.
    pub(crate) fn recomputes(&self) -> Option<bool> {
        self.gradient_checkpointing.or(self.option_that_recomputes().map(|_| true))
    }

    /// The batches in one optimiser step, on all devices together.
    pub fn batches_per_step(&self) -> usize {
        self.gradient_accumulation_steps.saturating_mul(self.parallel.devices())
    }

    /// For a config whose method has filled in its default.
    pub(crate) fn learning_rate(&self) -> f64 {
        self.schedule.learning_rate.expect("the method has a default")
    }

    pub(crate) fn data_seed(&self) -> u64 {
        self.data_seed.unwrap_or(self.seed)
    }
}

/// Everything about an evaluation.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct EvalConfig {
    /// What to measure: the loss on answers, preferences on pairs, or rewards on prompts
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,

    /// The data
    #[arg(long, alias = "eval-dataset", value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// Answer the prompts too, and score the answers: exact, numeric, contains, f1, json, regex:PATTERN or judge[:MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub score: Vec<String>,

    /// Where --score lists the rows that fell short of full marks [default: runs/wrong_rows.jsonl]
    #[arg(long, value_name = "FILE")]
    pub wrong_rows: Option<PathBuf>,

    /// Fixes sampling
    #[arg(long, default_value_t = 42)]
    pub seed: u64,

    /// Fixes the rows of --eval-split [default: that of the adapter's split, else --seed]
    #[arg(long, value_name = "SEED")]
    pub data_seed: Option<u64>,

    /// The examples in one pass through the model
    #[arg(long, alias = "batch-size", value_name = "EXAMPLES", default_value_t = 8)]
    pub per_device_eval_batch_size: usize,

    /// The model.
    #[command(flatten)]
    #[serde(flatten)]
    pub model: ModelOptions,

    /// Several devices.
    #[command(flatten)]
    #[serde(flatten)]
    pub parallel: ParallelOptions,

    /// How rows become examples.
    #[command(flatten, next_help_heading = "Data")]
    #[serde(flatten)]
    pub data: DataOptions,

    /// The settings of the methods beyond SFT.
    #[command(flatten)]
    #[serde(flatten)]
    pub objective: MethodOptions,
}

impl EvalConfig {
    /// The loss of `model` on `dataset`, with the defaults.
    pub fn new(model: ModelOptions, dataset: impl Into<PathBuf>) -> Self {
        Self { model, dataset: vec![dataset.into()], ..Self::default() }
    }

    /// The run whose evaluation this would be, which is what a method reads its settings from.
    pub(crate) fn as_run(&self) -> TrainConfig {
        let Self { method, dataset, seed, data_seed, model, data, objective, .. } = self.clone();
        let mut run = TrainConfig {
            method,
            dataset,
            seed,
            data_seed,
            model,
            data,
            objective,
            ..TrainConfig::default()
        };
        run.evaluation.score.clone_from(&self.score);
        run
    }

    pub(crate) fn validate(&self, task: Task) -> Result<()> {
        self.data.validate(task)?;
        require_count("per-device-eval-batch-size", self.per_device_eval_batch_size)?;
        named_rewards("score", &self.score)?;
        if self.wrong_rows.is_some() && self.score.is_empty() {
            return Err(Error::option("wrong-rows", "needs --score"));
        }
        require_dataset(&self.dataset)
    }
}

pub(crate) fn require_dataset(paths: &[PathBuf]) -> Result<()> {
    if paths.is_empty() { Err(Error::option("dataset", "is needed; name a file of chats")) } else { Ok(()) }
}
