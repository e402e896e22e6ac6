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

mod arithmetic;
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
mod job;
mod matrix;
mod nf4;
mod options;
mod probe;
mod staging;
mod tables;
mod transformers;
mod weights;
mod write;

pub use error::Error;
use error::Result;
pub use fidelity::Fidelity;
pub use job::Progress;
pub use matrix::Drift;
pub use options::{Base, Export, Format, GgufType};
pub use transformers::{HOW_TO_LOAD, HOW_TO_LOAD_FILE};
pub use write::Written;
