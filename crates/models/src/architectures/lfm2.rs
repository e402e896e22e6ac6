//! LFM2 and LFM2.5: mostly gated short convolutions, and attention between.

use serde_json::json;

use super::family::Family;
use super::standard::{Decoder, Layer};
use crate::description::{
    AttentionConfig, ConvolutionConfig, GgufValue, LayerConfig, MixerConfig, MlpConfig, QueryKeyNorms,
};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("lfm2", describe);

const MAX_TAPS: usize = 64;

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    settings.only("conv_bias", false)?;
    let tied = settings.get("tie_embedding")?.or(settings.get("tie_word_embeddings")?).unwrap_or(true);
    let own = json!({
        "intermediate_size": mlp_width(settings)?, "rms_norm_eps": settings.positive("norm_eps", Some(1e-5))?,
        "tie_word_embeddings": tied, "rope_theta": 1e6, "num_key_value_heads": 8,
    });
    let plain = settings.without("intermediate_size").without("rms_norm_eps").without("tie_word_embeddings");
    let (decoder, taps) =
        (Decoder::read(&plain.with_defaults(own), None)?, settings.size("conv_L_cache", Some(3))?);
    if !(2..=MAX_TAPS).contains(&taps) {
        return Err(settings.unsupported("conv_L_cache"));
    }
    let attending = settings.get::<Vec<usize>>("full_attn_idxs")?;
    let is_listed = |index| attending.as_ref().is_none_or(|listed| listed.contains(&index));
    let convolves = decoder.layers_of_type(settings, "conv")?;
    let convolves = convolves.unwrap_or_else(|| (0..decoder.layers).map(|index| !is_listed(index)).collect());

    let mut gguf = decoder.gguf("lfm2");
    gguf.add_sizes(&[("shortconv.l_cache", taps)]);
    let keys = convolves.iter().map(|own| if *own { 0 } else { decoder.heads.keys as i32 });
    gguf.set("attention.head_count_kv", GgufValue::Integers(keys.collect()));
    gguf.refuse_if(decoder.has_own_head_size(), "an LFM2 with a `head_dim` of its own");
    let mut model = decoder.model(gguf, |layer| {
        let mixer = if convolves[layer.index] { convolution(layer, taps) } else { attention(layer).into() };
        LayerConfig {
            mixer_residual: layer.pre_norm("operator_norm", "attn_norm"),
            mlp_residual: layer.pre_norm("ffn_norm", "ffn_norm"),
            ..layer.assemble(mixer, mlp(layer))
        }
    });
    model.norm.weight.name = "model.embedding_norm.weight".into();
    model.norm.weight.gguf_names = vec!["token_embd_norm.weight".into()];
    Ok(model)
}

/// The stated width is that of an MLP with no gate, unless the config says otherwise.
fn mlp_width(settings: &Settings) -> Result<usize, Error> {
    const MULTIPLIER: &str = "block_ffn_dim_multiplier";
    let stated = settings.size("block_ff_dim", settings.get("intermediate_size")?)?;
    if settings.get("block_auto_adjust_ff_dim")? == Some(false) {
        return Ok(stated);
    }
    let Some(multiplier) = settings.with_defaults(json!({MULTIPLIER: 1})).get::<f64>(MULTIPLIER)? else {
        return Ok(2 * stated / 3);
    };
    let width = (multiplier * (2 * stated / 3) as f64) as u32 as usize;
    Ok(width.next_multiple_of(settings.size("block_multiple_of", Some(256))?))
}

fn mlp(layer: Layer<'_>) -> MlpConfig {
    let mut own = layer.mlp();
    for (matrix, name) in own.gate_up.iter_mut().chain([&mut own.down]).zip(["w1", "w3", "w2"]) {
        matrix.name = layer.full_name(&format!("feed_forward.{name}"));
    }
    own
}

fn attention(layer: Layer<'_>) -> AttentionConfig {
    let (mut own, size) = (layer.attention(), layer.decoder.heads.size);
    own.output.name = layer.full_name("self_attn.out_proj");
    let norms = QueryKeyNorms::EachHead([
        layer.norm("self_attn.q_layernorm", "attn_q_norm", size),
        layer.norm("self_attn.k_layernorm", "attn_k_norm", size),
    ]);
    AttentionConfig { norms: Some(norms), ..own }
}

fn convolution(layer: Layer<'_>, taps: usize) -> MixerConfig {
    let hidden = layer.decoder.hidden;
    MixerConfig::Convolution(Box::new(ConvolutionConfig {
        input: layer.linear("conv.in_proj", "shortconv.in_proj", [3 * hidden, hidden]),
        taps: layer.vector("conv.conv.weight", "shortconv.conv.weight", &[hidden, 1, taps]),
        output: layer.linear("conv.out_proj", "shortconv.out_proj", [hidden, hidden]),
    }))
}
