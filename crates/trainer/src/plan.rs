//! A run's memory and length, worked out without loading any weights.

use std::fmt;
use std::path::Path;

use chat_data::Order;
use models::ModelConfig;
use serde::Serialize;
use tensor_file::TensorFile;

use crate::budget::{AdapterSize, Budget, Load, MemoryParts, recomputation, size};
use crate::device::Device;
use crate::event::{Events, grouped};
use crate::run::job::{Job, settle};
use crate::source::Source;
use crate::{DeviceChoice, Event, Method, Precision, Result, TrainConfig};

/// What a run would need.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The memory at its peak, by part.
    pub memory: MemoryParts,
    /// Those parts together.
    pub peak_bytes: u64,
    /// The memory that there is, where that is known.
    pub available_bytes: Option<u64>,
    /// Why it would be refused, if it would.
    pub refusal: Option<String>,
    /// Whether layers would be computed again.
    pub gradient_checkpointing: bool,
    /// How many of them.
    pub recomputed_layers: usize,
    /// The model's layers.
    pub layers: usize,
    /// The most tokens in one pass.
    pub micro_batch_tokens: usize,
    /// The longest example that would fit.
    pub longest_context: Option<usize>,
    /// The adapter's parameters.
    pub trainable_parameters: usize,
    /// The optimiser steps, if there is data.
    pub steps: Option<u64>,
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_unknown = |text: Option<String>| text.unwrap_or("unknown".into());
        writeln!(formatter, "peak memory: {}", self.memory)?;
        writeln!(formatter, "available: {}", or_unknown(self.available_bytes.map(size)))?;
        writeln!(formatter, "recomputation: {}", recomputation(self.recomputed_layers, self.layers))?;
        writeln!(formatter, "tokens in a pass: up to {}", grouped(self.micro_batch_tokens as u64))?;
        writeln!(
            formatter,
            "longest context that fits: {}",
            or_unknown(self.longest_context.map(|tokens| grouped(tokens as u64)))
        )?;
        writeln!(formatter, "trainable parameters: {}", grouped(self.trainable_parameters as u64))?;
        write!(formatter, "steps: {}", or_unknown(self.steps.map(grouped)))?;
        self.refusal.iter().try_for_each(|refusal| write!(formatter, "\n{refusal}"))
    }
}

/// Works out what [`train`](crate::train) would choose and need.
///
/// The model may be a bare `config.json`. Without a dataset or a tokenizer, every example is taken to be
/// `max_length` long. With `memory`, the device need not be there: it is a GPU unless it is `cpu`.
pub fn plan(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<Plan> {
    let events: Events<'_> = &mut on_event;
    let config = &crate::synthesis::foresee(config, events)?;
    let (mut config, mut has_data) = (config.clone(), !config.dataset.is_empty());
    if let Some(path) = config.model.model.as_deref().map(Path::new).filter(|path| has_data && path.exists())
    {
        let folder = if path.is_file() { path.with_file_name(".") } else { path.into() };
        let is_its_config = path.is_dir() || path.ends_with("config.json");
        if is_its_config && folder.join("tokenizer.json").exists() {
            config.model.model = Some(folder.to_string_lossy().into_owned());
        } else {
            let notice = "the model has no tokenizer, so the data is not read, and every example counts as --max-length long";
            events(Event::Notice(notice.into()));
            has_data = false;
        }
    }
    let config = settle(
        &TrainConfig {
            dataset: if has_data { config.dataset.clone() } else { vec![Default::default()] },
            ..config.clone()
        },
        events,
    )?;
    let device = match config.memory {
        Some(_) if config.model.device != DeviceChoice::Cpu => None,
        _ => Some(Device::choose(config.model.device)?.0),
    };
    let (model, job) = match config.model.model.as_deref().map(Path::new).filter(|_| !has_data) {
        Some(file) if file.is_file() => (ModelConfig::from_file(file)?, None),
        Some(folder) if folder.is_dir() => (ModelConfig::load(folder)?, None),
        _ => {
            let source = Source::open(&config.model, events)?;
            let job = has_data.then(|| Job::read(config.clone(), &source, events)).transpose()?;
            (source.config, job)
        }
    };
    let config = job.as_ref().map_or(&config, |job| &job.config);
    let (budget, load) = (budget(config, &model, device)?, load(config, job.as_ref()));
    let fit = budget.fit(load);
    Ok(Plan {
        memory: fit.parts,
        peak_bytes: fit.parts.total(),
        available_bytes: budget.available,
        refusal: budget.require(&fit).err().map(|refusal| refusal.to_string()),
        gradient_checkpointing: fit.recomputed_layers > 0,
        recomputed_layers: fit.recomputed_layers,
        layers: model.layers,
        micro_batch_tokens: fit.pass_tokens,
        longest_context: budget.longest_context(),
        trainable_parameters: budget.adapter.parameters,
        steps: job.as_ref().map(|job| job.steps),
    })
}

/// `None` stands for a GPU that is not there.
pub(crate) fn budget<'a>(
    config: &'a TrainConfig,
    model: &'a ModelConfig,
    device: Option<Device>,
) -> Result<Budget<'a>> {
    let (footprint, asked) = (model.footprint(), config.model.dtype);
    let stored = config
        .model
        .adapter
        .as_ref()
        .and_then(|folder| TensorFile::open(&folder.join("adapter_model.safetensors")).ok());
    let adapter = match stored {
        Some(file) => AdapterSize::of_stored(&file),
        None => AdapterSize::of_new(&config.lora.config()?, &footprint),
    };
    Ok(Budget {
        precision: device.map_or(Ok(asked.unwrap_or(Precision::Bf16)), |device| device.precision(asked))?,
        is_gpu: device != Some(Device::Cpu),
        available: config.memory.map(|memory| memory.0).or_else(|| device?.memory_available()),
        config,
        model,
        footprint,
        adapter,
    })
}

/// The largest example and batch: of the first epoch, if there is data.
pub(crate) fn load(config: &TrainConfig, job: Option<&Job>) -> Load {
    let (size, group) = (config.per_device_train_batch_size, config.objective.grpo.num_generations);
    let completion = config.objective.sampling.max_completion_length;
    // What an example adds to a batch, and the part of that which no pass can split.
    let rows = |length: usize| match config.method {
        Method::Sft => [length; 2],
        Method::Dpo => [2 * length; 2],
        Method::Grpo => [length + group * completion, length + completion],
    };
    let count =
        if config.method == Method::Grpo { size * config.gradient_accumulation_steps / group } else { size };
    let Some(job) = job else {
        let [whole, least] = rows(config.data.max_length);
        return Load { longest: least, batch: whole.saturating_mul(count) };
    };
    let lengths: Vec<usize> = job.train.lengths().collect();
    let order = if config.shuffle {
        Order::Shuffled { seed: config.data_seed(), epoch: 0 }
    } else {
        Order::Sequential
    };
    let batches = job.train.plan(order, count);
    let batch = batches
        .iter()
        .map(|examples| examples.iter().map(|index| rows(lengths[*index])[0]).sum())
        .max()
        .unwrap_or(0);
    Load { longest: rows(job.train.summary().longest)[1], batch }
}
