//! A look at the data.

use std::path::PathBuf;

use chat_data::{DataOptions, Task};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::ModelOptions;

/// The data of a run, without the run.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct DataConfig {
    /// The method that the examples are for
    #[arg(long, value_enum, default_value_t)]
    pub method: Task,

    /// The training data: files, globs, a folder, or `OWNER/NAME[/SUBSET][:SPLIT]` on the Hub
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// Held-out data
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub eval_dataset: Vec<PathBuf>,

    /// Chooses the rows of --eval-split
    #[arg(long, default_value_t = 42)]
    pub seed: u64,

    /// The model, of which only the tokenizer and the chat template are read.
    #[command(flatten)]
    #[serde(flatten)]
    pub model: ModelOptions,

    /// How rows become examples.
    #[command(flatten, next_help_heading = "Data")]
    #[serde(flatten)]
    pub data: DataOptions,
}

impl DataConfig {
    /// `dataset` as `model` sees it in supervised fine-tuning, with the defaults.
    pub fn new(model: ModelOptions, dataset: impl Into<PathBuf>) -> Self {
        Self { model, dataset: vec![dataset.into()], ..Self::default() }
    }
}
