//! How an adapter's rows became tokens.

use std::path::{Path, PathBuf};

use chat_data::{ChatTokenizer, Columns, DataOptions, Dataset, LossOn, Message};
use chat_data::{SpecialTokens, Task, Truncation};
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::run_files::run_config;
use crate::stored::checksum;
use crate::{Result, TrainConfig};

/// The examples that are looked at to tell plain text from chats.
const SAMPLED_EXAMPLES: usize = 256;

/// Part of an adapter's record, which is uploaded with it. So it holds no row, and no path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowSettings {
    #[serde(rename = "method")]
    pub task: Task,
    /// Whether the examples were plain text, with no chat template.
    pub plain: bool,
    /// Whether they had a prompt before what was learnt, as raw text has not.
    #[serde(default)]
    pub prompted: bool,
    pub columns: Option<Columns>,
    #[serde(default)]
    ignore_columns: Vec<String>,
    max_length: usize,
    truncation: Truncation,
    loss_on: LossOn,
    split_turns: bool,
    default_rejected: Option<String>,
    #[serde(default)]
    pub legacy_rows: bool,
    pub split: Option<Split>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Split {
    pub size: f64,
    pub seed: u64,
    pub skip_invalid: bool,
    /// A hash of the files that were split.
    pub files: Option<String>,
}

pub(super) fn hash_of(files: &[PathBuf]) -> Result<String> {
    let checksums = files.iter().map(|file| checksum(file)).collect::<Result<String>>()?;
    Ok(format!("{:032x}", xxh3_128(checksums.as_bytes())))
}

/// Goes by the tokens, since a `text` column may hold chats that were templated beforehand.
fn is_plain(train: &Dataset, tokenizer: &ChatTokenizer) -> Result<bool> {
    const QUESTION: &str = "A-QUESTION";
    let prompt = tokenizer.prompt(&[Message::user(QUESTION)]).unwrap_or_default();
    let prompt = tokenizer.decode(&prompt, SpecialTokens::Keep)?;
    let after_question = prompt.rsplit_once(QUESTION).and_then(|(_, after)| after.split_whitespace().next());
    let Some(marker) = after_question else { return Ok(false) };
    for index in (0..train.len()).step_by(train.len().div_ceil(SAMPLED_EXAMPLES)) {
        let sequence = train.example(index).sequence;
        // Plain text ends with EOS, which may be that marker too.
        let tokens = match sequence.tokens() {
            [before @ .., last] if tokenizer.stop_tokens().contains(last) => before,
            all => all,
        };
        if tokenizer.decode(tokens, SpecialTokens::Keep)?.contains(marker) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl RowSettings {
    fn of_config(config: &TrainConfig, task: Task) -> Self {
        let (data, seed) = (&config.data, config.data_seed());
        Self {
            task,
            plain: false,
            prompted: false,
            columns: data.columns.clone(),
            ignore_columns: data.ignore_columns.clone(),
            max_length: data.max_length,
            truncation: data.truncation,
            loss_on: data.loss_on,
            split_turns: data.split_turns,
            default_rejected: data.default_rejected.clone(),
            legacy_rows: data.legacy_rows,
            split: data.eval_split.map(|size| Split {
                size,
                seed,
                skip_invalid: data.skip_invalid,
                files: None,
            }),
        }
    }

    pub fn of_run(
        config: &TrainConfig,
        task: Task,
        train: &Dataset,
        tokenizer: &ChatTokenizer,
    ) -> Result<Self> {
        let mut settings = Self { plain: is_plain(train, tokenizer)?, ..Self::of_config(config, task) };
        settings.prompted = train.example(0).sequence.prompt_len() > 1;
        if let Some(split) = &mut settings.split {
            split.files = Some(hash_of(&train.summary().files)?);
        }
        Ok(settings)
    }

    /// For an earlier adapter, whose record has none: those of the run that it lies in.
    pub fn of_run_around(adapter: &Path) -> Option<Self> {
        // The methods that there were then.
        const TASKS: [(&str, Task); 3] =
            [("sft", Task::Supervised), ("dpo", Task::Preference), ("grpo", Task::Prompts)];
        let config = run_config(adapter)?;
        let (_, task) = TASKS.into_iter().find(|(name, _)| json!(config.method) == *name)?;
        Some(Self::of_config(&config, task))
    }

    /// Fills in what does not depend on the files. `is_given` knows the options that were given their default.
    pub(super) fn fill(&self, options: &mut DataOptions, task: Task, is_given: impl Fn(&str) -> bool) {
        let (usual, is_same_task) = (DataOptions::default(), task == self.task);
        options.columns = options.columns.take().or(self.columns.clone());
        if options.ignore_columns.is_empty() {
            options.ignore_columns.clone_from(&self.ignore_columns);
        }
        let has_length = options.max_length != usual.max_length
            || is_given("max-length")
            || task == Task::Prompts && is_given("max-prompt-length");
        // A limit on prompts alone would cut the answers of another method.
        if !has_length && (is_same_task || self.max_length > usual.max_length) {
            options.max_length = self.max_length;
        }
        if !is_same_task {
            return;
        }
        if options.truncation == usual.truncation && !is_given("truncation") {
            options.truncation = self.truncation;
        }
        // Either of these two limits the other.
        let has_mask = (options.loss_on, options.split_turns) != (usual.loss_on, usual.split_turns);
        if !has_mask && !is_given("loss-on") {
            options.loss_on = self.loss_on;
        }
        if !has_mask && !is_given("split-turns") && options.loss_on == self.loss_on {
            options.split_turns = self.split_turns;
        }
        options.default_rejected = options.default_rejected.take().or(self.default_rejected.clone());
    }
}
