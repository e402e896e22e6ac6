//! SmolLM3: Llama, with no rotary embedding in every fourth layer.

use serde_json::json;

use super::family::Family;
use super::llama;
use super::standard::Decoder;
use super::windows::all_but_every;
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("smollm3", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let defaults = json!({"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true});
    let settings = &settings.with_defaults(defaults);
    settings.only("use_sliding_window", false)?;
    let decoder = Decoder::read(settings, None)?;
    decoder.layers_of_type(settings, "full_attention")?;
    let (attention_bias, mlp_bias) = (settings.flag("attention_bias")?, settings.flag("mlp_bias")?);
    let turns = match settings.get::<Vec<u8>>("no_rope_layers")? {
        Some(listed) if listed.len() < decoder.layers => {
            return Err(settings.invalid("no_rope_layers", "is too short"));
        }
        Some(listed) => listed[..decoder.layers].iter().map(|own| *own != 0).collect(),
        None => all_but_every(settings.size("no_rope_layer_interval", Some(4))?, decoder.layers),
    };
    let mut gguf = decoder.gguf("smollm3");
    gguf.refuse_if(turns != all_but_every(4, decoder.layers), "a SmolLM3 with other `no_rope_layers`");
    gguf.refuse_if(attention_bias || mlp_bias, "a SmolLM3 with biases");
    Ok(decoder.model(gguf, |layer| {
        let mut attention = llama::attention(layer).with_biases(attention_bias, attention_bias);
        attention.rope.take_if(|_| !turns[layer.index]);
        layer.assemble(attention, layer.mlp().with_biases(mlp_bias))
    }))
}
