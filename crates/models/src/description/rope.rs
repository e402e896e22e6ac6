//! The rotary embedding's frequencies.

use std::f32::consts::TAU;

use crate::Error;
use crate::json::Settings;

/// A rotary embedding.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// One for each pair of a head's elements that turns, in f32 as transformers has them.
    pub frequencies: Vec<f32>,
    /// What the turned elements are multiplied by.
    pub gain: f32,
    pub(super) theta: f64,
    pub(super) scaling: Scaling,
}

/// How the frequencies are slowed by up to `factor`, for more tokens than the original `context`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// YaRN (Peng et al., 2023) blends by the pair's index, and sharpens attention to suit the length.
    Yarn {
        factor: f64,
        context: f64,
        /// In place of the usual one.
        gain: Option<f64>,
        /// The turns within the context of the fastest pair that is blended, and of the slowest.
        betas: [f64; 2],
        truncates: bool,
    },
    /// Pairs that turn few times within the context are slowed by the whole factor, those that turn often
    /// are left alone, and those between the two numbers of `turns` are blended.
    Llama3 {
        factor: f64,
        context: f64,
        turns: [f64; 2],
    },
}

pub(super) fn yarn_gain(factor: f64, weight: f64) -> f64 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

impl Rope {
    /// For heads of `head_size`. Text has one position, so the multimodal sections make no difference.
    pub(crate) fn read(config: &Settings, head_size: usize) -> Result<Self, Error> {
        // transformers 5 keeps everything in `rope_parameters`; earlier releases spread it out.
        let parameters = config.child("rope_scaling")?.or(config.child("rope_parameters")?);
        Self::from_parameters(config, parameters.as_ref().unwrap_or(config), head_size)
    }

    /// One of a model's embeddings. What `parameters` leave out is taken from `config`.
    pub(crate) fn from_parameters(
        config: &Settings,
        parameters: &Settings,
        head_size: usize,
    ) -> Result<Self, Error> {
        let key = "partial_rotary_factor";
        let share = parameters.positive(key, Some(config.positive(key, Some(1.0))?))?;
        let size = (head_size as f64 * share) as usize;
        if !(2..=head_size).contains(&size) || !size.is_multiple_of(2) {
            return Err(
                parameters.invalid(key, format!("leaves {size} of a head's {head_size} elements to turn"))
            );
        }
        let theta =
            parameters.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))?;
        let scaling = Scaling::read(config, parameters)?;
        let frequencies = (0..size / 2).map(|pair| scaling.frequency(theta as f32, pair, size / 2)).collect();
        let gain = match scaling {
            Scaling::Yarn { factor, gain, .. } => gain.unwrap_or(yarn_gain(factor, 1.0)) as f32,
            _ => 1.0,
        };
        Ok(Self { frequencies, gain, theta, scaling })
    }

    /// The elements of a head that turn.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

impl Scaling {
    pub const USUAL_BETAS: [f64; 2] = [32.0, 1.0];

    fn read(config: &Settings, parameters: &Settings) -> Result<Self, Error> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let key = if parameters.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        let number = |key| parameters.positive(key, None);
        let optional = |key| parameters.get::<f64>(key).map(|value| value.filter(|value| *value > 0.0));
        match parameters.get::<String>(key)?.as_deref() {
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: number("factor")? }),
            Some("yarn") => {
                let longest: Option<f64> = config.get("max_position_embeddings")?;
                let context = config.positive(ORIGINAL, parameters.get(ORIGINAL)?.or(longest))?;
                let factor = parameters.positive("factor", longest.map(|longest| longest / context))?;
                let weights = optional("mscale")?.zip(optional("mscale_all_dim")?);
                let weighted = weights.map(|(own, all)| yarn_gain(factor, own) / yarn_gain(factor, all));
                let gain = parameters.get("attention_factor")?.or(weighted);
                let gain =
                    gain.map(|gain| parameters.positive("attention_factor", Some(gain))).transpose()?;
                let [fast, slow] = Self::USUAL_BETAS;
                let betas = [optional("beta_fast")?.unwrap_or(fast), optional("beta_slow")?.unwrap_or(slow)];
                let truncates = parameters.get("truncate")?.unwrap_or(true);
                Ok(Self::Yarn { factor, context, gain, betas, truncates })
            }
            Some("llama3") => {
                let (factor, context) = (number("factor")?, number(ORIGINAL)?);
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                if high as f32 <= low as f32 {
                    return Err(parameters.invalid("high_freq_factor", "must be above `low_freq_factor`"));
                }
                Ok(Self::Llama3 { factor, context, turns: [low, high] })
            }
            Some(_) => Err(parameters.unsupported(key)),
        }
    }

    /// That of one of a head's `pairs`.
    fn frequency(self, theta: f32, pair: usize, pairs: usize) -> f32 {
        let plain = 1.0 / theta.powf((2 * pair) as f32 / (2 * pairs) as f32);
        match self {
            Self::None => plain,
            Self::Linear { factor } => plain / factor as f32,
            Self::Yarn { factor, context, betas, truncates, .. } => {
                let [low, high] = betas.map(|turns| {
                    pairs as f64 * (context / (turns * f64::from(TAU))).ln() / f64::from(theta).ln()
                });
                let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min((2 * pairs - 1) as f64));
                let ramp = if high == low { 1e-3 } else { high - low };
                let slowed = ((pair as f64 - low) / ramp).clamp(0.0, 1.0) as f32;
                plain / factor as f32 * slowed + plain * (1.0 - slowed)
            }
            Self::Llama3 { factor, context, turns } => {
                let [low, high] = turns.map(|turns| turns as f32);
                let kept = ((context as f32 / (TAU / plain) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * plain / factor as f32 + kept * plain
            }
        }
    }
}
