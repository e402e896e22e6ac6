//! Qwen2 and Qwen2.5: biases on the queries, keys and values.

use super::family::Family;
use super::standard::{Decoder, sliding_window};
use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) const FAMILY: Family = Family::new("qwen2", describe);

fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let decoder = Decoder::read(settings, None)?;
    let (windows, mut gguf) = (windows(&decoder, settings)?, decoder.gguf("qwen2"));
    gguf.refuse_if(decoder.has_own_head_size(), "a Qwen2 with a `head_dim` of its own");
    Ok(decoder.model(gguf, |layer| {
        layer.assemble(layer.attention().with_biases(true, false).within(windows[layer.index]), layer.mlp())
    }))
}

/// Each layer's window. If it is switched on, it is for those that `layer_types` names, or for the upper ones.
pub(super) fn windows(decoder: &Decoder, settings: &Settings) -> Result<Vec<Option<usize>>, Error> {
    let sliding = decoder.layers_of_type(settings, "sliding_attention")?;
    if !settings.flag("use_sliding_window")? {
        return match sliding {
            Some(sliding) if sliding.contains(&true) => {
                Err(settings.invalid("layer_types", "has sliding layers, but `use_sliding_window` is off"))
            }
            _ => Ok(vec![None; decoder.layers]),
        };
    }
    let (first, window) = (settings.get("max_window_layers")?.unwrap_or(28), sliding_window(settings)?);
    let slides = |layer: usize| sliding.as_ref().map_or(layer >= first, |sliding| sliding[layer]);
    Ok((0..decoder.layers).map(|layer| window.filter(|_| slides(layer))).collect())
}
