//! The settings. With the `clap` feature they are command-line flags too, and these comments their help.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::encoding::encoding;
use crate::{Columns, DataError, Result};

const DEFAULT_MAX_LENGTH: usize = 2048;

/// Which chat template to use, and what to tell it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
#[serde(default)]
#[non_exhaustive]
pub struct TemplateOptions {
    /// A Jinja file or text to use in place of the model's chat template, or `chatml`
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE|chatml"))]
    pub chat_template: Option<String>,

    /// The template's `enable_thinking`, which is undefined unless given
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true"))]
    pub enable_thinking: Option<bool>,

    /// More variables for the template, as a JSON object
    #[cfg_attr(feature = "clap", arg(long, value_name = "JSON", value_parser = json_object))]
    pub chat_template_kwargs: Option<Map<String, Value>>,

    /// The time for a template that prints the date, as in 2026-01-31T09:00:00Z [default: now, or the run's start]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME"))]
    pub template_time: Option<String>,
}

impl TemplateOptions {
    /// These options, with the unset ones taken from `recorded`.
    #[must_use]
    pub fn or(self, recorded: Self) -> Self {
        Self {
            chat_template: self.chat_template.or(recorded.chat_template),
            enable_thinking: self.enable_thinking.or(recorded.enable_thinking),
            chat_template_kwargs: self.chat_template_kwargs.or(recorded.chat_template_kwargs),
            template_time: self.template_time.or(recorded.template_time),
        }
    }
}

#[cfg(feature = "clap")]
fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!(r#"{error}; write an object such as '{{"name": "value"}}'"#))
}

/// How rows become examples, and examples batches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
#[serde(default)]
#[non_exhaustive]
pub struct DataOptions {
    /// The most tokens in an example, and in a pack
    #[cfg_attr(feature = "clap", arg(long, value_name = "TOKENS", default_value_t = DEFAULT_MAX_LENGTH))]
    pub max_length: usize,

    /// What becomes of a longer row; raw text is always split into chunks
    #[cfg_attr(feature = "clap", arg(long, value_enum, default_value_t))]
    pub truncation: Truncation,

    /// The tokens to learn from
    #[cfg_attr(feature = "clap", arg(long, value_enum, default_value_t))]
    pub loss_on: LossOn,

    /// Make one example of each assistant turn, for templates that drop earlier turns' reasoning
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", action = clap::ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(num_args = 0..=1, default_value_t, default_missing_value = "true"))]
    pub split_turns: bool,

    /// Group examples into packs of up to --max-length tokens; a batch then counts packs
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", action = clap::ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(num_args = 0..=1, default_value_t, default_missing_value = "true"))]
    pub packing: bool,

    /// Leave out an epoch's last training batch if it is not full
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", action = clap::ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(num_args = 0..=1, default_value_t, default_missing_value = "true"))]
    pub dataloader_drop_last: bool,

    /// The subset of a dataset on the Hub or in a folder, or the sheet of a workbook
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub dataset_config: Option<String>,

    /// The split to train on, perhaps with a slice such as `train[:10%]` [default: train]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SPLIT"))]
    pub dataset_train_split: Option<String>,

    /// The split of the same dataset to evaluate on
    #[cfg_attr(feature = "clap", arg(long, value_name = "SPLIT"))]
    pub dataset_test_split: Option<String>,

    /// The encoding of text files that are not UTF-8, such as `windows-1252`
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub encoding: Option<String>,

    /// The columns to read, or templates of them: `question={title}: {body},answer=reply`
    #[cfg_attr(feature = "clap", arg(long, value_name = "FIELD=COLUMN,..."))]
    pub columns: Option<Columns>,

    /// Columns and keys of turns to leave unread; `*` is all that would stop the run for holding text
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ','))]
    pub ignore_columns: Vec<String>,

    /// A system turn for every chat that has none
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub system_prompt: Option<String>,

    /// The rejected answer of every preference row that has none
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub default_rejected: Option<String>,

    /// Count and list bad rows instead of stopping at the first
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", action = clap::ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(num_args = 0..=1, default_value_t, default_missing_value = "true"))]
    pub skip_invalid: bool,

    /// Use only the first training rows; several datasets share the limit in proportion
    #[cfg_attr(feature = "clap", arg(long, value_name = "ROWS"))]
    pub train_limit: Option<usize>,

    /// Use only the first evaluation rows
    #[cfg_attr(feature = "clap", arg(long, value_name = "ROWS"))]
    pub eval_limit: Option<usize>,

    /// Hold out rows for evaluation, chosen by the seed: a share below 1, or a number of rows. Rows with one
    /// prompt stay together
    #[cfg_attr(feature = "clap", arg(long, value_name = "SHARE|ROWS"))]
    pub eval_split: Option<f64>,

    /// Split and cut rows as runs did before this option. Resuming or evaluating such a run sets it
    #[cfg_attr(feature = "clap", arg(long, value_name = "BOOL", action = clap::ArgAction::Set))]
    #[cfg_attr(feature = "clap", arg(num_args = 0..=1, default_value_t, default_missing_value = "true"))]
    pub legacy_rows: bool,

    /// Where tokenised datasets are kept; by default `temper/data` in the user's cache folder
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIR"))]
    pub dataset_cache_dir: Option<PathBuf>,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self {
            max_length: DEFAULT_MAX_LENGTH,
            truncation: Truncation::default(),
            loss_on: LossOn::default(),
            split_turns: false,
            packing: false,
            dataloader_drop_last: false,
            dataset_config: None,
            dataset_train_split: None,
            dataset_test_split: None,
            encoding: None,
            columns: None,
            ignore_columns: Vec::new(),
            system_prompt: None,
            default_rejected: None,
            skip_invalid: false,
            train_limit: None,
            eval_limit: None,
            eval_split: None,
            legacy_rows: false,
            dataset_cache_dir: None,
        }
    }
}

impl DataOptions {
    /// These options for [`Task::Prompts`]: the same rows, without what applies only to their answers.
    #[must_use]
    pub fn for_prompts(&self) -> Self {
        let Self { loss_on, split_turns, packing, default_rejected, .. } = Self::default();
        Self { loss_on, split_turns, packing, default_rejected, ..self.clone() }
    }

    /// Refuses values that make no sense for `task`, before any file is read.
    pub fn validate(&self, task: Task) -> Result<()> {
        encoding(self.encoding.as_deref())?;
        let bad_split = |split: f64| !(split > 0.0 && (split < 1.0 || split.fract() == 0.0));
        let sft = matches!(task, Task::Supervised | Task::AnswersOrPrompts);
        let default_loss = self.loss_on == LossOn::Assistant;
        let only_sft = "applies only to supervised fine-tuning and distillation; leave it out";
        let no_rows = "must be at least 1; leave it out to use every row";
        let faults = [
            (self.max_length < 2, "max-length", "must be at least 2: a token, and one to predict"),
            (self.train_limit == Some(0), "train-limit", no_rows),
            (self.eval_limit == Some(0), "eval-limit", no_rows),
            (
                self.eval_split.is_some_and(bad_split),
                "eval-split",
                "give a share such as 0.1, or a number of rows",
            ),
            (self.split_turns && !default_loss, "split-turns", "needs --loss-on assistant"),
            (self.split_turns && !sft, "split-turns", only_sft),
            (self.packing && !sft, "packing", only_sft),
            (self.loss_on == LossOn::All && !sft, "loss-on", only_sft),
            (
                self.default_rejected.is_some() && !matches!(task, Task::Preference | Task::Labelled),
                "default-rejected",
                "applies only to preference pairs; add --method dpo or leave it out",
            ),
        ];
        match faults.into_iter().find(|fault| fault.0) {
            Some((_, option, cause)) => Err(DataError::Option { option, cause: cause.into() }),
            None => Ok(()),
        }
    }
}

/// What the examples are for, which decides what is taken from a row. Options name each by its method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Task {
    /// Sequences to imitate
    #[default]
    #[cfg_attr(feature = "clap", value(name = "sft"))]
    #[serde(rename = "sft")]
    Supervised,
    /// A chosen and a rejected answer to one prompt
    #[cfg_attr(feature = "clap", value(name = "dpo"))]
    #[serde(rename = "dpo")]
    Preference,
    /// Prompts to sample from, with the row's other columns for the rewards
    #[cfg_attr(feature = "clap", value(name = "grpo"))]
    #[serde(rename = "grpo")]
    Prompts,
    /// Answers that are each labelled desirable or not; a pair gives one of each
    #[cfg_attr(feature = "clap", value(name = "kto"))]
    #[serde(rename = "kto")]
    Labelled,
    /// Sequences to imitate, and the bare prompts of rows that have no answer
    #[cfg_attr(feature = "clap", value(name = "distill"))]
    #[serde(rename = "distill")]
    AnswersOrPrompts,
}

/// The tokens to learn from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LossOn {
    /// Every assistant turn, or the completion
    #[default]
    Assistant,
    /// The last assistant turn
    #[cfg_attr(feature = "clap", value(alias = "last_assistant"))]
    #[serde(alias = "last_assistant")]
    LastAssistant,
    /// Prompts too
    All,
    /// The completion of a row that has one, and all of a chat: TRL's default
    Completion,
}

/// What becomes of a row that is longer than [`DataOptions::max_length`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Truncation {
    /// Cut off its end, but stop if most rows would lose theirs
    #[default]
    Auto,
    /// Cut off its end
    Right,
    /// Cut off its start
    Left,
    /// Leave it out
    Drop,
    /// Stop with an error
    Error,
}
