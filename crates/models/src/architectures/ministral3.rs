//! Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position. Mistral 3 puts this or
//! plain Mistral beside a vision tower.

use serde_json::json;

use super::family::Family;
use super::standard::{Decoder, sliding_window};
use super::{gemma3, llama, mistral};
use crate::description::{AttentionConfig, GgufValue, QueryGain};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("ministral3", describe).beside(gemma3::VISION);
pub(super) const WRAPPER_FAMILY: Family =
    Family { model_type: "mistral3", describe: describe_wrapped, ..FAMILY };

fn describe_wrapped(settings: &Settings) -> Result<ModelConfig, Error> {
    match settings.get::<String>("model_type")?.as_deref() {
        Some("ministral3") => describe(settings),
        None | Some("mistral") => (mistral::FAMILY.describe)(settings),
        Some(_) => Err(settings.unsupported("model_type")),
    }
}

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let settings = &settings
        .with_defaults(json!({"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "sliding_window": null}));
    settings.absent("layer_types")?;
    let (decoder, window) = (Decoder::read(settings, Some(128))?, sliding_window(settings)?);
    let rope = settings.child("rope_scaling")?.or(settings.child("rope_parameters")?);
    let rope = rope.ok_or_else(|| settings.invalid("rope_parameters", "is missing"))?;
    let weight: f32 = rope.required("llama_4_scaling_beta")?;
    let interval = rope.size("original_max_position_embeddings", None)?;
    let mut gguf = decoder.gguf("mistral3");
    gguf.add_float("attention.temperature_scale", weight.into());
    gguf.set("rope.scaling.original_context_length", GgufValue::Size(interval));
    let query_gain = (weight != 0.0).then_some(QueryGain { weight, interval });
    Ok(decoder.model(gguf, |layer| {
        layer.assemble(AttentionConfig { query_gain, ..llama::attention(layer) }.within(window), layer.mlp())
    }))
}
