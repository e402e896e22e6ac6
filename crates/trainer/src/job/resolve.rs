//! From the config that was given to the one that a run uses.

use std::ops::Deref;

use chat_data::{Task, Truncation};

use crate::config::require;
use crate::inputs::ModelSource;
use crate::methods::TrainingMethod;
use crate::processes::require_files;
use crate::{Error, Events, Result, Strategy, Targets, TrainConfig};

/// A config that has every default, and all that it takes from its model and adapter. It no longer changes.
pub(crate) struct Resolved(TrainConfig);

impl Resolved {
    /// `config` comes from [`with_defaults`].
    pub fn new<Model>(
        mut config: TrainConfig,
        task: Task,
        source: &ModelSource<Model>,
        events: Events<'_>,
    ) -> Result<Self> {
        (config.model.model, config.model.quantization) =
            (Some(source.name.clone()), Some(source.quantization));
        source.inherit_for_training(&mut config, task, events)?;
        Ok(Self(config))
    }
}

impl Deref for Resolved {
    type Target = TrainConfig;

    fn deref(&self) -> &TrainConfig {
        &self.0
    }
}

/// Checks `config`, applies the options that stand for others, and fills in the defaults that need no file. So a
/// run is the same whether or not they were typed.
pub(crate) fn with_defaults(
    config: &TrainConfig,
    method: &dyn TrainingMethod,
    events: Events<'_>,
) -> Result<TrainConfig> {
    let mut config = config.clone();
    config.parallel.resolve()?;
    require_files(config.dataset.iter().chain(&config.eval_dataset), &config.parallel)?;
    config.schedule.learning_rate.get_or_insert(method.learning_rate());
    config.validate_groups(method.task())?;
    method.validate(&config.objective)?;
    let (option, noise) = ("neftune-noise-alpha", config.neftune_noise_alpha.unwrap_or(0.0));
    require(
        noise == 0.0 || method.uses_option(option),
        option,
        noise,
        &format!("0 with --method {}", method.name()),
    )?;
    serde_json::to_value(&config)
        .map_err(|cause| Error::Misuse(format!("the settings cannot be recorded: {cause}")))?;

    if config.smoke {
        shorten(&mut config, method);
    }
    method.resolve(&mut config, events)?;
    config.smoke = false;
    let workload = method.workload(&config);
    if [workload.examples, workload.batches, workload.sequences, workload.repeats as usize].contains(&0) {
        return Err(Error::Misuse(format!("the workload of {} has a count of 0", method.name())));
    }
    config.data.max_length = workload.max_prompt_length.unwrap_or(config.data.max_length);
    config.model.new_tokens.clone_from(&config.lora.add_tokens);
    if config.model.adapter.is_none() {
        let (lora, options) = (config.lora.config()?, &mut config.lora);
        (options.lora_r, options.lora_alpha) = (Some(lora.rank), Some(lora.alpha));
        (options.lora_dropout, options.use_rslora) = (Some(lora.dropout), Some(lora.rank_stabilized));
        if lora.targets == Targets::AllLinear {
            options.lora_target_modules = vec![lora.targets.to_string()];
        }
    }
    Ok(config)
}

/// Makes a smoke run of `config`.
fn shorten(config: &mut TrainConfig, method: &dyn TrainingMethod) {
    let (limit, data) = (method.workload(config).max_prompt_length, &mut config.data);
    // The lower limit is not the user's, so it must cost neither the run nor its prompts.
    if limit.unwrap_or(data.max_length) > 512 && data.truncation == Truncation::Auto {
        data.truncation = if method.task() == Task::Prompts { Truncation::Left } else { Truncation::Right };
    }
    data.max_length = data.max_length.min(512);
    data.train_limit = Some(data.train_limit.map_or(64, |rows| rows.min(64)));
    if !config.eval_dataset.is_empty() || data.eval_split.is_some() || data.dataset_test_split.is_some() {
        data.eval_limit = Some(data.eval_limit.map_or(8, |rows| rows.min(8)));
        (config.evaluation.eval_strategy, config.evaluation.eval_steps) = (Some(Strategy::Steps), Some(10.0));
    }
    config.per_device_train_batch_size = config.per_device_train_batch_size.min(2);
    (config.schedule.max_steps, config.gradient_accumulation_steps) = (Some(20), 1);
    config.schedule.warmup_steps = config.schedule.warmup_steps.min(2.0);
    (config.output_dir, config.checkpoints.overwrite) = (config.output_dir.join("smoke"), true);
}
