//! Qwen2 and Qwen2.5: biases on the queries, keys and values.

use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.only("use_sliding_window", false)?;
    let mut model = ModelConfig::standard(settings, None)?;
    model.attention.input_bias = true;
    Ok(model)
}
