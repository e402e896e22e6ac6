//! Mistral: Llama's shape, with a sliding window in every layer.

use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.absent("layer_types")?;
    let mut model = ModelConfig::standard(settings, None)?;
    model.slide(settings, |_| true)?;
    Ok(model)
}
