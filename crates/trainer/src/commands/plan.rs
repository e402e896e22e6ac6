//! What a run would choose and need.

use std::path::Path;

use engine::Device;
use models::ModelConfig;

use super::validate::validate_steps;
use crate::inputs::ModelSource;
use crate::job::{Job, Resolved, with_defaults};
use crate::memory::{Budget, Load};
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
    let method = config.method.implementation();
    let config = with_defaults(&config, &*method, events)?;
    let device = match config.memory {
        Some(_) if config.model.device != DeviceChoice::Cpu => None,
        _ => Some(Device::choose(config.model.device)?.0),
    };
    let (model, job) = match config.model.model.as_deref().map(Path::new).filter(|_| !has_data) {
        Some(file) if file.is_file() => (ModelConfig::from_file(file)?, None),
        Some(folder) if folder.is_dir() => (ModelConfig::load(folder)?, None),
        _ => {
            let source = ModelSource::open(&config.model, events)?;
            let read = || {
                let config = Resolved::new(config.clone(), method.task(), &source, events)?;
                Job::read(config, &*method, &source, events)
            };
            let job = has_data.then(read).transpose()?;
            (source.config, job)
        }
    };
    let config = job.as_ref().map_or(&config, |job| &job.config);
    let workload = method.workload(config);
    let load = Load::of(config, &workload, job.as_ref().map(|job| &job.train));
    Ok(MemoryPlan::new(
        &Budget::new(config, &workload, &model, device)?,
        load,
        job.as_ref().map(|job| job.steps),
    ))
}
