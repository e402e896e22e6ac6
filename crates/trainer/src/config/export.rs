//! What to export, and in which form.

use std::path::PathBuf;

use chat_data::{Columns, DataOptions};
use clap::{ArgAction, Args, ValueEnum};
use export::Format;

use super::{Bytes, ModelOptions, Quantization};
use crate::{Error, Result};

/// What [`export`](crate::export()) writes.
#[derive(Debug, Clone, PartialEq, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ExportConfig {
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    pub format: ExportFormat,

    /// Where to write it; nothing there is ever replaced
    #[arg(long, value_name = "DIR")]
    pub output_dir: PathBuf,

    /// The weights to merge into, for an adapter that was trained on quantised ones [default: dequantized, unless the original keeps its answers better]
    #[arg(long, value_enum)]
    pub base: Option<MergeBase>,

    /// How a GGUF file holds its matrices [default: f16, or bf16 for a model that overflows f16]
    #[arg(long, alias = "outtype", value_enum, ignore_case = true)]
    pub gguf_type: Option<GgufType>,

    /// Write the adapter alone, as a GGUF LoRA
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub adapter_only: bool,

    /// The most in one safetensors file [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    pub max_shard_size: Option<Bytes>,

    /// Refuse a result that keeps less than this share of the answers that fine-tuning changed [default: 0.75]
    #[arg(long, value_name = "SHARE")]
    pub min_kept: Option<f64>,

    /// Rows like those of training, to fit the rounding to and to judge the result on [default: the run's own]
    #[arg(long, alias = "eval-dataset", value_name = "PATH", num_args = 1..)]
    pub dataset: Vec<PathBuf>,

    /// The columns of --dataset to read, or templates of them [default: as the adapter was trained]
    #[arg(long, value_name = "FIELD=COLUMN,...")]
    pub columns: Option<Columns>,

    /// Columns of --dataset to leave unread
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub ignore_columns: Vec<String>,

    /// The model. Its `dtype` is that of the floats in a merged or NF4 export.
    #[command(flatten)]
    pub model: ModelOptions,
}

/// The kinds of export.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum ExportFormat {
    /// Safetensors for transformers, in 16 bits or in --dtype
    #[default]
    Merged,
    /// The same in NF4, for transformers with bitsandbytes
    Nf4,
    /// One file for llama.cpp, and a Modelfile for Ollama
    Gguf,
}

/// The weights that an adapter is merged into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MergeBase {
    /// Those that it was trained on: quantised, and decoded again
    #[value(alias = "dequantised")]
    Dequantized,
    /// The checkpoint's own
    Original,
}

/// How a GGUF file holds its matrices, under llama.cpp's names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum GgufType {
    #[default]
    F16,
    Bf16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_k_m")]
    Q4KM,
}

impl ExportConfig {
    /// A merged model, with the defaults.
    pub fn new(model: ModelOptions, output_dir: impl Into<PathBuf>) -> Self {
        Self {
            format: ExportFormat::default(),
            output_dir: output_dir.into(),
            base: None,
            gguf_type: None,
            adapter_only: false,
            max_shard_size: None,
            min_kept: None,
            dataset: Vec::new(),
            columns: None,
            ignore_columns: Vec::new(),
            model,
        }
    }

    /// How `dataset` is read, before the adapter fills in the rest.
    pub(crate) fn data_options(&self) -> DataOptions {
        let mut options = DataOptions::default();
        (options.columns, options.ignore_columns) = (self.columns.clone(), self.ignore_columns.clone());
        options
    }

    /// Refuses an option that the format would ignore.
    pub(crate) fn validate(&self) -> Result<()> {
        let (is_gguf, has_adapter) = (self.format == ExportFormat::Gguf, self.model.adapter.is_some());
        let faults = [
            (self.output_dir.as_os_str().is_empty(), "output-dir", "is empty; name a folder"),
            (self.dataset.is_empty() && self.columns.is_some(), "columns", "needs --dataset"),
            (self.dataset.is_empty() && !self.ignore_columns.is_empty(), "ignore-columns", "needs --dataset"),
            (!is_gguf && self.gguf_type.is_some(), "gguf-type", "needs --format gguf"),
            (!is_gguf && self.adapter_only, "adapter-only", "needs --format gguf"),
            (!has_adapter && self.adapter_only, "adapter-only", "needs --adapter"),
            (!has_adapter && self.base.is_some(), "base", "needs --adapter"),
            (self.adapter_only && self.base.is_some(), "base", "--adapter-only merges nothing; leave it out"),
            (is_gguf && self.max_shard_size.is_some(), "max-shard-size", "GGUF is one file; leave it out"),
            (is_gguf && self.model.dtype.is_some(), "dtype", "--gguf-type sets the type of a GGUF file"),
            (
                self.adapter_only && !self.dataset.is_empty(),
                "dataset",
                "--adapter-only rounds nothing; leave it out",
            ),
            (
                self.min_kept.is_some_and(|share| !(0.0..=1.0).contains(&share)),
                "min-kept",
                "must be from 0 to 1",
            ),
            (
                !has_adapter && self.model.quantization.is_some_and(|own| own != Quantization::None),
                "quantization",
                "says how an adapter was trained; to quantise a model, use --format nf4 or --gguf-type",
            ),
        ];
        if let Some((_, option, cause)) = faults.into_iter().find(|(is_wrong, ..)| *is_wrong) {
            return Err(Error::option(option, cause));
        }
        Ok(())
    }

    /// The format in full, for `model`.
    pub(crate) fn format_for(&self, model: &models::ModelConfig) -> Format {
        // llama.cpp rounds a matrix's input to the matrix's own type.
        let usual = if model.overflows_f16 { GgufType::Bf16 } else { GgufType::default() };
        let kind = match self.gguf_type.unwrap_or(usual) {
            GgufType::F16 => export::GgufType::F16,
            GgufType::Bf16 => export::GgufType::Bf16,
            GgufType::Q8_0 => export::GgufType::Q8_0,
            GgufType::Q4KM => export::GgufType::Q4KM,
        };
        match self.format {
            ExportFormat::Merged => Format::Merged,
            ExportFormat::Nf4 => Format::Nf4,
            ExportFormat::Gguf if self.adapter_only => Format::GgufAdapter(kind),
            ExportFormat::Gguf => Format::Gguf(kind),
        }
    }
}
