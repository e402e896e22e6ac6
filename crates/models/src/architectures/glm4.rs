//! GLM-4: half of each head turns, in neighbouring pairs, and gate and up are one matrix. From the 0414 models on,
//! a norm follows each branch too.

use serde_json::json;

use super::family::Family;
use super::standard::{Decoder, Layer};
use crate::description::{AttentionConfig, LayerConfig};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("glm4", describe);
pub(super) const FIRST_FAMILY: Family =
    Family::new("glm", |settings| model(settings, "chatglm", |_, own| own));

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    model(settings, "glm4", |layer, mut own| {
        own.mixer_residual.post_norm = layer.stream_norm("post_self_attn_layernorm", "post_attention_norm");
        own.mlp_residual.post_norm = layer.stream_norm("post_mlp_layernorm", "post_ffw_norm");
        own
    })
}

fn model(
    settings: &Settings,
    architecture: &'static str,
    finish: fn(Layer<'_>, LayerConfig) -> LayerConfig,
) -> Result<ModelConfig, Error> {
    let settings = &settings.with_defaults(json!({
        "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7, "attention_bias": true, "num_key_value_heads": 2,
    }));
    let (decoder, has_bias) =
        (Decoder::read_with_partial_rotary(settings, Some(128))?, settings.flag("attention_bias")?);
    let mut gguf = decoder.gguf(architecture);
    gguf.refuse_if(
        architecture == "chatglm" && decoder.has_own_head_size(),
        "a GLM with a `head_dim` of its own",
    );
    if architecture == "glm4" {
        gguf.unadaptable = &["attn_output", "ffn_down"];
    }
    Ok(decoder.model(gguf, |layer| {
        let attention =
            AttentionConfig { turns_neighbours: true, ..layer.attention().with_biases(has_bias, false) };
        finish(layer, layer.assemble(attention, layer.fused_mlp()))
    }))
}
