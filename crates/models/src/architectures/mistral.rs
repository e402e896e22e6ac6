//! Mistral: Llama's shape, with a sliding window in every layer.

use super::family::Family;
use super::llama;
use super::standard::{Decoder, sliding_window};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("mistral", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.absent("layer_types")?;
    let (decoder, window) = (Decoder::read(settings, None)?, sliding_window(settings)?);
    Ok(decoder.model(decoder.gguf("llama"), |layer| {
        layer.assemble(llama::attention(layer).within(window), layer.mlp())
    }))
}
