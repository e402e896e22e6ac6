//! How far an export's predictions are from the adapter's own.

use std::fmt;

use chat_data::{Dataset, Task};
use engine::{Device, Purpose};
use serde::Serialize;

use crate::inputs::{ModelSource, Reader};
use crate::text::grouped;
use crate::{Batch, Event, Events, ExportConfig, ModelOptions, Phase, Quantization, Result, Trainer};

/// An export beside the adapter on its base, over the supervised tokens of a dataset.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputDrift {
    /// The adapter's loss.
    pub adapter_loss: f64,
    /// The export's.
    pub loss: f64,
    /// The mean distance between their log-probabilities of a token.
    pub log_prob_difference: f64,
    /// The tokens.
    pub num_tokens: u64,
}

impl fmt::Display for OutputDrift {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { adapter_loss, loss, log_prob_difference, num_tokens } = self;
        write!(
            formatter,
            "loss {loss:.4} against the adapter's {adapter_loss:.4} ({:+.2}%); \
             log-probabilities differ by {log_prob_difference:.4} on average ({} tokens)",
            100.0 * (loss / adapter_loss - 1.0),
            grouped(*num_tokens)
        )
    }
}

/// What a comparison needs. It is made before the export, so that faults in it show first.
pub(super) struct Comparison {
    dataset: Dataset,
    device: (Device, String),
}

impl Comparison {
    pub fn new(config: &ExportConfig, source: &ModelSource, events: Events<'_>) -> Result<Self> {
        let (options, seed) =
            source.inherit((&config.data_options(), None), Task::default(), &config.dataset, events)?;
        let reader = Reader { source, options: &options, task: Task::default(), seed: seed.unwrap_or(0) };
        let dataset = reader.for_evaluation(&config.dataset, events)?;
        Ok(Self { dataset, device: Device::choose_leniently(config.model.device)? })
    }

    pub fn run(&self, config: &ExportConfig, source: ModelSource, events: Events<'_>) -> Result<OutputDrift> {
        let own = self.log_probs(source, &config.model, events)?;
        let mut options = ModelOptions::new(config.output_dir.to_string_lossy());
        options.dtype = config.model.dtype;
        let mut exported = ModelSource::open(&options, events)?;
        exported.quantization = Quantization::None;
        let found = self.log_probs(exported, &options, events)?;

        let mean = |term: fn(f32, f32) -> f32| {
            own.iter().zip(&found).map(|(own, found)| f64::from(term(*own, *found))).sum::<f64>()
                / own.len() as f64
        };
        Ok(OutputDrift {
            adapter_loss: mean(|own, _| -own),
            loss: mean(|_, found| -found),
            log_prob_difference: mean(|own, found| (own - found).abs()),
            num_tokens: own.len() as u64,
        })
    }

    fn log_probs(&self, source: ModelSource, options: &ModelOptions, events: Events<'_>) -> Result<Vec<f32>> {
        let purpose = Purpose { trains: false, samples: false };
        let trainer = Trainer::from_source(source, self.device.clone(), options, purpose, events)?;
        let (mut values, total) = (Vec::new(), self.dataset.len() as u64);
        for index in 0..self.dataset.len() {
            values.extend(
                trainer.log_probs(&Batch::from_iter([self.dataset.example(index).sequence]))?.concat(),
            );
            events(Event::Progress { phase: Phase::Evaluating, done: index as u64 + 1, total });
        }
        Ok(values)
    }
}
