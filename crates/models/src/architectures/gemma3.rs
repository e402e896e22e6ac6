//! Gemma 3's text model: GELU, norms on both sides of each branch, and a window in five layers of six.

use serde_json::json;

use super::family::Family;
use super::qwen3;
use super::standard::{Decoder, Layer};
use super::windows::Windows;
use crate::description::{
    Activation, AttentionConfig, FeedForwardConfig, GgufConfig, LayerConfig, Transform,
};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("gemma3", describe).beside(VISION);

/// Under transformers' names, and the older ones that checkpoints still have.
pub(super) const VISION: &[&str] =
    &["vision_tower", "multi_modal_projector", "model.vision_tower", "model.multi_modal_projector"];

/// The stream reaches about 800,000, and f16 ends at 65,504.
const F16_STREAM_SCALE: f32 = 1.0 / 64.0;

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    // The larger models' configs leave out whatever has its default value.
    let settings = &settings.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256, "tie_word_embeddings": true, "rope_theta": 1e6,
    }));
    settings.absent("attn_logit_softcapping")?;
    settings.only("use_bidirectional_attention", false)?;
    settings.only("attention_bias", false)?;
    let mut decoder = read(settings)?;
    decoder.norm_transform = Transform::AddOne;
    let local_theta = settings.positive("rope_local_base_freq", Some(1e4))?;
    let windows = Windows::read(&decoder, settings, settings.size("sliding_window_pattern", Some(6))?)?;
    let ropes = windows.ropes(settings, [decoder.heads.size; 2], local_theta)?;
    decoder.rope = ropes[0].clone();
    let scalar = settings.size("query_pre_attn_scalar", None)?;

    let mut gguf = decoder.gguf("gemma3");
    windows.add_to(&mut gguf);
    gguf.add_window_rope(&ropes[1]);
    gguf.refuse_if(ropes[0].gain != 1.0, "a Gemma 3 with YaRN");
    // llama.cpp has no setting for it, and knows the 27B model by its layers.
    let assumed =
        if decoder.layers == 62 { decoder.hidden / decoder.heads.queries } else { decoder.heads.size };
    gguf.refuse_if(scalar != assumed, "a Gemma 3 with this `query_pre_attn_scalar`");
    let model = model(&decoder, settings, gguf, |layer| {
        let (rope, scale) =
            (ropes[usize::from(windows.slides[layer.index])].clone(), (scalar as f32).sqrt().recip());
        let attention =
            AttentionConfig { rope: Some(rope), scale: Some(scale), ..qwen3::attention(layer, false) };
        assemble(layer, attention.within(windows.of(layer)), layer.mlp().into())
    })?;
    Ok(ModelConfig { f16_stream_scale: F16_STREAM_SCALE, ..model })
}

/// These three are what Gemma 4 starts from.
pub(super) fn read(settings: &Settings) -> Result<Decoder, Error> {
    settings.only("hidden_activation", "gelu_pytorch_tanh".to_owned())?;
    // Some configs have `hidden_act` too, which transformers does not read.
    let decoder = Decoder::read(&settings.without("hidden_act"), Some(256))?;
    Ok(Decoder { activation: Activation::GeluTanh, ..decoder })
}

pub(super) fn assemble(layer: Layer<'_>, attention: AttentionConfig, mlp: FeedForwardConfig) -> LayerConfig {
    let mut own = layer.assemble(attention, mlp);
    own.mixer_residual.post_norm = layer.stream_norm("post_attention_layernorm", "post_attention_norm");
    own.mlp_residual.pre_norm = layer.stream_norm("pre_feedforward_layernorm", "ffn_norm");
    own.mlp_residual.post_norm = layer.stream_norm("post_feedforward_layernorm", "post_ffw_norm");
    own
}

pub(super) fn model(
    decoder: &Decoder,
    settings: &Settings,
    mut gguf: GgufConfig,
    describe: impl Fn(Layer<'_>) -> LayerConfig,
) -> Result<ModelConfig, Error> {
    const CAP: &str = "final_logit_softcapping";
    let cap = settings.get::<f64>(CAP)?.map(|_| settings.positive(CAP, None)).transpose()?;
    gguf.add_float(CAP, cap.unwrap_or(0.0));
    let (embedding_scale, logit_cap) = ((decoder.hidden as f32).sqrt(), cap.map(|cap| cap as f32));
    Ok(ModelConfig { embedding_scale, logit_cap, ..decoder.model(gguf, describe) })
}
