//! Which model, and how it is held.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use chat_data::TemplateOptions;
use clap::{ArgAction, Args, ValueEnum};
use engine::{DeviceChoice, Precision};
use models::LoadOptions;
use serde::{Deserialize, Serialize};

use super::ParallelOptions;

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
    #[arg(skip)]
    #[serde(skip)]
    pub given: BTreeSet<String>,

    /// Whether this process's job splits the weights.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) is_sharded: bool,

    /// A run's `--add-tokens`, which its tokenizer has from the start.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) new_tokens: Vec<String>,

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

    /// The same model, split among the processes if `parallel` asks.
    pub(crate) fn spread_by(&self, parallel: &ParallelOptions) -> Self {
        Self { is_sharded: parallel.shards(), ..self.clone() }
    }

    pub(crate) fn load_options(&self, quantization: Quantization, precision: Precision) -> LoadOptions {
        let mut options = LoadOptions::new(quantization.for_loader(), precision.dtype());
        (options.offload_embedding, options.mlp_chunk_tokens) =
            (self.offload_embeddings, self.mlp_chunk_tokens);
        options.shard_weights = self.is_sharded;
        options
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

impl Quantization {
    pub(crate) fn for_loader(self) -> models::Quantization {
        match self {
            Self::Nf4 => models::Quantization::Nf4,
            Self::Int8 => models::Quantization::Int8,
            Self::None => models::Quantization::None,
        }
    }
}
