//! Llama 2 and 3, and the many models of that shape, such as SmolLM2.

use super::family::Family;
use super::standard::{Decoder, Layer};
use crate::description::{AttentionConfig, Permutation};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("llama", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let decoder = Decoder::read(settings, None)?;
    let (attention_bias, mlp_bias) = (settings.flag("attention_bias")?, settings.flag("mlp_bias")?);
    Ok(decoder.model(decoder.gguf("llama"), |layer| {
        let attention = attention(layer).with_biases(attention_bias, attention_bias);
        layer.assemble(attention, layer.mlp().with_biases(mlp_bias))
    }))
}

/// transformers turns element `i` of a head with `i + size / 2`; llama.cpp's Llama turns neighbours.
pub(super) fn attention(layer: Layer<'_>) -> AttentionConfig {
    let mut attention = layer.attention();
    let interleaved = Permutation { start: 0, grid: [2, attention.heads.size / 2], width: 1 };
    attention.inputs[..2].iter_mut().for_each(|turned| turned.gguf_rows = Some(interleaved));
    attention
}
