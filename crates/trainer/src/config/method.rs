//! The choice of a method, and the methods' settings. What they mean is in `methods`.

use clap::{ArgAction, Args, ValueEnum};
use objectives::rewards::BuiltIn;
use serde::{Deserialize, Serialize};

use super::Sampling;
use crate::{Error, Result};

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
    /// Kahneman-Tversky optimisation: learn from answers that are each labelled good or bad
    Kto,
    /// Odds ratio preference optimisation: imitate each pair's chosen answer and prefer it, with no reference
    Orpo,
}

/// The losses of DPO, GRPO and KTO, as TRL defines them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LossType {
    Sigmoid,
    SigmoidNorm,
    Simpo,
    Ipo,
    Hinge,
    Robust,
    ApoZero,
    ApoDown,
    BcoPair,
    NcaPair,
    SppoHard,
    Sft,
    Dapo,
    Grpo,
    DrGrpo,
    Bnpo,
    Kto,
    ApoZeroUnpaired,
}

/// A list of losses as files have it: null for none, and a name alone for one.
mod losses {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::LossType;

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        One(Option<LossType>),
        Several(Vec<LossType>),
    }

    pub fn serialize<S: Serializer>(losses: &[LossType], out: S) -> Result<S::Ok, S::Error> {
        if losses.len() > 1 { losses.serialize(out) } else { losses.first().serialize(out) }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(stored: D) -> Result<Vec<LossType>, D::Error> {
        Ok(match Stored::deserialize(stored)? {
            Stored::One(loss) => Vec::from_iter(loss),
            Stored::Several(losses) => losses,
        })
    }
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
#[command(about = None, long_about = None, next_help_heading = "Methods")]
#[serde(default)]
#[non_exhaustive]
pub struct MethodOptions {
    /// How strongly the policy is held to the reference; in ORPO, the weight of the odds ratio; in distillation, 0 is
    /// the forward KL and 1 the reverse [default: 0.1 for DPO, KTO and ORPO, else 0]
    #[arg(long)]
    pub beta: Option<f64>,

    /// The loss; DPO adds up several [default: sigmoid for DPO, dapo for GRPO, kto for KTO]
    #[arg(long, value_enum, num_args = 1.., value_delimiter = ',')]
    #[serde(with = "losses")]
    pub loss_type: Vec<LossType>,

    /// DPO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub dpo: DpoOptions,

    /// KTO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub kto: KtoOptions,

    /// GRPO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub grpo: GrpoOptions,

    /// How GRPO draws its completions.
    #[command(flatten)]
    #[serde(flatten)]
    pub sampling: Sampling,
}

impl MethodOptions {
    /// The loss that was given, for a method that has one at a time.
    pub(crate) fn only_loss(&self) -> Result<Option<LossType>> {
        match self.loss_type[..] {
            [_, _, ..] => Err(Error::option("loss-type", "only DPO adds up several losses; give one")),
            _ => Ok(self.loss_type.first().copied()),
        }
    }
}

/// DPO's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "DPO")]
#[serde(default)]
#[non_exhaustive]
pub struct DpoOptions {
    /// The share of pairs taken to be labelled wrongly, for the sigmoid, sigmoid_norm, simpo and robust losses
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub label_smoothing: f64,

    /// The weight of a cross-entropy term on the chosen answers
    #[arg(long, aliases = ["rpo-alpha", "cpo-alpha"], value_name = "WEIGHT", default_value_t = 0.0)]
    pub sft_weight: f64,

    /// A weight for each --loss-type [default: 1 each]
    #[arg(long, value_name = "WEIGHT", num_args = 1.., value_delimiter = ',')]
    pub loss_weights: Vec<f64>,

    /// Compare the answers' own log-probabilities, with no reference and no pass for one
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub reference_free: bool,

    /// The margin that the simpo loss wants between a pair's rewards [default: 0.5]
    #[arg(long, value_name = "MARGIN")]
    pub simpo_gamma: Option<f64>,
}

/// KTO's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "KTO")]
#[serde(default)]
#[non_exhaustive]
pub struct KtoOptions {
    /// The weight of a desirable answer's loss
    #[arg(long, value_name = "WEIGHT", default_value_t = 1.0)]
    pub desirable_weight: f64,

    /// That of an undesirable one's; raise the weight of the rarer label
    #[arg(long, value_name = "WEIGHT", default_value_t = 1.0)]
    pub undesirable_weight: f64,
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

/// The rewards that `words`, the values of `option`, name.
pub(crate) fn built_in_rewards(option: &'static str, words: &[String]) -> Result<Vec<BuiltIn>> {
    // A pattern may have commas of its own.
    let names = words
        .iter()
        .flat_map(|word| word.splitn(if word.starts_with("regex:") { 1 } else { usize::MAX }, ','));
    names
        .map(|name| name.parse::<BuiltIn>().map_err(|cause| Error::option(option, cause.to_string())))
        .collect()
}
