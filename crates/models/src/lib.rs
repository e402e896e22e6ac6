//! Llama, Mistral and Qwen language models, loaded from Hugging Face checkpoints.
//!
//! ```
//! use kernels::{Cpu, Spans, to_floats};
//! use models::{LoadOptions, Model, Quantization, Tokens};
//!
//! # let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures/qwen3");
//! let options = LoadOptions::new(Quantization::Nf4, burn::tensor::DType::BF16);
//! let model = Model::<Cpu>::load(&folder, &options, &Default::default(), |_, _| {})?;
//!
//! // How likely are the second and third tokens, each after those before it?
//! let tokens = Tokens::new(vec![5, 17, 9], Spans::from_lengths([3])).predicting(vec![0, 1], vec![17, 9]);
//! let log_probs = to_floats(model.log_probs::<Cpu>(&tokens, None, 1.0));
//! assert!(log_probs.iter().all(|value| *value < 0.0));
//! # Ok::<(), models::Error>(())
//! ```
//!
//! A [`Model`] is frozen. What is trained is a [`lora::Adapter`], given to each call. Its gradient
//! comes from [`Model::backward`], or from running [`Model::log_probs`] under `Autodiff`, which is
//! slower and is the check on the first.

#![forbid(unsafe_code)]

mod adapters;
mod architectures;
mod cache;
mod checkpoint;
pub mod description;
mod embedding;
mod error;
mod footprint;
mod fp8;
mod grid;
mod head;
mod json;
mod layers;
mod layerwise;
mod loader;
mod model;
mod noise;
mod random;
mod rotary;
mod soft_targets;
mod stored;
mod table;
mod tokens;
mod training;
mod training_pass;
mod untrained;
mod window;

pub use architectures::auxiliary_modules;
pub use cache::Cache;
pub use checkpoint::{is_auxiliary, is_unused, shard_names};
pub use description::ModelConfig;
pub use error::Error;
pub use footprint::{DeltaWork, Footprint};
pub use fp8::Fp8Tensors;
pub use grid::lies_on_nf4_grid;
pub use layerwise::Layerwise;
pub use loader::{LoadOptions, Matrices, Quantization, Sharding, WeightSummary};
pub use model::Model;
pub use soft_targets::SoftTargets;
pub use tokens::Tokens;
pub use training::Tape;
pub use training_pass::TrainingPass;
pub use window::Window;
