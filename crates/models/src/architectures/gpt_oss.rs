//! gpt-oss: attention with sinks and a window in every other layer, and biased experts with a clamped activation.

use serde_json::json;

use super::family::Family;
use super::qwen3_moe::Experts;
use super::standard::{Decoder, Layer};
use super::windows::Windows;
use crate::description::{Activation, AttentionConfig, FeedForwardConfig, LayerConfig, Permutation};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("gpt_oss", describe);

/// llama.cpp has no other.
const PUBLISHED: [f64; 2] = [1.702, 7.0];

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let settings = &settings.with_defaults(json!({
        "rms_norm_eps": 1e-5, "sliding_window": 128, "num_experts_per_tok": 4, "num_key_value_heads": 8,
        "moe_intermediate_size": settings.size("intermediate_size", None)?, "rope_theta": 150_000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
    }));
    settings.only("attention_bias", true)?;
    let slope = settings.positive("swiglu_alpha", Some(PUBLISHED[0]))?;
    let limit = settings.positive("swiglu_limit", Some(PUBLISHED[1]))?;
    let activation = Activation::ClampedSilu { slope: slope as f32, limit: limit as f32 };
    let decoder = Decoder { activation, ..Decoder::read(settings, Some(64))? };
    let (windows, experts) = (Windows::read(&decoder, settings, 2)?, Experts::read(settings, true)?);

    let mut gguf = decoder.gguf("gpt-oss");
    windows.add_to(&mut gguf);
    experts.add_to(&mut gguf);
    gguf.refuse_if([slope, limit] != PUBLISHED, "a gpt-oss with another `swiglu_alpha` or `swiglu_limit`");
    gguf.refuse_if(decoder.tied_head, "a gpt-oss with a tied head");
    Ok(decoder.model(gguf, |layer| {
        let sinks = Some(layer.vector("self_attn.sinks", "attn_sinks.weight", &[decoder.heads.queries]));
        let attention = AttentionConfig { sinks, ..layer.attention().with_biases(true, true) };
        let mlp_residual = layer.pre_norm("post_attention_layernorm", "post_attention_norm");
        LayerConfig {
            mlp_residual,
            ..layer.assemble(attention.within(windows.of(layer)), mixture(layer, &experts))
        }
    }))
}

fn mixture(layer: Layer<'_>, experts: &Experts) -> FeedForwardConfig {
    let mut own = experts.mixture(layer);
    (own.router.name, own.router.has_bias) = (layer.full_name("mlp.router.weight"), true);
    own.experts = own.experts.with_biases(true);
    let gate_up = &mut own.experts.gate_up[0];
    // Gates and values take turns here, and are two tensors in llama.cpp.
    gate_up.gguf_rows = Some(Permutation { start: 0, grid: [layer.decoder.mlp_width, 2], width: 1 });
    (gate_up.is_transposed, own.experts.down.is_transposed) = (true, true);
    FeedForwardConfig::Mixture(own.into())
}
