//! How a gradient becomes an update.

mod loss_scale;
mod state;
mod sums;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

pub use loss_scale::LossScale;
pub use state::MomentStorage;
pub(crate) use state::OptimizerState;
pub(crate) use sums::{Pending, PendingBatch, Sums};

use crate::Result;
use crate::option_checks::{require, require_not_negative};

const DEFAULT: OptimizerOptions = OptimizerOptions {
    optim: Optimizer::AdamW,
    weight_decay: 0.0,
    max_grad_norm: 1.0,
    adam_beta1: 0.9,
    adam_beta2: 0.999,
    adam_epsilon: 1e-8,
};

/// The optimiser's settings, as PyTorch and transformers define them.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Optimiser")]
#[serde(default)]
#[non_exhaustive]
pub struct OptimizerOptions {
    /// The optimiser
    #[arg(long, value_enum, default_value_t)]
    pub optim: Optimizer,

    /// Decoupled weight decay
    #[arg(long, value_name = "RATE", default_value_t = DEFAULT.weight_decay)]
    pub weight_decay: f64,

    /// A longer gradient is scaled down to this norm; 0 turns that off
    #[arg(long, value_name = "NORM", default_value_t = DEFAULT.max_grad_norm)]
    pub max_grad_norm: f64,

    /// The decay of the mean gradient
    #[arg(long, value_name = "BETA", default_value_t = DEFAULT.adam_beta1)]
    pub adam_beta1: f64,

    /// The decay of the mean squared gradient
    #[arg(long, value_name = "BETA", default_value_t = DEFAULT.adam_beta2)]
    pub adam_beta2: f64,

    /// Added to the root of the mean squared gradient
    #[arg(long, value_name = "EPSILON", default_value = "1e-8")]
    pub adam_epsilon: f64,
}

/// The optimiser.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Optimizer {
    /// AdamW with f32 state
    #[default]
    #[value(name = "adamw_torch", aliases = ["adamw", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "paged_adamw_32bit"])]
    #[serde(rename = "adamw_torch")]
    AdamW,
    /// AdamW with 8-bit state, a quarter of the size
    #[value(name = "adamw_8bit", aliases = ["adamw_bnb_8bit", "adamw_torch_8bit"])]
    #[serde(rename = "adamw_8bit")]
    AdamW8Bit,
    /// The same, kept in host memory between updates if the GPU is short of memory
    #[value(name = "paged_adamw_8bit")]
    #[serde(rename = "paged_adamw_8bit")]
    PagedAdamW8Bit,
}

impl Optimizer {
    /// How its state is kept where no memory plan says that paging is needless.
    pub fn storage(self) -> MomentStorage {
        match self {
            Self::AdamW => MomentStorage::Full,
            Self::AdamW8Bit => MomentStorage::Packed,
            Self::PagedAdamW8Bit => MomentStorage::Paged,
        }
    }
}

impl Default for OptimizerOptions {
    fn default() -> Self {
        DEFAULT
    }
}

impl OptimizerOptions {
    /// Refuses values that make no sense.
    pub fn validate(&self) -> Result<()> {
        require_not_negative("weight-decay", self.weight_decay)?;
        require_not_negative("max-grad-norm", self.max_grad_norm)?;
        for (option, beta) in [("adam-beta1", self.adam_beta1), ("adam-beta2", self.adam_beta2)] {
            require((0.0..1.0).contains(&beta), option, beta, "at least 0 and below 1")?;
        }
        let epsilon = self.adam_epsilon as f32;
        require(epsilon > 0.0 && epsilon.is_normal(), "adam-epsilon", self.adam_epsilon, "a positive number")
    }
}
