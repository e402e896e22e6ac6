//! One file an architecture. Each says how its `config.json` departs from the standard decoder.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use crate::config::AttentionConfig;
use crate::json::Settings;
use crate::{Error, ModelConfig};

type Describe = fn(&Settings) -> Result<ModelConfig, Error>;

/// By `model_type`, without the `_text` that marks the text model of a multimodal one.
const ARCHITECTURES: &[(&str, Describe)] = &[
    ("llama", llama::describe),
    ("mistral", mistral::describe),
    ("qwen2", qwen2::describe),
    ("qwen3", qwen3::describe),
    ("qwen3_moe", qwen3_moe::describe),
    ("qwen3_5", qwen3_5::describe),
    ("qwen3_5_moe", qwen3_5::describe_mixture),
];

pub(crate) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let found: String = settings.required("model_type")?;
    let Some((name, describe)) =
        ARCHITECTURES.iter().find(|(name, _)| *name == found.trim_end_matches("_text"))
    else {
        let known = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
        return Err(Error::UnknownArchitecture { path: settings.path().into(), found, known });
    };
    let mut model = describe(&settings.child("text_config")?.unwrap_or_else(|| settings.clone()))?;
    model.architecture = (*name).into();
    model.tied_head |= settings.flag("tie_word_embeddings")?;
    let AttentionConfig { heads, rope, partial_rotary, .. } = &model.attention;
    if 2 * rope.frequencies.len() < heads.size && !partial_rotary {
        return Err(
            settings.invalid("partial_rotary_factor", "is below 1, which this architecture does not have")
        );
    }
    Ok(model)
}
