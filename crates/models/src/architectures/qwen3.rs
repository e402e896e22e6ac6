//! Qwen3: an RMS norm on each query and key head.

use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.only("use_sliding_window", false)?;
    let mut model = ModelConfig::standard(settings, Some(128))?;
    model.attention.head_norms = true;
    model.attention.input_bias = settings.flag("attention_bias")?;
    model.attention.output_bias = model.attention.input_bias;
    Ok(model)
}
