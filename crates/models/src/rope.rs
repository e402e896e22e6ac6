//! The rotary embedding's frequencies.

use std::f32::consts::TAU;

use crate::Error;
use crate::json::Settings;

/// One frequency for each pair of a head's `size` elements, in f32 as transformers has them.
pub(crate) fn frequencies(config: &Settings, size: usize) -> Result<Vec<f32>, Error> {
    // transformers 5 keeps everything in `rope_parameters`; earlier releases spread it out.
    let parameters = config.child("rope_scaling")?.or(config.child("rope_parameters")?);
    let parameters = parameters.as_ref().unwrap_or(config);
    config.only("partial_rotary_factor", 1.0)?;
    parameters.only("partial_rotary_factor", 1.0)?;
    let theta =
        parameters.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))? as f32;
    let plain = (0..size / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / size as f32));

    let key = if parameters.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    let number = |key| parameters.positive(key, None).map(|number| number as f32);
    match parameters.get::<String>(key)?.as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("llama3") => {
            let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            if high <= low {
                return Err(parameters.invalid("high_freq_factor", "must be above `low_freq_factor`"));
            }
            // Pairs that turn few times within the original context are slowed by the whole factor,
            // those that turn often are left alone, and those between are blended.
            let slowed = |frequency: f32| {
                let kept = ((context / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            Ok(plain.map(slowed).collect())
        }
        Some(_) => Err(parameters.unsupported(key)),
    }
}
