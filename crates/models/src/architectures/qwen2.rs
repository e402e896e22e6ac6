//! Qwen2 and Qwen2.5: biases on the queries, keys and values.

use crate::json::Settings;
use crate::{Error, ModelConfig};

pub(super) fn describe(settings: &Settings) -> Result<ModelConfig, Error> {
    let mut model = ModelConfig::standard(settings, None)?;
    model.attention.input_bias = true;
    slide_upper_layers(&mut model, settings)?;
    Ok(model)
}

/// If it is switched on, the window is for the layers that `layer_types` names, or for the upper ones.
pub(super) fn slide_upper_layers(model: &mut ModelConfig, settings: &Settings) -> Result<(), Error> {
    let sliding = model.layers_of_type(settings, "sliding_attention")?;
    if !settings.flag("use_sliding_window")? {
        return match sliding {
            Some(sliding) if sliding.contains(&true) => {
                Err(settings.invalid("layer_types", "has sliding layers, but `use_sliding_window` is off"))
            }
            _ => Ok(()),
        };
    }
    let first = settings.get("max_window_layers")?.unwrap_or(28);
    model.slide(settings, |layer| sliding.as_ref().map_or(layer >= first, |sliding| sliding[layer]))
}
