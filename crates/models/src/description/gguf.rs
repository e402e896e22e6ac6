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
    /// Tensors that the checkpoint lacks, such as what each rotary frequency is divided by.
    pub tensors: Vec<(&'static str, Vec<f32>)>,
    /// The matrices, by their names in a block, to which llama.cpp cannot apply a separate adapter.
    pub unadaptable: &'static [&'static str],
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
    Flags(Vec<bool>),
}

impl GgufConfig {
    pub(crate) fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            settings: Vec::new(),
            tensors: Vec::new(),
            unadaptable: &[],
            warnings: Vec::new(),
            refusal: None,
        }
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

    pub(crate) fn has(&self, key: &str) -> bool {
        self.settings.iter().any(|(own, _)| *own == key)
    }

    /// It takes the place of any value that `key` had.
    pub(crate) fn set(&mut self, key: &'static str, value: GgufValue) {
        self.settings.retain(|(own, _)| *own != key);
        self.settings.push((key, value));
    }

    /// The rotary embedding of the layers that have a window, if that is not the others'.
    pub(crate) fn add_window_rope(&mut self, rope: &Rope) {
        self.add_float("rope.freq_base_swa", rope.theta);
        self.refuse_if(rope.scaling != Scaling::None, "rotary scaling in this family's sliding layers");
    }

    /// Only some of llama.cpp's architectures read such a tensor.
    fn add_divisors(&mut self, name: &'static str, divisors: Vec<f32>, (kind, readers): (&str, &[&str])) {
        let what = format!("{} with {kind} rotary scaling", self.architecture);
        self.refuse_if(!readers.contains(&self.architecture), &what);
        self.tensors.push((name, divisors));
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
                let readers = ("llama3", &["llama", "granite", "mistral3"][..]);
                self.add_divisors("rope_freqs.weight", (0..pairs).map(divisor).collect(), readers);
            }
            Scaling::Proportional { factor, .. } => {
                // A divisor this large stops a pair from turning.
                let divisors =
                    rope.frequencies.iter().map(|own| if *own > 0.0 { factor as f32 } else { 1e30 });
                self.add_divisors("rope_freqs.weight", divisors.collect(), ("proportional", &["gemma4"]));
            }
            Scaling::Long { context, gain, ref divisors } => {
                self.set("rope.scaling.original_context_length", GgufValue::Size(context));
                self.add_float("rope.scaling.attn_factor", gain);
                for (name, own) in
                    ["rope_factors_short.weight", "rope_factors_long.weight"].into_iter().zip(divisors)
                {
                    self.add_divisors(name, own.clone(), ("longrope", &["phi3"]));
                }
                self.warnings.push(format!(
                    "llama.cpp chooses LongRoPE's factors by its --ctx-size; give it at most {context} for shorter chats"
                ));
            }
        }
    }
}
