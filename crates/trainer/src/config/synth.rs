//! The settings of `synth`, and those that `train` shares with it.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use serde::{Deserialize, Serialize};
use synth::Address;

use super::{Method, ModelOptions};

fn defaults() -> synth::Options {
    synth::Options::default()
}

/// The task, and the teacher that writes records for it.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct TeacherOptions {
    /// What the trained model should do, in plain words
    #[arg(long, value_name = "TEXT")]
    pub task: Option<String>,

    /// Put each answer's reasoning before it, each in its tags, as is always done for GRPO
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub reasoning: bool,

    /// The lowest score from the judge that is kept, from 0 to 4
    #[arg(long, value_name = "SCORE", default_value_t = defaults().min_quality_score)]
    pub min_quality_score: u8,

    /// Drop an instruction that shares this much of its wording with an earlier one
    #[arg(long, value_name = "SHARE", default_value_t = defaults().max_similarity)]
    pub max_similarity: f64,

    /// The base URL of an OpenAI-compatible API; without it, temper runs the teacher itself
    #[arg(long, value_name = "URL")]
    pub teacher_url: Option<Address>,

    /// Another model to score the answers, found in the same way [default: the teacher]
    #[arg(long, value_name = "NAME")]
    pub judge_model: Option<String>,

    /// The environment variable that holds the API key [default: TEACHER_API_KEY, if it is set]
    #[arg(long, value_name = "VARIABLE")]
    pub teacher_key_env: Option<String>,

    /// The temperature that the teacher writes at
    #[arg(long, value_name = "TEMPERATURE", default_value_t = defaults().temperature)]
    pub teacher_temperature: f32,

    /// The most tokens in a reply, its thinking included
    #[arg(long, value_name = "TOKENS", default_value_t = defaults().max_tokens)]
    pub teacher_max_tokens: usize,

    /// The most calls that are open at once, or that a local teacher answers together
    #[arg(long, value_name = "CALLS", default_value_t = defaults().concurrency)]
    pub teacher_concurrency: usize,

    /// How long a call to --teacher-url may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0)]
    pub teacher_timeout: f64,

    /// How often a failed call to --teacher-url is made again
    #[arg(long, value_name = "TIMES", default_value_t = defaults().retries)]
    pub teacher_retries: u32,

    /// The most calls in this run, retries included [default: 20, and 10 for each missing record, or 16 for DPO]
    #[arg(long, value_name = "CALLS")]
    pub max_calls: Option<usize>,
}

/// Everything about making a dataset.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct SynthConfig {
    /// The method that the records are for
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,

    /// The records that the file should hold in the end
    #[arg(long, alias = "num-synthetic", value_name = "RECORDS", default_value_t = defaults().num_records)]
    pub num_records: usize,

    /// The JSONL file; one from an earlier run is added to [default: synthetic-METHOD-HASH.jsonl]
    #[arg(long, short, alias = "synthetic-path", value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// The teacher: its name at --teacher-url, or else a folder or a Hub name
    #[arg(long, value_name = "NAME")]
    pub teacher_model: Option<String>,

    /// Fixes the teacher's draws, as far as it allows
    #[arg(long, default_value_t = defaults().seed)]
    pub seed: u64,

    /// The task and the teacher.
    #[command(flatten)]
    #[serde(flatten)]
    pub teacher: TeacherOptions,

    /// How a local teacher is loaded. Its `model` is another way to name the teacher.
    #[command(flatten)]
    #[serde(flatten)]
    pub model: ModelOptions,
}

/// Making the data before training on it.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct SyntheticOptions {
    /// Have a teacher write records for --task, and train on them and on any --dataset
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub use_agentic: bool,

    /// The records to train on
    #[arg(long, alias = "num-records", value_name = "RECORDS", default_value_t = defaults().num_records)]
    pub num_synthetic: usize,

    /// Their JSONL file; only those that it lacks are made [default: synthetic-METHOD-HASH.jsonl]
    #[arg(long, value_name = "FILE")]
    pub synthetic_path: Option<PathBuf>,

    /// The task and the teacher.
    #[command(flatten)]
    #[serde(flatten)]
    pub teacher: TeacherOptions,
}

impl SynthConfig {
    /// `num_records` chats for `task` in the file `output`, with the defaults. It still needs a teacher.
    pub fn new(task: impl Into<String>, num_records: usize, output: impl Into<PathBuf>) -> Self {
        let teacher = TeacherOptions { task: Some(task.into()), ..TeacherOptions::default() };
        Self { num_records, output: Some(output.into()), teacher, ..Self::default() }
    }

    /// Sets the teacher: its name at the endpoint if there is one, or else a folder or a Hub name.
    pub fn with_teacher(mut self, model: impl Into<String>) -> Self {
        self.teacher_model = Some(model.into());
        self
    }

    /// Sets the base URL of an OpenAI-compatible API.
    pub fn with_endpoint(mut self, url: impl Into<String>) -> Self {
        self.teacher.teacher_url = Some(url.into().into());
        self
    }
}
