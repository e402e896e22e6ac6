//! The rotary embedding's frequencies.

use std::f32::consts::TAU;

use crate::Error;
use crate::json::Settings;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rope {
    /// One for each pair of a head's elements that turns, in f32 as transformers has them.
    pub frequencies: Vec<f32>,
    /// What the turned elements are multiplied by.
    pub gain: f32,
}

impl Rope {
    /// For heads of `head_size`. Text has one position, so the multimodal sections make no difference.
    pub fn read(config: &Settings, head_size: usize) -> Result<Self, Error> {
        // transformers 5 keeps everything in `rope_parameters`; earlier releases spread it out.
        let parameters = config.child("rope_scaling")?.or(config.child("rope_parameters")?);
        let parameters = parameters.as_ref().unwrap_or(config);
        let key = "partial_rotary_factor";
        let share = parameters.positive(key, Some(config.positive(key, Some(1.0))?))?;
        let size = (head_size as f64 * share) as usize;
        if !(2..=head_size).contains(&size) || !size.is_multiple_of(2) {
            return Err(
                parameters.invalid(key, format!("leaves {size} of a head's {head_size} elements to turn"))
            );
        }
        let theta =
            parameters.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))? as f32;
        let plain = (0..size / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / size as f32));

        let key = if parameters.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        let number = |key| parameters.positive(key, None).map(|number| number as f32);
        let (frequencies, gain) = match parameters.get::<String>(key)?.as_deref() {
            None | Some("default") => (plain.collect(), 1.0),
            Some("linear") => {
                let factor = number("factor")?;
                (plain.map(|frequency| frequency / factor).collect(), 1.0)
            }
            Some("yarn") => yarn(config, parameters, theta.into(), plain.collect())?,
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
                (plain.map(slowed).collect(), 1.0)
            }
            Some(_) => return Err(parameters.unsupported(key)),
        };
        Ok(Self { frequencies, gain })
    }
}

/// YaRN (Peng et al., 2023) blends by the pair's index, and sharpens attention to suit the length.
fn yarn(
    config: &Settings,
    parameters: &Settings,
    theta: f64,
    plain: Vec<f32>,
) -> Result<(Vec<f32>, f32), Error> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let longest: Option<f64> = config.get("max_position_embeddings")?;
    let context = config.positive(ORIGINAL, parameters.get(ORIGINAL)?.or(longest))?;
    let factor = parameters.positive("factor", longest.map(|longest| longest / context))?;
    let optional = |key| parameters.get::<f64>(key).map(|value| value.filter(|value| *value > 0.0));
    let sharpening = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
    let gain = match (optional("mscale")?, optional("mscale_all_dim")?) {
        (Some(own), Some(all)) => sharpening(own) / sharpening(all),
        _ => sharpening(1.0),
    };

    // The pair that turns this many times within the original context.
    let pair = |turns: f64| plain.len() as f64 * (context / (turns * f64::from(TAU))).ln() / theta.ln();
    let (mut low, mut high) =
        (pair(optional("beta_fast")?.unwrap_or(32.0)), pair(optional("beta_slow")?.unwrap_or(1.0)));
    if parameters.get("truncate")?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min((2 * plain.len() - 1) as f64));
    let blended = |(index, frequency): (usize, &f32)| {
        let slowed =
            ((index as f64 - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0) as f32;
        frequency / factor as f32 * slowed + frequency * (1.0 - slowed)
    };
    Ok((
        plain.iter().enumerate().map(blended).collect(),
        parameters.positive("attention_factor", Some(gain))? as f32,
    ))
}
