use std::fmt;

use burn::tensor::DType;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The type of activations. Adapters, gradients and optimiser state are f32 whatever it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Precision {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16", alias = "fp16")]
    F16,
    #[value(alias = "float32")]
    F32,
}

impl Precision {
    /// burn's name for it.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.dtype().name())
    }
}
