//! Which model, and how it is held.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use burn::tensor::DType;
use chat_data::TemplateOptions;
use clap::{ArgAction, Args, ValueEnum};
use serde::{Deserialize, Serialize};

/// Which model to load, and how. Every command that loads one takes these.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Model")]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// A folder, or a name on the Hugging Face Hub [default: the adapter's base model]
    #[arg(long, alias = "model-name-or-path", value_name = "DIR|NAME")]
    pub model: Option<String>,

    /// The Hub's branch, tag or commit
    #[arg(long, alias = "model-revision")]
    pub revision: Option<String>,

    /// Use only what is already in the Hugging Face cache
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub local_files_only: bool,

    /// A PEFT adapter to apply, or to go on training
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,

    /// Go on although the model's weights are not those that the adapter, or the run so far, was trained on
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub allow_other_base: bool,

    /// Take what is not given from --adapter: its system prompt, columns, lengths and held-out rows, and a
    /// tokenizer that another program saved with it [default: true]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub inherit: Option<bool>,

    /// The command's options that were given, as flags spell them. These are never inherited, even where
    /// they were given their default.
    #[doc(hidden)]
    #[arg(skip)]
    #[serde(skip)]
    pub given: BTreeSet<String>,

    /// Where to compute: auto takes a GPU if there is one
    #[arg(long, value_name = "auto|cpu|cuda|cuda:N|wgpu", default_value_t)]
    pub device: DeviceChoice,

    /// How the frozen weights are held [default: as the adapter was trained; none for a merged model; else nf4]
    #[arg(long, value_enum)]
    pub quantization: Option<Quantization>,

    /// The type of activations [default: bf16, or f16 on a GPU without it]
    #[arg(long, value_enum)]
    pub dtype: Option<Precision>,

    /// Keep the embedding table in host memory, unless it is the head too
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub offload_embeddings: bool,

    /// Take at most this many tokens through an MLP at a time. In training it implies --gradient-checkpointing
    #[arg(long, value_name = "TOKENS")]
    pub mlp_chunk_tokens: Option<NonZeroUsize>,

    /// The chat template. What is unset comes from the adapter.
    #[command(flatten)]
    #[serde(flatten)]
    pub template: TemplateOptions,
}

impl ModelOptions {
    /// A folder or a Hub name, with the defaults.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..Self::default() }
    }
}

/// How the frozen weights are held.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// Four bits a weight, with double quantisation: QLoRA
    #[default]
    Nf4,
    /// Eight bits a weight, with a scale for each row
    Int8,
    /// In the type of activations: plain LoRA
    None,
}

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
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }
}

/// Where to compute.
///
/// Choosing CUDA sets `CUDA_PATH` if the headers lie elsewhere than it says. A program in which C code
/// may read the environment at that moment should set it first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first CUDA device if there is one, else the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// The CUDA device with this number.
    Cuda(usize),
    /// Vulkan or Metal.
    Wgpu,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "wgpu" => Ok(Self::Wgpu),
            _ => (text.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| "the devices are auto, cpu, cuda, cuda:N and wgpu".into()),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(number) => write!(formatter, "cuda:{number}"),
            Self::Wgpu => formatter.write_str("wgpu"),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(device: DeviceChoice) -> Self {
        device.to_string()
    }
}
