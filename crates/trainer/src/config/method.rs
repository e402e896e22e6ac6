//! The three methods, and the settings of DPO and GRPO.

use chat_data::Task;
use clap::{ArgAction, Args, ValueEnum};
use objectives::rewards::BuiltIn;
use objectives::{Dpo, DpoLoss, Grpo, GrpoLoss, RewardScale};
use serde::{Deserialize, Serialize};

use super::{Sampling, changed_options, require, require_count, require_not_negative, spelling};
use crate::{Error, Result};

const DPO_BETA: f64 = 0.1;

/// What is learnt, and from what.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// Supervised fine-tuning: imitate the answers
    #[default]
    Sft,
    /// Direct preference optimisation: prefer each pair's chosen answer
    Dpo,
    /// Group relative policy optimisation: sample answers, and prefer those with higher rewards
    Grpo,
}

/// The losses of DPO and of GRPO, as TRL defines them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LossType {
    Sigmoid,
    Ipo,
    Hinge,
    Robust,
    ApoZero,
    Dapo,
    Grpo,
    DrGrpo,
    Bnpo,
}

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

/// The settings of the methods beyond SFT.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "DPO and GRPO")]
#[serde(default)]
#[non_exhaustive]
pub struct MethodOptions {
    /// How strongly the policy is held to the reference [default: 0.1 for DPO, 0 for GRPO]
    #[arg(long)]
    pub beta: Option<f64>,

    /// The loss [default: sigmoid for DPO, dapo for GRPO]
    #[arg(long, value_enum)]
    pub loss_type: Option<LossType>,

    /// DPO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub dpo: DpoOptions,

    /// GRPO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub grpo: GrpoOptions,

    /// How GRPO draws its completions.
    #[command(flatten)]
    #[serde(flatten)]
    pub sampling: Sampling,
}

/// DPO's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "DPO")]
#[serde(default)]
#[non_exhaustive]
pub struct DpoOptions {
    /// The share of pairs taken to be labelled wrongly, for the sigmoid and robust losses
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub label_smoothing: f64,

    /// The weight of a cross-entropy term on the chosen answers
    #[arg(long, alias = "rpo-alpha", value_name = "WEIGHT", default_value_t = 0.0)]
    pub sft_weight: f64,
}

/// GRPO's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "GRPO")]
#[serde(default)]
#[non_exhaustive]
pub struct GrpoOptions {
    /// numeric, exact, contains, f1, regex:PATTERN, format, tag_count, json, length or combined
    /// [default: combined, unless another reward is given]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub reward: Vec<String>,

    /// A program that scores completions, through JSON lines on its standard input and output
    #[arg(long, value_name = "COMMAND")]
    pub reward_command: Vec<String>,

    /// A weight for each --reward, and then for each --reward-command [default: 1 each]
    #[arg(long, value_name = "WEIGHT", num_args = 1.., value_delimiter = ',')]
    pub reward_weights: Vec<f64>,

    /// How long a reward command may take over one batch
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0)]
    pub reward_timeout: f64,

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

    /// What has a probability ratio of its own
    #[arg(long, value_enum, default_value_t)]
    pub importance_sampling_level: RatioLevel,

    /// Leave completions that were cut off out of the loss
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub mask_truncated_completions: bool,
}

impl Method {
    /// What it takes from a row of data.
    pub fn task(self) -> Task {
        match self {
            Self::Sft => Task::Supervised,
            Self::Dpo => Task::Preference,
            Self::Grpo => Task::Prompts,
        }
    }
}

fn foreign(loss: LossType, method: &str, own: &str) -> Error {
    Error::option("loss-type", format!("{} is not a loss of {method}, which has {own}", spelling(&loss)))
}

impl MethodOptions {
    pub(crate) fn validate(&self, method: Method) -> Result<()> {
        match method {
            Method::Sft => Ok(()),
            Method::Dpo => self.dpo_objective().map(drop),
            Method::Grpo => self
                .grpo_objective()
                .and_then(|_| self.grpo.validate())
                .and_then(|()| self.grpo_sampling().validate()),
        }
    }

    /// Fills in the defaults that depend on the method.
    pub(crate) fn spell_out(&mut self, method: Method) {
        let (beta, loss_type) = match method {
            Method::Sft => return,
            Method::Dpo => (DPO_BETA, LossType::Sigmoid),
            Method::Grpo => {
                self.sampling = self.grpo_sampling();
                (0.0, LossType::Dapo)
            }
        };
        (self.beta, self.loss_type) = (self.beta.or(Some(beta)), self.loss_type.or(Some(loss_type)));
    }

    /// The options that were given and that `method` has no use for.
    pub(crate) fn idle_options(&self, method: Method) -> Vec<String> {
        match method {
            Method::Sft => changed_options(self),
            Method::Dpo => [changed_options(&self.grpo), changed_options(&self.sampling)].concat(),
            Method::Grpo => changed_options(&self.dpo),
        }
    }

    pub(crate) fn dpo_objective(&self) -> Result<Dpo> {
        let loss = match self.loss_type {
            None | Some(LossType::Sigmoid) => DpoLoss::Sigmoid,
            Some(LossType::Ipo) => DpoLoss::Ipo,
            Some(LossType::Hinge) => DpoLoss::Hinge,
            Some(LossType::Robust) => DpoLoss::Robust,
            Some(LossType::ApoZero) => DpoLoss::ApoZero,
            Some(other) => return Err(foreign(other, "DPO", "sigmoid, ipo, hinge, robust and apo_zero")),
        };
        let mut dpo = Dpo::new(loss, self.beta.unwrap_or(DPO_BETA));
        (dpo.label_smoothing, dpo.sft_weight) = (self.dpo.label_smoothing, self.dpo.sft_weight);
        require(dpo.beta > 0.0 && dpo.beta.is_finite(), "beta", dpo.beta, "a positive number")?;
        require_not_negative("sft-weight", dpo.sft_weight)?;
        let (smoothing, smooths) = (dpo.label_smoothing, matches!(loss, DpoLoss::Sigmoid | DpoLoss::Robust));
        require((0.0..0.5).contains(&smoothing), "label-smoothing", smoothing, "at least 0 and below 0.5")?;
        require(
            smooths || smoothing == 0.0,
            "label-smoothing",
            smoothing,
            "0 unless the loss is sigmoid or robust",
        )?;
        Ok(dpo)
    }

    pub(crate) fn grpo_objective(&self) -> Result<(Grpo, GrpoLoss)> {
        let loss = match self.loss_type {
            None | Some(LossType::Dapo) => GrpoLoss::Dapo,
            Some(LossType::Grpo) => GrpoLoss::Grpo,
            Some(LossType::DrGrpo) => GrpoLoss::DrGrpo,
            Some(LossType::Bnpo) => GrpoLoss::Bnpo,
            Some(other) => return Err(foreign(other, "GRPO", "dapo, grpo, dr_grpo and bnpo")),
        };
        let mut grpo = Grpo::default();
        grpo.beta = self.beta.unwrap_or(0.0);
        grpo.epsilon = [self.grpo.epsilon, self.grpo.epsilon_high.unwrap_or(self.grpo.epsilon)];
        grpo.sequence_ratios = self.grpo.importance_sampling_level == RatioLevel::Sequence;
        require_not_negative("beta", grpo.beta)?;
        require_not_negative("epsilon", grpo.epsilon[0])?;
        require_not_negative("epsilon-high", grpo.epsilon[1])?;
        Ok((grpo, loss))
    }

    pub(crate) fn grpo_sampling(&self) -> Sampling {
        Sampling { temperature: self.sampling.temperature.or(Some(1.0)), ..self.sampling.clone() }
    }
}

impl GrpoOptions {
    fn validate(&self) -> Result<()> {
        require_count("num-generations", self.num_generations)?;
        require_count("num-iterations", self.num_iterations)?;
        let (timeout, prompt) = (self.reward_timeout, self.max_prompt_length.unwrap_or(2));
        require(timeout > 0.0 && timeout <= 1e7, "reward-timeout", timeout, "a positive number of seconds")?;
        require(prompt >= 2, "max-prompt-length", prompt, "at least 2")?;
        let (weights, rewards) =
            (&self.reward_weights, self.built_in_rewards()?.len() + self.reward_command.len());
        if !weights.is_empty() && weights.len() != rewards {
            return Err(Error::option(
                "reward-weights",
                format!("there are {} for {rewards} reward(s)", weights.len()),
            ));
        }
        weights
            .iter()
            .try_for_each(|weight| require(weight.is_finite(), "reward-weights", weight, "a number"))
    }

    pub(crate) fn built_in_rewards(&self) -> Result<Vec<BuiltIn>> {
        // A pattern may have commas of its own.
        let names = self
            .reward
            .iter()
            .flat_map(|word| word.splitn(if word.starts_with("regex:") { 1 } else { usize::MAX }, ','));
        names
            .map(|name| name.parse::<BuiltIn>().map_err(|cause| Error::option("reward", cause.to_string())))
            .collect()
    }

    pub(crate) fn reward_scale(&self) -> RewardScale {
        match self.scale_rewards {
            ScaleRewards::Group => RewardScale::Group,
            ScaleRewards::Batch => RewardScale::Batch,
            ScaleRewards::None => RewardScale::None,
        }
    }
}
