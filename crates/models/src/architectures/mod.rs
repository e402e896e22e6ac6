//! One file an architecture. Each says how its `config.json` departs from the standard decoder.

mod llama;
mod qwen2;
mod qwen3;

use crate::json::Settings;
use crate::{Error, ModelConfig};

type Describe = fn(&Settings) -> Result<ModelConfig, Error>;

/// By `model_type`.
const ARCHITECTURES: &[(&str, Describe)] =
    &[("llama", llama::describe), ("qwen2", qwen2::describe), ("qwen3", qwen3::describe)];

pub(crate) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let found: String = settings.required("model_type")?;
    match ARCHITECTURES.iter().find(|(name, _)| *name == found) {
        Some((_, describe)) => describe(settings),
        None => {
            let known = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
            Err(Error::UnknownArchitecture { path: settings.path().into(), found, known })
        }
    }
}
