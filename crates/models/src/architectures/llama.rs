//! Llama 2 and 3, and the many models of that shape, such as SmolLM2.

use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let mut model = ModelConfig::standard(settings, None)?;
    model.attention.input_bias = settings.flag("attention_bias")?;
    model.attention.output_bias = model.attention.input_bias;
    model.mlp.bias = settings.flag("mlp_bias")?;
    Ok(model)
}
