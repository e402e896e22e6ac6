//! What to export, and in what form.

use std::path::Path;

use burn::tensor::DType;
use chat_data::{ChatTokenizer, Sequence};
use models::Quantization;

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
}

impl Format {
    /// Whether it rounds weights to a few bits each, so that sample text makes it better.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Nf4 | Self::Gguf(GgufType::Q8_0 | GgufType::Q4KM))
    }
}
