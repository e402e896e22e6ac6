//! OLMo 2: norms after each branch and none before, and norms over all heads. OLMo 3 adds a window to three layers in four.

use serde_json::json;

use super::family::Family;
use super::standard::{Decoder, Layer};
use super::windows::Windows;
use crate::description::{AttentionConfig, GgufConfig, LayerConfig, QueryKeyNorms, ResidualConfig};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("olmo2", describe);
pub(super) const WINDOWED_FAMILY: Family = Family::new("olmo3", describe_windowed);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let decoder = read(settings)?;
    Ok(decoder.model(gguf(&decoder), |layer| assemble(layer, layer.attention())))
}

fn describe_windowed(settings: &Settings) -> Result<ModelConfig, Error> {
    let settings = &settings.with_defaults(json!({"rope_theta": 500_000}));
    let mut decoder = read(settings)?;
    let windows = Windows::read(&decoder, settings, 4)?;
    let ropes = windows.ropes(settings, [decoder.heads.size; 2], settings.positive("rope_theta", None)?)?;
    decoder.rope = ropes[0].clone();
    let mut gguf = gguf(&decoder);
    windows.add_to(&mut gguf);
    gguf.add_window_rope(&ropes[1]);
    gguf.refuse_if(ropes[0].theta != ropes[1].theta, "an OLMo 3 whose layers differ in `rope_theta`");
    Ok(decoder.model(gguf, |layer| {
        let rope = Some(ropes[usize::from(windows.slides[layer.index])].clone());
        assemble(layer, AttentionConfig { rope, ..layer.attention() }.within(windows.of(layer)))
    }))
}

fn read(settings: &Settings) -> Result<Decoder, Error> {
    settings.only("attention_bias", false)?;
    Decoder::read(&settings.with_defaults(json!({"rms_norm_eps": 1e-5})), None)
}

fn gguf(decoder: &Decoder) -> GgufConfig {
    let mut gguf = decoder.gguf("olmo2");
    gguf.refuse_if(decoder.tied_head, "an OLMo with a tied head");
    gguf.refuse_if(decoder.has_own_head_size(), "an OLMo with a `head_dim` of its own");
    gguf
}

fn assemble(layer: Layer<'_>, attention: AttentionConfig) -> LayerConfig {
    let norms = QueryKeyNorms::AllHeads([
        layer.norm("self_attn.q_norm", "attn_q_norm", attention.heads.query_width()),
        layer.norm("self_attn.k_norm", "attn_k_norm", attention.heads.key_width()),
    ]);
    let after = |name, gguf_name| ResidualConfig {
        pre_norm: None,
        post_norm: layer.stream_norm(name, gguf_name),
        scale: 1.0,
    };
    LayerConfig {
        mixer_residual: after("post_attention_layernorm", "post_attention_norm"),
        mlp_residual: after("post_feedforward_layernorm", "post_ffw_norm"),
        ..layer.assemble(AttentionConfig { norms: Some(norms), ..attention }, layer.mlp())
    }
}
