//! What to make, and how hard to try.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Result};

const MAX_TASK_BYTES: usize = 1 << 16;

/// The training method that records are for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A chat to imitate.
    #[default]
    Sft,
    /// A prompt, its answer, and a worse one.
    Dpo,
    /// A prompt and its reference answer.
    Grpo,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sft => "sft",
            Self::Dpo => "dpo",
            Self::Grpo => "grpo",
        }
    }
}

/// What to make, and how hard to try.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// What the trained model should do, in plain words.
    pub task: String,
    /// The records that the file should hold in the end.
    pub num_records: usize,
    /// The method that they are for.
    pub kind: Kind,
    /// Whether answers are `<reasoning>…</reasoning><answer>…</answer>`. For GRPO they always are.
    pub reasoning: bool,
    /// The lowest score that is kept, from 0 to 4.
    pub min_quality_score: u8,
    /// An instruction that shares at least this much of its wording with an earlier one is dropped.
    pub max_similarity: f64,
    /// The temperature of all that is written. The judge has a low one of its own.
    pub temperature: f32,
    /// The most tokens in a reply.
    pub max_tokens: usize,
    /// The most calls that are open at once.
    pub concurrency: usize,
    /// How often a call that failed is made again.
    pub retries: u32,
    /// The pause before the first retry. Each later one is twice as long, up to a minute.
    pub first_pause: Duration,
    /// The most calls in this run, retries included. Without it: 20, and for each missing record
    /// 10, or 16 for DPO.
    pub max_calls: Option<usize>,
    /// Each request's seed comes from this.
    pub seed: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            task: String::new(),
            num_records: 100,
            kind: Kind::Sft,
            reasoning: false,
            min_quality_score: 2,
            max_similarity: 0.8,
            temperature: 0.8,
            max_tokens: 2048,
            concurrency: 4,
            retries: 6,
            first_pause: Duration::from_secs(1),
            max_calls: None,
            seed: 42,
        }
    }
}

fn check_range<T: PartialOrd + Display>(
    option: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::option(option, format!("{value} is not allowed; it must be from {least} to {most}")))
}

impl Options {
    /// `num_records` chats for `task`, with the defaults.
    pub fn new(task: impl Into<String>, num_records: usize) -> Self {
        Self { task: task.into(), num_records, ..Self::default() }
    }

    /// Refuses values that make no sense.
    pub fn validate(&self) -> Result<()> {
        if self.task.trim().is_empty() {
            return Err(Error::option("task", "is needed; say in plain words what the model should do"));
        }
        if self.task.len() > MAX_TASK_BYTES {
            return Err(Error::option("task", "it is longer than 64 KiB; shorten it"));
        }
        check_range("num-records", self.num_records, 1..=1_000_000)?;
        check_range("min-quality-score", self.min_quality_score, 0..=4)?;
        check_range("max-similarity", self.max_similarity, 0.1..=1.0)?;
        check_range("teacher-temperature", self.temperature, 0.0..=2.0)?;
        check_range("teacher-max-tokens", self.max_tokens, 1..=1 << 18)?;
        check_range("teacher-concurrency", self.concurrency, 1..=256)?;
        check_range("teacher-retries", self.retries, 0..=100)?;
        check_range("max-calls", self.max_calls.unwrap_or(1), 1..=1_000_000_000)
    }

    /// A file name that is the same for all runs whose records can be mixed.
    pub fn file_name(&self) -> PathBuf {
        format!("synthetic-{}-{}.jsonl", self.kind.name(), &self.task_hash()[..8]).into()
    }

    /// The system turn that each record opens with, and which a model trained on them needs too.
    pub fn system_prompt(&self) -> Option<&'static str> {
        self.has_reasoning().then_some("Reply as <reasoning>...</reasoning><answer>...</answer>")
    }

    pub(crate) fn has_reasoning(&self) -> bool {
        self.reasoning || self.kind == Kind::Grpo
    }

    /// Tells whether two records can stand in one file.
    pub(crate) fn task_hash(&self) -> String {
        let identity = format!("{} {} {}", self.kind.name(), self.has_reasoning(), self.task.trim());
        format!("{:016x}", xxh3_64(identity.as_bytes()))
    }

    pub(crate) fn call_limit(&self, missing: usize) -> usize {
        self.max_calls.unwrap_or(20 + missing * if self.kind == Kind::Dpo { 16 } else { 10 })
    }
}
