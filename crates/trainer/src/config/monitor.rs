//! What a run saves, evaluates and logs along the way. Only early stopping changes what it learns.

use std::path::PathBuf;

use clap::{ArgAction, Args, ValueEnum};
use serde::{Deserialize, Deserializer, Serialize};

use super::{require, require_count, require_not_negative};
use crate::{Error, Result};

/// When something is done. Unless it is `No`, it is done after the last step too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Strategy {
    #[value(alias = "false")]
    No,
    Steps,
    Epoch,
}

/// Where metrics go besides `metrics.jsonl`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ReportTo {
    #[default]
    None,
    Tensorboard,
    Mlflow,
    Wandb,
}

/// Checkpoints, and what becomes of a run that is already in the output folder.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Checkpoints")]
#[serde(default)]
#[non_exhaustive]
pub struct CheckpointOptions {
    /// When to save a checkpoint; a signal always saves one, and the end does unless this is no
    #[arg(long, value_enum, default_value_t = Strategy::Steps)]
    pub save_strategy: Strategy,

    /// The steps between checkpoints; below 1, a share of the run
    #[arg(long, value_name = "STEPS", default_value_t = 100.0)]
    pub save_steps: f64,

    /// The newest checkpoints to keep; the best one is kept too, and 0 keeps all
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    pub save_total_limit: usize,

    /// Move a run that is in the output folder aside, instead of resuming it
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub overwrite: bool,

    /// How often to go back to the last checkpoint after a fault that may pass
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    pub max_retries: usize,
}

/// Evaluation during training.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Evaluation")]
#[serde(default)]
#[non_exhaustive]
pub struct EvaluationOptions {
    /// When to evaluate held-out data [default: steps if --eval-steps is given, else epoch]
    #[arg(long, alias = "evaluation-strategy", value_enum)]
    pub eval_strategy: Option<Strategy>,

    /// The steps between evaluations; below 1, a share of the run [default: --logging-steps if that is given, else --save-steps]
    #[arg(long, value_name = "STEPS")]
    pub eval_steps: Option<f64>,

    /// Evaluate before the first step too
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t = true, default_missing_value = "true")]
    pub eval_on_start: bool,

    /// Answer the held-out prompts too, and score the answers: exact, numeric, contains, f1, json, regex:PATTERN or judge[:MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub score: Vec<String>,

    /// The examples in one pass through the model [default: as in training]
    #[arg(long, value_name = "EXAMPLES")]
    pub per_device_eval_batch_size: Option<usize>,

    /// End with the adapter that evaluated best, not the last one
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub load_best_model_at_end: bool,

    /// What best means, with or without its `eval_` [default: the first --score, else loss]
    #[arg(long, value_name = "NAME")]
    pub metric_for_best_model: Option<String>,

    /// Whether more of that is better [default: true, except for a loss or a perplexity]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub greater_is_better: Option<bool>,

    /// Stop after this many evaluations in a row that are no better than the best
    #[arg(long, value_name = "COUNT")]
    pub early_stopping_patience: Option<usize>,

    /// For early stopping, better means better by more than this
    #[arg(long, value_name = "MARGIN", default_value_t = 0.0)]
    pub early_stopping_threshold: f64,

    /// The prompts to answer before and after training [default: 3 with held-out data, else 0]
    #[arg(long, value_name = "COUNT")]
    pub sample_answers: Option<usize>,
}

/// Metrics.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Logging")]
#[serde(default)]
#[non_exhaustive]
pub struct LoggingOptions {
    /// The steps that each line of metrics.jsonl covers; below 1, a share of the run
    #[arg(long, value_name = "STEPS", default_value_t = 1.0)]
    pub logging_steps: f64,

    /// Where else metrics go. MLflow and W&B take their usual environment variables
    #[arg(long, value_enum, value_name = "TRACKER", num_args = 1.., value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_more")]
    pub report_to: Vec<ReportTo>,

    /// The run's name in MLflow and W&B [default: that of the output folder]
    #[arg(long, value_name = "NAME")]
    pub run_name: Option<String>,

    /// The folder for TensorBoard's files [default: `tensorboard` in the output folder]
    #[arg(long, value_name = "DIR")]
    pub logging_dir: Option<PathBuf>,
}

/// A [`Strategy`] in one run: every so many steps and at the end, or never.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Every(Option<u64>);

impl Every {
    pub fn new(strategy: Strategy, interval: f64, steps: u64, steps_per_epoch: u64) -> Self {
        Self(match strategy {
            Strategy::No => None,
            Strategy::Epoch => Some(steps_per_epoch),
            Strategy::Steps => {
                Some(if interval < 1.0 { (interval * steps as f64).ceil() } else { interval } as u64)
            }
        })
    }

    pub fn is_due(self, step: u64, is_last: bool) -> bool {
        self.0.is_some_and(|interval| is_last || step.is_multiple_of(interval))
    }
}

fn require_interval(option: &'static str, steps: f64) -> Result<()> {
    let is_allowed = steps > 0.0 && (steps < 1.0 || steps.fract() == 0.0);
    Ok(require(is_allowed, option, steps, "a number of steps, or a share below 1")?)
}

impl CheckpointOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        require_interval("save-steps", self.save_steps)
    }
}

/// Earlier releases stored one.
fn one_or_more<'de, D: Deserializer<'de>>(stored: D) -> Result<Vec<ReportTo>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        One(ReportTo),
        More(Vec<ReportTo>),
    }
    Ok(match Stored::deserialize(stored)? {
        Stored::One(one) => vec![one],
        Stored::More(more) => more,
    })
}

impl LoggingOptions {
    pub(crate) fn has_tracker(&self) -> bool {
        self.report_to.iter().any(|place| matches!(place, ReportTo::Mlflow | ReportTo::Wandb))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        require_interval("logging-steps", self.logging_steps)
    }
}

impl EvaluationOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        super::named_rewards("score", &self.score)?;
        require_interval("eval-steps", self.eval_steps.unwrap_or(1.0))?;
        require_count("per-device-eval-batch-size", self.per_device_eval_batch_size.unwrap_or(1))?;
        require_count("early-stopping-patience", self.early_stopping_patience.unwrap_or(1))?;
        Ok(require_not_negative("early-stopping-threshold", self.early_stopping_threshold)?)
    }

    /// The strategy for a run with or without held-out data. Options that need some are refused without.
    pub(crate) fn strategy(&self, has_data: bool) -> Result<Strategy> {
        let default = if self.eval_steps.is_some() { Strategy::Steps } else { Strategy::Epoch };
        let strategy = if has_data { self.eval_strategy.unwrap_or(default) } else { Strategy::No };
        let needs = [
            ("load-best-model-at-end", self.load_best_model_at_end),
            ("score", !self.score.is_empty()),
            ("early-stopping-patience", self.early_stopping_patience.is_some()),
            ("eval-strategy", self.eval_strategy.is_some_and(|asked| asked != Strategy::No)),
        ];
        match needs.into_iter().find(|(_, is_given)| *is_given && strategy == Strategy::No) {
            Some((option, _)) if has_data => {
                Err(Error::option(option, "needs evaluations; leave out --eval-strategy no"))
            }
            Some((option, _)) => {
                Err(Error::option(option, "needs held-out data; add --eval-dataset or --eval-split"))
            }
            None => Ok(strategy),
        }
    }

    /// The metric that ranks adapters, without its `eval_`.
    pub fn metric(&self) -> &str {
        let first_score = self.score.first().and_then(|names| names.split([',', ':']).next());
        let name = self.metric_for_best_model.as_deref().or(first_score).unwrap_or("loss");
        let name = name.strip_prefix("eval_").unwrap_or(name);
        name.strip_prefix("scores/").unwrap_or(name)
    }

    /// By how much `value` of that metric is better than `other`.
    pub fn gain(&self, value: f64, other: f64) -> f64 {
        let is_cost = self.metric().ends_with("loss") || self.metric() == "perplexity";
        if self.greater_is_better.unwrap_or(!is_cost) { value - other } else { other - value }
    }
}
