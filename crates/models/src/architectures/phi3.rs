//! Phi-3, Phi-3.5 and Phi-4: one matrix for queries, keys and values, one for gate and up, and LongRoPE.

use serde_json::json;

use super::family::Family;
use super::standard::{Decoder, sliding_window};
use crate::description::AttentionConfig;
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("phi3", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let defaults = json!({"rms_norm_eps": 1e-5, "sliding_window": null, "max_position_embeddings": 4096});
    let settings = &settings.with_defaults(defaults);
    ["resid_pdrop", "embd_pdrop"].into_iter().try_for_each(|key| settings.only(key, 0.0))?;
    for scaling in [settings.child("rope_scaling")?, settings.child("rope_parameters")?].into_iter().flatten()
    {
        // In this family alone transformers takes that name for LongRoPE.
        let key = if scaling.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        if scaling.get::<String>(key)?.as_deref() == Some("yarn") {
            return Err(
                scaling.invalid(key, "is \"yarn\", an old name for \"longrope\"; write that in its place")
            );
        }
    }
    let (decoder, window) = (Decoder::read_with_partial_rotary(settings, None)?, sliding_window(settings)?);
    let mut gguf = decoder.gguf("phi3");
    gguf.refuse_if(decoder.has_own_head_size(), "a Phi-3 with a `head_dim` of its own");
    Ok(decoder.model(gguf, |layer| {
        let qkv = layer.linear("self_attn.qkv_proj", "attn_qkv", [decoder.heads.width(), decoder.hidden]);
        let attention = AttentionConfig { inputs: vec![qkv], ..layer.attention() };
        layer.assemble(attention.within(window), layer.fused_mlp())
    }))
}
