//! Merged, NF4 and GGUF models from a checkpoint and an adapter.
//!
//! ```
//! use chat_data::ChatTokenizer;
//! use export::{Export, Format, GgufType};
//!
//! # let model = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures/qwen3");
//! # let (adapter, folder) = (model.join("adapter"), tempfile::tempdir()?);
//! let tokenizer = ChatTokenizer::load(&model, &Default::default())?;
//! let mut export = Export::new(&model, &tokenizer, Format::Gguf(GgufType::Q8_0));
//! export.adapter = Some(&adapter);
//!
//! let written = export.write(folder.path(), |_progress| {})?;
//! assert!(written.files[0].ends_with("model-Q8_0.gguf"));
//! assert!(written.drift.is_some_and(|drift| drift.layer_error < 0.01));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! One matrix is in memory at a time, in its stored form, and its rows are merged and encoded as they
//! go out. Given sample text, it first runs the model a layer at a time, to find the rounding that best keeps
//! its answers. No file is ever replaced, and files get their names only when all of them are whole.

#![forbid(unsafe_code)]

mod chat;
mod checkpoint;
mod choice;
mod config;
mod dither;
mod encoding;
mod error;
mod feedback;
mod fidelity;
mod gguf;
mod matrix;
mod probe;
mod staging;
mod transformers;
mod weights;

use std::path::{Path, PathBuf};

use burn::tensor::DType;
use chat_data::{ChatTokenizer, Sequence};
use models::Quantization;

pub use error::Error;
use error::Result;
pub use fidelity::Fidelity;
pub use matrix::Drift;
use staging::Staging;
use weights::Weights;

/// The file of a merged folder that says [`HOW_TO_LOAD`].
pub const HOW_TO_LOAD_FILE: &str = "HOW_TO_LOAD.md";
/// What a reader must know of a merged model whose adapter was trained on NF4.
pub const HOW_TO_LOAD: &str = "Load these weights as they are, in 16 bits. They are NF4 values plus a small trained \
    change, so quantising them to NF4 again (`load_in_4bit=True` in transformers, or `--quantization bitsandbytes` in \
    vLLM) rounds the fine-tune away. For four bits, use `temper export --format nf4` or `--format gguf`, or load the \
    adapter over its base model.";

/// What to write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder for transformers, in floats.
    Merged,
    /// The same with linear modules in NF4, as bitsandbytes stores them.
    Nf4,
    /// One file for llama.cpp, and a Modelfile for Ollama.
    Gguf(GgufType),
    /// The adapter alone, for llama.cpp's `--lora`. It takes only the two float types.
    GgufAdapter(GgufType),
}

/// How a GGUF file holds its matrices, under llama.cpp's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum GgufType {
    F16,
    Bf16,
    Q8_0,
    Q4KM,
}

/// The weights that an adapter is merged into, if it was trained on quantised ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Base {
    /// Those that it was trained on: quantised, and decoded again.
    Dequantized,
    /// The checkpoint's own.
    Original,
}

/// A model, and what to make of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Export<'a> {
    /// The folder with the config and the weights.
    pub model: &'a Path,
    /// The tokenizer and the template to go with it. The template's options become its defaults.
    pub tokenizer: &'a ChatTokenizer,
    /// What to write.
    pub format: Format,
    /// The folder of the adapter to merge.
    pub adapter: Option<&'a Path>,
    /// How the adapter's base was held in training. A checkpoint that is already quantised overrules it.
    pub quantization: Quantization,
    /// If unset it is the dequantised one, unless the original does better on `test`.
    pub base: Option<Base>,
    /// Text like the training data, to fit the rounding of a quantised form to. None of it enters the result.
    pub calibration: &'a [Sequence],
    /// Other such text, on whose answers the result is compared with the trained model.
    pub test: &'a [Sequence],
    /// A result that keeps less than this share of the fine-tune's answers is refused.
    pub min_kept: f64,
    /// The system turn for chats that have none.
    pub system_prompt: Option<&'a str>,
    /// Whether the model learnt to continue plain prompts. Its template then passes a chat's text on as it is.
    pub is_plain: bool,
    /// More keys for the `config.json` of a folder for transformers.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// The model's name, which a GGUF file shows.
    pub name: &'a str,
    /// The floats of a folder for transformers. If unset they are bf16, or f16 if the checkpoint's are.
    pub dtype: Option<DType>,
    /// The most bytes in one of its shards, unless a tensor alone has more.
    pub max_shard_bytes: u64,
}

/// What an export made.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Written {
    /// The new files, with the weights first.
    pub files: Vec<PathBuf>,
    /// Their size in all.
    pub bytes: u64,
    /// How far the weights are from the adapter's own. An adapter that is written alone has none.
    pub drift: Option<Drift>,
    /// The weights that the adapter was merged into, where there was a choice.
    pub base: Option<Base>,
    /// How its answers compare with the trained model's, if there was text to try.
    pub fidelity: Option<Fidelity>,
    /// What the result does differently from its source.
    pub warnings: Vec<String>,
}

/// How far an export has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Progress {
    /// Running sample text, in decoder layers.
    Measuring { done: usize, total: usize },
    /// In tensors.
    Writing { done: usize, total: usize },
}

/// An export under way.
struct Job<'a> {
    export: &'a Export<'a>,
    weights: Weights,
    staging: Staging,
    warnings: Vec<String>,
    on_progress: &'a mut dyn FnMut(Progress),
}

impl Job<'_> {
    fn is_fine_tuned(&self) -> bool {
        self.export.adapter.is_some() || self.weights.config.model.is_merged || self.weights.holds_merge
    }
}

impl<'a> Export<'a> {
    /// The model as it is, with no adapter.
    pub fn new(model: &'a Path, tokenizer: &'a ChatTokenizer, format: Format) -> Self {
        Self {
            model,
            tokenizer,
            format,
            adapter: None,
            quantization: Quantization::None,
            base: None,
            calibration: &[],
            test: &[],
            min_kept: 0.75,
            system_prompt: None,
            is_plain: false,
            settings: Default::default(),
            name: "model",
            dtype: None,
            max_shard_bytes: 5_000_000_000,
        }
    }

    /// Writes it into `folder`, which is made if need be.
    pub fn write(&self, folder: &Path, mut on_progress: impl FnMut(Progress)) -> Result<Written> {
        self.write_reporting(folder, &mut on_progress)
    }

    fn write_reporting(&self, folder: &Path, on_progress: &mut dyn FnMut(Progress)) -> Result<Written> {
        self.format.check(folder)?;
        let mut warnings = Vec::new();
        let weights = Weights::open(self, &mut warnings)?;
        let mut job = Job { export: self, weights, staging: Staging::new(folder)?, warnings, on_progress };
        let fidelity = match self.format {
            Format::Merged | Format::Nf4 => {
                let fidelity = job.choose()?;
                transformers::write(&mut job).map(|()| fidelity)?
            }
            Format::Gguf(kind) => gguf::write_model(&mut job, kind)?,
            Format::GgufAdapter(kind) => gguf::write_adapter(&mut job, kind).map(|()| None)?,
        };
        let ((files, bytes), weights) = (job.staging.publish()?, &job.weights);
        let is_merged = !matches!(self.format, Format::GgufAdapter(_));
        let base = Some(weights.recipe.base).filter(|_| is_merged && weights.has_two_bases());
        Ok(Written { files, bytes, drift: weights.sums.drift(), base, fidelity, warnings: job.warnings })
    }
}

impl Format {
    /// Whether it rounds weights to a few bits each, so that sample text makes it better.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Nf4 | Self::Gguf(GgufType::Q8_0 | GgufType::Q4KM))
    }

    /// Checks that it can be written, and into `folder`, without reading a model. A model for
    /// transformers needs a folder of its own; a GGUF file needs only its name to be free.
    pub fn check(self, folder: &Path) -> Result<()> {
        match self {
            Self::Merged | Self::Nf4 => staging::require_empty(folder),
            Self::Gguf(kind) => staging::require_free(&folder.join(kind.file_name("model")))
                .and_then(|()| gguf::require_none_for(folder, kind)),
            Self::GgufAdapter(GgufType::Q8_0 | GgufType::Q4KM) => {
                Err(Error::Usage("an adapter on its own is not quantised; choose f16 or bf16".into()))
            }
            Self::GgufAdapter(kind) => staging::require_free(&folder.join(kind.file_name("adapter"))),
        }
    }
}
