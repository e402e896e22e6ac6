//! The choice of a method, and the methods' settings. What they mean is in `methods`.

use clap::{ArgAction, Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{GrpoOptions, Sampling};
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
    /// Distillation: learn what --teacher-model predicts for each token
    Distill,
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
    Rloo,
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

    /// Distillation's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub distill: super::DistillOptions,

    /// GRPO's own settings.
    #[command(flatten)]
    #[serde(flatten)]
    pub grpo: GrpoOptions,

    /// How GRPO and distillation draw their completions.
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
