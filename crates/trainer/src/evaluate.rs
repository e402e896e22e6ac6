//! How well a model does on held-out data.

use std::collections::BTreeMap;
use std::fmt;

use chat_data::{Dataset, SpecialTokens};
use serde::{Deserialize, Serialize};

use crate::data::Reader;
use crate::device::Device;
use crate::event::{Events, grouped};
use crate::methods::{self, HeldOut};
use crate::source::Source;
use crate::{EvalConfig, Event, Result, Trainer};

/// Bounds the activations of an evaluation on its own, whatever its batch size.
const PASS_TOKENS: usize = 8192;

/// How well a model does on a dataset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// SFT's mean over all supervised tokens, DPO's mean over pairs, or minus GRPO's mean reward.
    pub loss: f64,
    /// The supervised or sampled tokens.
    pub num_tokens: u64,
    /// The examples.
    pub num_examples: u64,
    /// The method's own metrics, such as `perplexity`, `rewards/accuracies` or `reward`.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl Evaluation {
    pub(crate) fn new(
        loss: f64,
        tokens: usize,
        dataset: &Dataset,
        mut metrics: BTreeMap<String, f64>,
    ) -> Self {
        // JSON has no infinity, and a perplexity can reach it.
        metrics.values_mut().for_each(|value| *value = value.clamp(f64::MIN, f64::MAX));
        Self { loss, num_tokens: tokens as u64, num_examples: dataset.len() as u64, metrics }
    }

    /// The loss or a metric, by name.
    pub fn get(&self, name: &str) -> Option<f64> {
        if name == "loss" { Some(self.loss) } else { self.metrics.get(name).copied() }
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, value)| write!(formatter, ", {name} {value:.4}"))?;
        write!(formatter, " ({} tokens of {} examples)", grouped(self.num_tokens), grouped(self.num_examples))
    }
}

/// Measures a model, with or without an adapter, on a dataset. DPO's reference is the bare model.
pub fn evaluate(config: &EvalConfig, mut on_event: impl FnMut(Event)) -> Result<Evaluation> {
    let events: Events<'_> = &mut on_event;
    config.validate()?;
    let batch_size = config.per_device_eval_batch_size;
    let mut learner =
        methods::learner(config.method, &config.objective, Vec::new(), (config.seed, batch_size), events)?;
    let device = Device::choose(config.model.device)?;
    let source = Source::open(&config.model, events)?;
    let options = methods::data_options(config.method, &config.objective, &config.data);
    let (options, data_seed) =
        source.inherit((&options, config.data_seed), config.method.task(), &config.dataset, events)?;
    let reader = Reader {
        source: &source,
        options: &options,
        task: config.method.task(),
        seed: data_seed.unwrap_or(config.seed),
    };
    let dataset = reader.for_evaluation(&config.dataset, events)?;
    let dataset = if options.skip_invalid { learner.usable(&dataset, events)? } else { dataset };
    learner.check(&dataset, &|tokens| Ok(source.tokenizer.decode(tokens, SpecialTokens::Keep)?), events)?;
    let trainer = Trainer::from_source(source, device, &config.model, events)?;
    learner.evaluate(&trainer, HeldOut { dataset: &dataset, batch_size, pass_tokens: PASS_TOKENS }, events)
}
