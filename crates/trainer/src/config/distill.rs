//! The settings of distillation.

use std::path::PathBuf;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::Quantization;

/// Distillation's own settings.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Distillation")]
#[serde(default)]
#[non_exhaustive]
pub struct DistillOptions {
    /// The teacher, as a folder or a Hub name; with --use-agentic, also the model that writes the records, which
    /// may be a name at --teacher-url [default: --model, if there is a --teacher-adapter]
    #[arg(long, alias = "teacher-model-name-or-path", value_name = "DIR|NAME")]
    pub teacher_model: Option<String>,

    /// The teacher's branch, tag or commit on the Hub
    #[arg(long, value_name = "REVISION")]
    pub teacher_model_revision: Option<String>,

    /// An adapter for the teacher. On the student's own base, the weights are held once for both
    #[arg(long, value_name = "DIR")]
    pub teacher_adapter: Option<PathBuf>,

    /// How the teacher's weights are held [default: as the student's]
    #[arg(long, value_enum, value_name = "QUANTIZATION")]
    pub teacher_quantization: Option<Quantization>,

    /// The share of steps that train on the student's own samples, in place of the data's answers
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub lmbda: f64,

    /// What both models' logits are divided by in the loss
    #[arg(long, value_name = "TEMPERATURE", default_value_t = 1.0)]
    pub distill_temperature: f32,
}
