//! What a run would choose and need.

use std::path::Path;

use engine::Device;
use models::ModelConfig;

use super::validate::validate_steps;
use crate::inputs::ModelSource;
use crate::job::{Job, Resolved, with_defaults};
use crate::memory::{Budget, Load};
use crate::methods;
use crate::{DeviceChoice, Event, Events, MemoryPlan, Result, TrainConfig};

/// Works out what [`train`](crate::train()) would choose and need.
///
/// The model may be a bare `config.json`. Without a dataset or a tokenizer, every example is taken to be
/// `max_length` long. With `memory`, the device need not be there: it is a GPU unless it is `cpu`.
pub fn plan(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<MemoryPlan> {
    let events: Events<'_> = &mut on_event;
    let config = &super::synth::foresee(config, events)?;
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
    validate_steps(&config)?;
    let mut method = config.method.implementation();
    let config = with_defaults(&config, &*method, events)?;
    config.parallel.idle_option().map(Event::Warning).into_iter().for_each(&mut *events);
    // A plan starts none of the user's programs, and so cannot know their rewards' names.
    if config.objective.grpo.reward_command.is_empty() && !config.objective.grpo.needs_python() {
        methods::start(&mut *method, &config, events)?;
        methods::check_metric(&config, &*method)?;
    }
    let device = match config.memory {
        Some(_) if config.model.device != DeviceChoice::Cpu => None,
        _ => Some(Device::choose(config.model.device)?.0),
    };
    let (model, weights) = match config.model.model.as_deref().map(Path::new).filter(|_| !has_data) {
        Some(path) if path.exists() => {
            let folder = if path.ends_with("config.json") { path.with_file_name(".") } else { path.into() };
            (ModelConfig::load(path)?, Some(folder))
        }
        _ => {
            let source = ModelSource::open(&config.model, events)?;
            if has_data {
                let config = Resolved::new(config, method.task(), &source, events)?;
                let job = Job::read(config, &*method, &source, events)?;
                let load = Load::of(&job.config, &job.workload, Some(&job.train));
                return Ok(MemoryPlan::new(&Budget::of_job(&job, &source, device)?, load, Some(job.steps)));
            }
            let weights = source.weights_at_hand();
            (source.config, weights)
        }
    };
    // With no tokenizer to ask, each word is taken for a token of its own.
    let (workload, mut lora) = (method.workload(&config), config.lora.config()?);
    lora.embedding_tokens =
        (0..(config.lora.trainable_tokens.len() + config.lora.add_tokens.len()) as u32).collect();
    lora.head_tokens.clone_from(&lora.embedding_tokens);
    let budget = Budget::new(&config, &workload, (&model, weights.as_deref()), &lora, device)?;
    Ok(MemoryPlan::new(&budget, Load::of(&config, &workload, None), None))
}
