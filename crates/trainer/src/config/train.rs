//! Whole runs.

use std::path::PathBuf;

use chat_data::{DataOptions, Task};
use clap::{ArgAction, Args, ValueEnum};
use lora::LoraConfig;
use serde::{Deserialize, Serialize};

use super::{LoraOptions, ModelOptions, OptimizerOptions, Quantization, ScheduleOptions, require_count};
use crate::{Error, Result};

/// What is learnt, and from what.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// Supervised fine-tuning: imitate the answers
    #[default]
    Sft,
}

impl Method {
    pub(crate) fn task(self) -> Task {
        match self {
            Self::Sft => Task::Supervised,
        }
    }
}

/// Everything about a training run.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct TrainConfig {
    /// How to train
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,

    /// The training data
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// Held-out data, which is evaluated when training ends
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub eval_dataset: Vec<PathBuf>,

    /// Where the adapter and the metrics go
    #[arg(long, value_name = "DIR", default_value = "runs/latest")]
    pub output_dir: PathBuf,

    /// Fixes the adapter's start, the order of the data and dropout
    #[arg(long, default_value_t = 42)]
    pub seed: u64,

    /// Take the examples in a new random order each epoch
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    pub shuffle: bool,

    /// The examples in one pass through the model
    #[arg(long, alias = "batch-size", value_name = "EXAMPLES", default_value_t = 8)]
    pub per_device_train_batch_size: usize,

    /// The same, in evaluation [default: as in training]
    #[arg(long, value_name = "EXAMPLES")]
    pub per_device_eval_batch_size: Option<usize>,

    /// The passes in one optimiser step
    #[arg(long, alias = "grad-acc", value_name = "PASSES", default_value_t = 1)]
    pub gradient_accumulation_steps: usize,

    /// Keep only each layer's input and compute the rest again: slower, in far less memory
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    pub gradient_checkpointing: bool,

    /// The steps that each line of metrics.jsonl covers
    #[arg(long, value_name = "STEPS", default_value_t = 1)]
    pub logging_steps: usize,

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
}

impl TrainConfig {
    /// Supervised fine-tuning of `model`, a folder or a Hub name, with the defaults.
    pub fn sft(model: impl Into<String>, dataset: impl Into<PathBuf>) -> Self {
        Self { model: ModelOptions::new(model), dataset: vec![dataset.into()], ..Self::default() }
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

    /// Refuses all that can be refused without reading a file.
    pub fn validate(&self) -> Result<()> {
        self.lora.validate()?;
        self.schedule.validate(self.learning_rate())?;
        self.optimizer.validate()?;
        self.data.validate(self.method.task())?;
        require_count("per-device-train-batch-size", self.per_device_train_batch_size)?;
        require_count("per-device-eval-batch-size", self.eval_batch_size())?;
        require_count("gradient-accumulation-steps", self.gradient_accumulation_steps)?;
        require_count("logging-steps", self.logging_steps)?;
        require_dataset(&self.dataset)
    }

    pub(crate) fn learning_rate(&self) -> f64 {
        self.schedule.learning_rate.unwrap_or(2e-4)
    }

    pub(crate) fn eval_batch_size(&self) -> usize {
        self.per_device_eval_batch_size.unwrap_or(self.per_device_train_batch_size)
    }
}

/// Everything about an evaluation.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct EvalConfig {
    /// Whose loss to measure
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,

    /// The data
    #[arg(long, alias = "eval-dataset", value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// Chooses the rows of --eval-split
    #[arg(long, default_value_t = 42)]
    pub seed: u64,

    /// The examples in one pass through the model
    #[arg(long, alias = "batch-size", value_name = "EXAMPLES", default_value_t = 8)]
    pub per_device_eval_batch_size: usize,

    /// The model.
    #[command(flatten)]
    #[serde(flatten)]
    pub model: ModelOptions,

    /// How rows become examples.
    #[command(flatten, next_help_heading = "Data")]
    #[serde(flatten)]
    pub data: DataOptions,
}

impl EvalConfig {
    /// The loss of `model` on `dataset`, with the defaults.
    pub fn new(model: ModelOptions, dataset: impl Into<PathBuf>) -> Self {
        Self { model, dataset: vec![dataset.into()], ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.data.validate(self.method.task())?;
        require_count("per-device-eval-batch-size", self.per_device_eval_batch_size)?;
        require_dataset(&self.dataset)
    }
}

fn require_dataset(paths: &[PathBuf]) -> Result<()> {
    if paths.is_empty() { Err(Error::option("dataset", "is needed; name a file of chats")) } else { Ok(()) }
}
