//! Qwen3: an RMS norm on each query and key head.

use super::qwen2;
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let mut model = with_head_norms(settings, Some(128))?;
    qwen2::slide_upper_layers(&mut model, settings)?;
    Ok(model)
}

/// What all of Qwen3's descendants start from.
pub(super) fn with_head_norms(settings: &Settings, head_size: Option<usize>) -> Result<ModelConfig, Error> {
    let mut model = ModelConfig::standard(settings, head_size)?;
    model.attention.head_norms = true;
    model.attention.input_bias = settings.flag("attention_bias")?;
    model.attention.output_bias = model.attention.input_bias;
    Ok(model)
}
