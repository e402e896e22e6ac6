//! The loss on held-out data.

use std::collections::BTreeMap;
use std::fmt;

use chat_data::{Dataset, Order};
use objectives::{CrossEntropy, Objective};
use serde::Serialize;

use crate::data::Reader;
use crate::device::Device;
use crate::event::{Events, grouped};
use crate::source::Source;
use crate::{Batch, EvalConfig, Event, Phase, Result, Trainer};

/// How well a model does on a dataset.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss over all supervised tokens.
    pub loss: f64,
    /// The supervised tokens.
    pub num_tokens: u64,
    /// The examples.
    pub num_examples: u64,
    /// The method's own metrics, such as `perplexity`.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, value)| write!(formatter, ", {name} {value:.4}"))?;
        write!(formatter, " ({} tokens of {} examples)", grouped(self.num_tokens), grouped(self.num_examples))
    }
}

/// Measures a model, with or without an adapter, on a dataset.
pub fn evaluate(config: &EvalConfig, mut on_event: impl FnMut(Event)) -> Result<Evaluation> {
    let events: Events<'_> = &mut on_event;
    config.validate()?;
    let device = Device::choose(config.model.device)?;
    let source = Source::open(&config.model, events)?;
    let reader =
        Reader { source: &source, options: &config.data, task: config.method.task(), seed: config.seed };
    let dataset = reader.for_evaluation(&config.dataset, events)?;
    let trainer = Trainer::from_source(source, device, &config.model, events)?;
    measure(&trainer, &dataset, config.per_device_eval_batch_size, events)
}

pub(crate) fn measure(
    trainer: &Trainer,
    dataset: &Dataset,
    batch_size: usize,
    events: Events<'_>,
) -> Result<Evaluation> {
    let (plan, mut sum, mut num_tokens) = (dataset.plan(Order::Sequential, batch_size), 0.0, 0);
    for (done, examples) in (1..).zip(plan.iter()) {
        let batch: Batch = examples.iter().map(|index| dataset.example(*index).sequence).collect();
        let log_probs = trainer.log_probs(&batch)?;
        sum += CrossEntropy.loss(&log_probs.iter().map(Vec::as_slice).collect::<Vec<_>>()).sum;
        num_tokens += batch.supervised_tokens() as u64;
        events(Event::Progress { phase: Phase::Evaluating, done, total: plan.len() as u64 });
    }
    let loss = sum / num_tokens as f64;
    Ok(Evaluation {
        loss,
        num_tokens,
        num_examples: dataset.len() as u64,
        metrics: [("perplexity".into(), loss.exp())].into(),
    })
}
