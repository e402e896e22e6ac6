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
    /// LongRoPE: the most tokens of a sequence that has those frequencies, and the ones of a longer sequence.
    pub long: Option<(usize, Vec<f32>)>,
    pub(crate) theta: f64,
    pub(super) scaling: Scaling,
}

/// How the frequencies are slowed by up to `factor`, for more tokens than the original `context`.
#[derive(Debug, Clone, PartialEq)]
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
    /// Only this `share` of the pairs turns, each as it would if all did.
    Proportional {
        factor: f64,
        share: f64,
    },
    /// LongRoPE (Ding et al., 2024) has a divisor for each pair within the context, and another beyond it.
    Long {
        context: usize,
        gain: f64,
        divisors: [Vec<f32>; 2],
    },
}

pub(super) fn yarn_gain(factor: f64, weight: f64) -> f64 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

/// The positions in which one of a head's `pairs` turns by a radian, before any scaling.
fn period(theta: f32, pair: usize, pairs: usize) -> f32 {
    theta.powf((2 * pair) as f32 / (2 * pairs) as f32)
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
        let scaling = Scaling::read(config, parameters, share)?;
        let is_whole = matches!(scaling, Scaling::Proportional { .. }) && share <= 1.0;
        let size = if is_whole { head_size } else { (head_size as f64 * share) as usize };
        if !(2..=head_size).contains(&size) || !size.is_multiple_of(2) {
            return Err(
                parameters.invalid(key, format!("leaves {size} of a head's {head_size} elements to turn"))
            );
        }
        let theta =
            parameters.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))?;
        let mut long = None;
        if let Scaling::Long { context, divisors, .. } = &scaling {
            if divisors
                .iter()
                .any(|own| own.len() != size / 2 || own.iter().any(|own| !own.is_normal() || *own < 0.0))
            {
                let cause = format!("and `long_factor` must each be {} positive numbers", size / 2);
                return Err(parameters.invalid("short_factor", cause));
            }
            let slowed =
                |(pair, divisor): (usize, &f32)| 1.0 / (divisor * period(theta as f32, pair, size / 2));
            long = Some((*context, divisors[1].iter().enumerate().map(slowed).collect()));
        }
        let frequencies = (0..size / 2).map(|pair| scaling.frequency(theta as f32, pair, size / 2)).collect();
        let gain = match scaling {
            Scaling::Long { gain, .. } => gain as f32,
            Scaling::Yarn { factor, gain, .. } => gain.unwrap_or(yarn_gain(factor, 1.0)) as f32,
            _ => 1.0,
        };
        Ok(Self { frequencies, gain, long, theta, scaling })
    }

    /// The elements of a head that turn.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

impl Scaling {
    pub const USUAL_BETAS: [f64; 2] = [32.0, 1.0];

    fn read(config: &Settings, parameters: &Settings, share: f64) -> Result<Self, Error> {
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
            Some("proportional") => {
                Ok(Self::Proportional { factor: parameters.positive("factor", Some(1.0))?, share })
            }
            Some("longrope" | "su") => {
                let longest: Option<f64> = config.get("max_position_embeddings")?;
                let context = config.size(ORIGINAL, parameters.get(ORIGINAL)?)?;
                let factor =
                    parameters.positive("factor", longest.map(|longest| longest / context as f64))?;
                let usual = (1.0 + factor.max(1.0).ln() / (context as f64).ln()).sqrt();
                let divisors = [parameters.required("short_factor")?, parameters.required("long_factor")?];
                Ok(Self::Long {
                    context,
                    gain: parameters.positive("attention_factor", Some(usual))?,
                    divisors,
                })
            }
            Some(_) => Err(parameters.unsupported(key)),
        }
    }

    /// That of one of a head's `pairs`.
    fn frequency(&self, theta: f32, pair: usize, pairs: usize) -> f32 {
        let plain = 1.0 / period(theta, pair, pairs);
        match *self {
            Self::Proportional { share, .. } if pair >= (share * pairs as f64) as usize => 0.0,
            Self::Long { ref divisors, .. } => 1.0 / (divisors[0][pair] * period(theta, pair, pairs)),
            Self::None => plain,
            Self::Linear { factor } | Self::Proportional { factor, .. } => plain / factor as f32,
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
