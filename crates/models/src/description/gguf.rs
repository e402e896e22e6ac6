//! A model as llama.cpp's settings. What it would compute differently is refused, or warned of.

use std::f64::consts::TAU;

use super::rope::{Rope, Scaling, yarn_gain};

/// What a GGUF file says of a model, apart from its tensors and its tokenizer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GgufConfig {
    /// llama.cpp's name for the architecture, which also goes before each key.
    pub architecture: &'static str,
    /// Keys and their values, in the file's order.
    pub settings: Vec<(&'static str, GgufValue)>,
    /// What each rotary frequency is divided by, where llama.cpp takes that as a tensor.
    pub rope_divisors: Option<Vec<f32>>,
    /// Where llama.cpp's answers will differ from the model's.
    pub warnings: Vec<String>,
    /// The kind of model that this is, if llama.cpp cannot run it.
    pub refusal: Option<String>,
}

/// A setting's value.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum GgufValue {
    Size(usize),
    Float(f32),
    Text(&'static str),
    Integers(Vec<i32>),
}

impl GgufConfig {
    pub(crate) fn new(architecture: &'static str) -> Self {
        Self { architecture, settings: Vec::new(), rope_divisors: None, warnings: Vec::new(), refusal: None }
    }

    /// Sizes go before the first number that is not one.
    pub(crate) fn add_sizes(&mut self, sizes: &[(&'static str, usize)]) {
        let floats = self.settings.iter().position(|(_, value)| matches!(value, GgufValue::Float(_)));
        let place = floats.unwrap_or(self.settings.len());
        self.settings.splice(place..place, sizes.iter().map(|&(key, size)| (key, GgufValue::Size(size))));
    }

    pub(crate) fn add_float(&mut self, key: &'static str, value: f64) {
        self.settings.push((key, GgufValue::Float(value as f32)));
    }

    /// `what` ends the sentence "llama.cpp cannot run". The first refusal stands.
    pub(crate) fn refuse_if(&mut self, is_refused: bool, what: &str) {
        if is_refused {
            self.refusal.get_or_insert_with(|| what.into());
        }
    }

    pub(crate) fn add_rope(&mut self, rope: &Rope) {
        self.add_float("rope.freq_base", rope.theta);
        let mut scaled = |kind, factor| {
            self.settings.push(("rope.scaling.type", GgufValue::Text(kind)));
            self.add_float("rope.scaling.factor", factor);
        };
        match rope.scaling {
            Scaling::None => {}
            Scaling::Linear { factor } => scaled("linear", factor),
            Scaling::Yarn { factor, context, gain, betas, truncates } => {
                scaled("yarn", factor);
                self.settings
                    .push(("rope.scaling.original_context_length", GgufValue::Size(context as usize)));
                // llama.cpp applies YaRN's usual gain itself, and multiplies that by this setting.
                if let Some(gain) = gain {
                    self.add_float("rope.scaling.attn_factor", gain / yarn_gain(factor, 1.0));
                }
                for ((end, own), usual) in ["fast", "slow"].into_iter().zip(betas).zip(Scaling::USUAL_BETAS) {
                    self.warnings.extend((own != usual).then(|| {
                        format!("run llama.cpp with --yarn-beta-{end} {own}, which a file cannot set")
                    }));
                }
                if !truncates {
                    self.warnings
                        .push("llama.cpp rounds the ends of YaRN's ramp, which this model does not".into());
                }
            }
            Scaling::Llama3 { factor, context, turns: [low, high] } => {
                let pairs = rope.frequencies.len();
                let divisor = |pair: usize| {
                    let turns = context / TAU / rope.theta.powf(pair as f64 / pairs as f64);
                    let slowed = ((high - turns) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - slowed + slowed / factor).recip() as f32
                };
                self.rope_divisors = Some((0..pairs).map(divisor).collect());
            }
        }
    }
}
