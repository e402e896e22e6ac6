//! What a run says as it goes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::evaluation::Evaluation;
use crate::text::grouped;

/// Where [`Event`]s go.
pub type Events<'a> = &'a mut dyn FnMut(Event);

/// Something that happened. Its `Display` is a line for a person to read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// A choice that was made, or a fact worth knowing.
    Notice(String),
    /// Something that may not be what the user meant.
    Warning(String),
    /// Part of a wait is over. The last one of a phase has `done == total`.
    Progress {
        /// What is being waited for.
        phase: Phase,
        /// In the phase's own unit.
        done: u64,
        /// In the same unit.
        total: u64,
    },
    /// All is loaded and checked, and the first step is next.
    Started(RunPlan),
    /// An optimiser step is done.
    Step(StepLog),
    /// The held-out data was evaluated.
    Evaluated(Evaluation),
    /// The model answered a sample prompt, before the first step or after the last.
    Sample {
        /// The steps done.
        step: u64,
        /// The prompt's last user turn, or all of it without special tokens if it has no turns.
        prompt: String,
        /// The start of its likeliest answer.
        answer: String,
    },
    /// A checkpoint is in this folder.
    Checkpoint(PathBuf),
    /// The adapter is in this folder.
    Saved(PathBuf),
    /// A server is ready, with this as its clients' base URL.
    Listening(String),
}

/// A wait.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Phase {
    /// Downloading this file, in bytes.
    Downloading(String),
    /// Tokenising, in bytes.
    Tokenizing,
    /// Loading and quantising weights, in tensors.
    Loading,
    /// Evaluating, in batches.
    Evaluating,
    /// Answering held-out prompts for a score, in prompts.
    Scoring,
    /// Making synthetic data, in records.
    Synthesizing,
    /// Trying ways to round a model, in layers.
    Measuring,
    /// Writing a model, in tensors.
    Exporting,
    /// Uploading this file, in bytes.
    Uploading(String),
}

/// What a run is about to do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunPlan {
    /// The optimiser steps in all.
    pub steps: u64,
    /// The steps that an earlier part of the run has done.
    pub resumed_at: u64,
    /// The steps in one pass over the data.
    pub steps_per_epoch: u64,
    /// The adapter's parameters.
    pub trainable_parameters: usize,
    /// The model's own parameters.
    pub frozen_parameters: usize,
    /// The main settings, each with a heading, as they were resolved.
    pub settings: Vec<(String, String)>,
}

/// One optimiser step, under the names of `metrics.jsonl`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepLog {
    /// Counted from 1.
    pub step: u64,
    /// The loss before the update.
    pub loss: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The rate that the update used.
    pub learning_rate: f64,
    /// The passes over the data so far.
    pub epoch: f64,
    /// The tokens read so far, prompts included.
    pub num_tokens: u64,
    /// The seconds since the first step began.
    pub elapsed_s: f64,
    /// This step's speed.
    pub tokens_per_s: f64,
    /// The memory in use on the device, where that is known.
    pub memory_bytes: Option<u64>,
    /// The method's own metrics, under TRL's names.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl From<engine::Event> for Event {
    fn from(event: engine::Event) -> Self {
        match event {
            engine::Event::Notice(text) => Self::Notice(text),
            engine::Event::Warning(text) => Self::Warning(text),
            engine::Event::Loading { done, total } => {
                Self::Progress { phase: Phase::Loading, done: done as u64, total: total as u64 }
            }
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Downloading(file) => write!(formatter, "downloading {file}"),
            Self::Tokenizing => formatter.write_str("tokenising"),
            Self::Loading => formatter.write_str("loading weights"),
            Self::Evaluating => formatter.write_str("evaluating"),
            Self::Scoring => formatter.write_str("scoring"),
            Self::Measuring => formatter.write_str("measuring"),
            Self::Synthesizing => formatter.write_str("making records"),
            Self::Exporting => formatter.write_str("exporting"),
            Self::Uploading(file) => write!(formatter, "uploading {file}"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Notice(text) => formatter.write_str(text),
            Self::Warning(text) => write!(formatter, "warning: {text}"),
            Self::Progress { phase, done, total } => write!(formatter, "{phase}: {done}/{total}"),
            Self::Started(plan) => {
                plan.settings
                    .iter()
                    .try_for_each(|(heading, text)| writeln!(formatter, "{heading}: {text}"))?;
                let (own, all) =
                    (plan.trainable_parameters, plan.trainable_parameters + plan.frozen_parameters);
                let share = 100.0 * own as f64 / all as f64;
                write!(
                    formatter,
                    "trainable parameters: {} of {} ({share:.2}%)",
                    grouped(own as u64),
                    grouped(all as u64)
                )
            }
            Self::Step(log) => {
                let StepLog { step, loss, grad_norm, learning_rate, tokens_per_s, .. } = log;
                write!(
                    formatter,
                    "step {step}: loss {loss:.4}, gradient norm {grad_norm:.3}, rate {learning_rate:.2e}, {tokens_per_s:.0} tokens/s"
                )
            }
            Self::Evaluated(evaluation) => write!(formatter, "held out: {evaluation}"),
            Self::Sample { step, prompt, answer } => {
                let words: Vec<&str> = prompt.split_whitespace().collect();
                let ending = words[words.len().saturating_sub(12)..].join(" ");
                write!(formatter, "at step {step}, \"... {ending}\" gets {answer:?}")
            }
            Self::Checkpoint(folder) => write!(formatter, "saved {}", folder.display()),
            Self::Saved(folder) => write!(formatter, "saved the adapter in {}", folder.display()),
            Self::Listening(url) => write!(formatter, "listening on {url}"),
        }
    }
}
