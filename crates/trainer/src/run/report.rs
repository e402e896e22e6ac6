//! What a finished run made.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Evaluation;

/// What a finished run made. It is `run_metrics.json` too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The adapter in PEFT's format, with the tokenizer.
    pub adapter_dir: PathBuf,
    /// The optimiser steps taken.
    pub steps: u64,
    /// The steps that there would have been without early stopping.
    pub planned_steps: u64,
    /// The step that the adapter is from.
    pub adapter_step: u64,
    /// The step that evaluated best.
    pub best_step: Option<u64>,
    /// The mean of all steps' losses.
    pub train_loss: f64,
    /// The tokens read.
    pub num_tokens: u64,
    /// The seconds from the first step to the last, without the time between one part and the next.
    pub elapsed_s: f64,
    /// The adapter's result on held-out data, if there was any.
    pub evaluation: Option<Evaluation>,
}
