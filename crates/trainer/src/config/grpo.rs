//! The settings of GRPO, of its rewards and of its tools. What they mean is in `methods`.

use std::path::PathBuf;

use clap::{ArgAction, Args, ValueEnum};
use objectives::rewards::BuiltIn;
use serde::{Deserialize, Serialize};
use synth::Address;

use super::{require, require_count};
use crate::{Error, Result};

/// What a reward's distance from its group's mean is divided by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScaleRewards {
    /// Its group's standard deviation
    #[default]
    #[value(alias = "true")]
    Group,
    /// That of the whole step
    Batch,
    /// Nothing
    #[value(alias = "false")]
    None,
}

/// What has a probability ratio of its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RatioLevel {
    #[default]
    Token,
    Sequence,
}

/// GRPO's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "GRPO")]
#[serde(default)]
#[non_exhaustive]
pub struct GrpoOptions {
    /// numeric, exact, contains, f1, regex:PATTERN, format, tag_count, json, length, combined or judge[:MODEL]
    /// [default: combined, unless another reward is given]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub reward: Vec<String>,

    /// A program that scores completions, through JSON lines on its standard input and output
    #[arg(long, value_name = "COMMAND")]
    pub reward_command: Vec<String>,

    /// Reward functions as TRL calls them: FILE.py, FILE.py:NAME, module.NAME, or a name in trl.rewards
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    pub reward_funcs: Vec<String>,

    /// A weight for each --reward, then for each --reward-command, then for each function [default: 1 each]
    #[arg(long, value_name = "WEIGHT", num_args = 1.., value_delimiter = ',')]
    pub reward_weights: Vec<f64>,

    /// How long a reward command or function may take over one group, or a judge over one answer
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0)]
    pub reward_timeout: f64,

    /// The base URL of the OpenAI-compatible API that the `judge` reward or score asks
    #[arg(long, value_name = "URL")]
    pub judge_url: Option<Address>,

    /// What the judge holds an answer to [default: that it is right, complete and clear]
    #[arg(long, value_name = "TEXT")]
    pub judge_rubric: Option<String>,

    /// The environment variable that holds the judge's API key [default: JUDGE_API_KEY, if it is set]
    #[arg(long, value_name = "VARIABLE")]
    pub judge_key_env: Option<String>,

    /// The most calls to the judge that are open at once
    #[arg(long, value_name = "CALLS", default_value_t = 8)]
    pub judge_concurrency: usize,

    /// Python functions that the model may call: FILE.py, FILE.py:NAME or module.NAME
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    pub tools: Vec<String>,

    /// A Python class that gives each completion its tools and their state, as TRL's environment_factory does
    #[arg(long, alias = "environment-factory", value_name = "FILE.py:CLASS")]
    pub environment: Option<String>,

    /// The most turns of a completion whose calls are run [default: as many as --max-completion-length holds]
    #[arg(long, value_name = "TURNS")]
    pub max_tool_calling_iterations: Option<usize>,

    /// How long a tool may take before the model is told that it failed
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
    pub tool_timeout: f64,

    /// A tool's output is cut off after this many characters
    #[arg(long, value_name = "CHARACTERS", default_value_t = 4000)]
    pub max_tool_output: usize,

    /// The Python that runs reward functions, tools, environments and the W&B client [default: python3, on the PATH]
    #[arg(long, value_name = "PROGRAM")]
    pub python: Option<PathBuf>,

    /// The completions of each prompt: a group
    #[arg(long, value_name = "COUNT", default_value_t = 8)]
    pub num_generations: usize,

    /// A row with a longer prompt is left out [default: --max-length]
    #[arg(long, value_name = "TOKENS")]
    pub max_prompt_length: Option<usize>,

    /// The updates that each set of completions is used for
    #[arg(long, value_name = "UPDATES", default_value_t = 1)]
    pub num_iterations: usize,

    /// How far a probability ratio may fall below 1 before it is clipped
    #[arg(long, default_value_t = 0.2)]
    pub epsilon: f64,

    /// How far it may rise above 1 [default: --epsilon]
    #[arg(long, value_name = "EPSILON")]
    pub epsilon_high: Option<f64>,

    /// What a reward's distance from its group's mean is divided by
    #[arg(long, value_enum, default_value_t)]
    pub scale_rewards: ScaleRewards,

    /// With --loss-type rloo, scale a step's advantages to a standard deviation of 1
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub normalize_advantages: bool,

    /// What has a probability ratio of its own
    #[arg(long, value_enum, default_value_t)]
    pub importance_sampling_level: RatioLevel,

    /// Leave completions that were cut off out of the loss
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub mask_truncated_completions: bool,
}

impl GrpoOptions {
    /// The flags that only a judge reads.
    pub(crate) const OF_JUDGE: [&'static str; 4] =
        ["judge-url", "judge-rubric", "judge-key-env", "judge-concurrency"];

    pub(crate) fn has_tools(&self) -> bool {
        !self.tools.is_empty() || self.environment.is_some()
    }

    pub(crate) fn needs_python(&self) -> bool {
        self.has_tools() || !self.reward_funcs.is_empty()
    }

    /// Refuses limits on rewards and tools that make no sense.
    pub(crate) fn validate_limits(&self) -> Result<()> {
        for (option, seconds) in
            [("reward-timeout", self.reward_timeout), ("tool-timeout", self.tool_timeout)]
        {
            require(seconds > 0.0 && seconds <= 1e7, option, seconds, "a positive number of seconds")?;
        }
        require_count("judge-concurrency", self.judge_concurrency)?;
        Ok(require_count("max-tool-output", self.max_tool_output)?)
    }
}

/// A value of `--reward` or of `--score`.
pub(crate) enum NamedReward {
    BuiltIn(BuiltIn),
    /// With its name at the endpoint.
    Judge(Option<String>),
}

/// The rewards that `words`, the values of `option`, name.
pub(crate) fn named_rewards(option: &'static str, words: &[String]) -> Result<Vec<NamedReward>> {
    // A pattern may have commas of its own.
    let names = words
        .iter()
        .flat_map(|word| word.splitn(if word.starts_with("regex:") { 1 } else { usize::MAX }, ','));
    let reward = |name: &str| match name.strip_prefix("judge:") {
        None if name != "judge" => name.parse().map(NamedReward::BuiltIn).map_err(|cause| {
            let others = if name.starts_with("regex:") { "" } else { ", and judge[:MODEL]" };
            Error::option(option, format!("{cause}{others}"))
        }),
        model => Ok(NamedReward::Judge(model.map(String::from))),
    };
    names.map(reward).collect()
}

pub(crate) fn has_judge(words: &[String]) -> bool {
    named_rewards("reward", words).is_ok_and(|all| all.iter().any(|one| matches!(one, NamedReward::Judge(_))))
}
