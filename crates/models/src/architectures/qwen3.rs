//! Qwen3: an RMS norm on each query and key head.

use super::family::Family;
use super::qwen2;
use super::standard::{Decoder, Layer};
use crate::description::{AttentionConfig, GgufConfig, QueryKeyNorms};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("qwen3", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let decoder = Decoder::read(settings, Some(128))?;
    let (has_bias, windows) = (settings.flag("attention_bias")?, qwen2::windows(&decoder, settings)?);
    Ok(decoder.model(gguf(&decoder, "qwen3", has_bias), |layer| {
        layer.assemble(attention(layer, has_bias).within(windows[layer.index]), layer.mlp())
    }))
}

/// These two are what all of Qwen3's descendants start from.
pub(super) fn attention(layer: Layer<'_>, has_bias: bool) -> AttentionConfig {
    let size = layer.decoder.heads.size;
    let norms = QueryKeyNorms::EachHead([
        layer.norm("self_attn.q_norm", "attn_q_norm", size),
        layer.norm("self_attn.k_norm", "attn_k_norm", size),
    ]);
    AttentionConfig { norms: Some(norms), ..layer.attention().with_biases(has_bias, has_bias) }
}

pub(super) fn gguf(decoder: &Decoder, architecture: &'static str, has_bias: bool) -> GgufConfig {
    let mut gguf = decoder.gguf(architecture);
    gguf.refuse_if(has_bias, "a Qwen3 with `attention_bias`");
    gguf
}
