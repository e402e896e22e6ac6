//! Granite's dense models: Llama with scales on the embeddings, the scores, each branch and the logits.

use super::family::Family;
use super::llama;
use super::standard::{Decoder, Layer};
use crate::description::{AttentionConfig, MatrixSpec, MlpConfig};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("granite", describe);
/// Granite 4.0's dense models are saved as hybrid mixtures that have neither Mamba layers nor experts.
pub(super) const FUSED_FAMILY: Family = Family::new("granitemoehybrid", describe_fused);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let has_bias = settings.flag("mlp_bias")?;
    scaled(&Decoder::read(settings, None)?, settings, |layer| layer.mlp().with_biases(has_bias))
}

fn describe_fused(settings: &Settings) -> Result<ModelConfig, Error> {
    let kinds: Vec<String> = settings.required("layer_types")?;
    if let Some(other) = kinds.iter().find(|own| !matches!(own.as_str(), "attention" | "full_attention")) {
        return Err(
            settings.invalid("layer_types", format!("has {other:?}; temper has only Granite's dense models"))
        );
    }
    if settings.get("num_local_experts")? != Some(0) {
        return Err(settings.unsupported("num_local_experts"));
    }
    if settings.get::<String>("position_embedding_type")?.as_deref() != Some("rope") {
        return Err(settings.unsupported("position_embedding_type"));
    }
    let (decoder, width) =
        (Decoder::read(settings, None)?, settings.size("shared_intermediate_size", Some(1024))?);
    let model = scaled(&Decoder { mlp_width: width, ..decoder }, settings, |layer| {
        let hidden = layer.decoder.hidden;
        let input = layer.linear("shared_mlp.input_linear", "ffn_gate", [2 * width, hidden]);
        MlpConfig {
            gate_up: vec![MatrixSpec { gguf_names: vec!["ffn_gate", "ffn_up"], ..input }],
            down: layer.linear("shared_mlp.output_linear", "ffn_down", [hidden, width]),
            ..layer.mlp()
        }
    })?;
    // In the 350M model, one short question takes an MLP's inner values to 65,449, and f16 ends at 65,504.
    Ok(ModelConfig { overflows_f16: true, ..model })
}

fn scaled(
    decoder: &Decoder,
    settings: &Settings,
    mlp: impl Fn(Layer<'_>) -> MlpConfig,
) -> Result<ModelConfig, Error> {
    let (mut gguf, has_bias) = (decoder.gguf("granite"), settings.flag("attention_bias")?);
    let mut number = |key, gguf_key| {
        settings.positive(key, Some(1.0)).inspect(|own| gguf.add_float(gguf_key, *own)).map(|own| own as f32)
    };
    let (scale, branch_scale) = (
        number("attention_multiplier", "attention.scale")?,
        number("residual_multiplier", "residual_scale")?,
    );
    let embedding_scale = number("embedding_multiplier", "embedding_scale")?;
    let logit_scale = number("logits_scaling", "logit_scale")?.recip();
    let model = decoder.model(gguf, |layer| {
        let attention = AttentionConfig { scale: Some(scale), ..llama::attention(layer) };
        let mut own = layer.assemble(attention.with_biases(has_bias, has_bias), mlp(layer));
        (own.mixer_residual.scale, own.mlp_residual.scale) = (branch_scale, branch_scale);
        own
    });
    // NEFTune's noise joins the embeddings before their scale.
    Ok(ModelConfig { embedding_scale, noise_scale: embedding_scale, logit_scale, ..model })
}
