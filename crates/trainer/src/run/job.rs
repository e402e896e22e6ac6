//! A config with its defaults settled and its data read: all of a run but the weights.

use std::path::Path;

use chat_data::{Dataset, Splits, Truncation};
use serde_json::json;

use super::epochs::Epochs;
use super::scripts;
use crate::data::Reader;
use crate::event::Events;
use crate::output::{Settings, checksum};
use crate::score::Scorer;
use crate::source::Source;
use crate::{Error, Event, Method, ReportTo, Result, Strategy, Targets, TrainConfig, methods};

pub(crate) struct Job {
    pub config: TrainConfig,
    pub train: Dataset,
    pub held_out: Option<Dataset>,
    pub scorer: Option<Scorer>,
    pub epochs: Epochs,
    pub steps: u64,
    pub eval_strategy: Strategy,
}

/// Checks `config`, and applies the options that stand for others.
pub(crate) fn settle(config: &TrainConfig, events: Events<'_>) -> Result<TrainConfig> {
    config.validate()?;
    serde_json::to_value(config)
        .map_err(|cause| Error::Misuse(format!("the settings cannot be recorded: {cause}")))?;
    let mut config = config.clone();
    if std::mem::take(&mut config.smoke) {
        shorten(&mut config);
    }
    spell_out(&mut config)?;
    config.data = methods::data_options(config.method, &config.objective, &config.data);

    let (asked, group) = (config.per_device_train_batch_size, config.objective.grpo.num_generations);
    let fits = |size: &usize| (size * config.gradient_accumulation_steps).is_multiple_of(group);
    if config.method == Method::Grpo && !fits(&asked) {
        let size = (asked..).find(fits).expect("a multiple of the group fits");
        events(Event::Notice(format!(
            "a step must hold whole groups of {group} completions, so the batch size is {size}, not {asked}"
        )));
        config.per_device_train_batch_size = size;
    }
    Ok(config)
}

/// Fills in the defaults, so that a run is the same whether or not they were typed.
fn spell_out(config: &mut TrainConfig) -> Result<()> {
    config.schedule.learning_rate = Some(config.learning_rate());
    if config.model.adapter.is_none() {
        let (lora, options) = (config.lora.config()?, &mut config.lora);
        (options.lora_r, options.lora_alpha) = (Some(lora.rank), Some(lora.alpha));
        (options.lora_dropout, options.use_rslora) = (Some(lora.dropout), Some(lora.rank_stabilized));
        if lora.targets == Targets::AllLinear {
            options.lora_target_modules = vec![lora.targets.to_string()];
        }
    }
    config.objective.spell_out(config.method);
    Ok(())
}

/// Makes a smoke run of `config`.
fn shorten(config: &mut TrainConfig) {
    let (data, sampling) = (&mut config.data, &mut config.objective.sampling);
    // The lower limit is not the user's, so it must cost neither the run nor its prompts.
    let limit = config.objective.grpo.max_prompt_length.filter(|_| config.method == Method::Grpo);
    if limit.unwrap_or(data.max_length) > 512 && data.truncation == Truncation::Auto {
        data.truncation = if config.method == Method::Grpo { Truncation::Left } else { Truncation::Right };
    }
    data.max_length = data.max_length.min(512);
    data.train_limit = Some(data.train_limit.map_or(64, |rows| rows.min(64)));
    if !config.eval_dataset.is_empty() || data.eval_split.is_some() || data.dataset_test_split.is_some() {
        data.eval_limit = Some(data.eval_limit.map_or(8, |rows| rows.min(8)));
        (config.evaluation.eval_strategy, config.evaluation.eval_steps) = (Some(Strategy::Steps), Some(10.0));
    }
    if config.method == Method::Grpo {
        config.objective.grpo.max_prompt_length =
            config.objective.grpo.max_prompt_length.map(|tokens| tokens.min(512));
        sampling.max_completion_length = sampling.max_completion_length.min(32);
    }
    config.per_device_train_batch_size = config.per_device_train_batch_size.min(2);
    (config.schedule.max_steps, config.gradient_accumulation_steps) = (Some(20), 1);
    config.schedule.warmup_steps = config.schedule.warmup_steps.min(2.0);
    (config.output_dir, config.checkpoints.overwrite) = (config.output_dir.join("smoke"), true);
}

impl Job {
    /// `config` comes from [`settle`].
    pub fn read(mut config: TrainConfig, source: &Source, events: Events<'_>) -> Result<Self> {
        (config.model.model, config.model.quantization) =
            (Some(source.name.clone()), Some(source.quantization));
        source.inherit_for_training(&mut config, events)?;
        let reader =
            Reader { source, options: &config.data, task: config.method.task(), seed: config.data_seed() };
        let Splits { train, eval: held_out, .. } =
            reader.for_training(&config.dataset, &config.eval_dataset, events)?;
        let eval_strategy = config.evaluation.strategy(held_out.is_some())?;
        let (evaluation, logging) = (&config.evaluation, &config.logging);
        for (option, is_idle, lack) in [
            (
                "eval-steps",
                evaluation.eval_steps.is_some() && eval_strategy != Strategy::Steps,
                "held-out data and the steps strategy",
            ),
            (
                "metric-for-best-model",
                evaluation.metric_for_best_model.is_some() && eval_strategy == Strategy::No,
                "evaluations",
            ),
            (
                "logging-dir",
                logging.logging_dir.is_some() && logging.report_to == ReportTo::None,
                "--report-to tensorboard",
            ),
        ] {
            if is_idle {
                events(Event::Warning(format!("--{option} has no effect without {lack}")));
            }
        }
        let paths = if config.eval_dataset.is_empty() { &config.dataset } else { &config.eval_dataset };
        let scorer = held_out.as_ref().map(|held_out| {
            Scorer::read(&evaluation.score, (&reader, paths), held_out, &config.objective.sampling, events)
        });
        let scorer = scorer.transpose()?.flatten();
        let epochs = Epochs::new(&train, &config)?;
        Ok(Self {
            steps: config.schedule.total_steps(epochs.steps_per_epoch()),
            config,
            train,
            held_out,
            scorer,
            epochs,
            eval_strategy,
        })
    }

    /// With `--skip-invalid`, leaves out the rows that `learner` cannot use.
    pub fn without_invalid(mut self, learner: &dyn methods::Learner, events: Events<'_>) -> Result<Self> {
        if self.config.data.skip_invalid {
            self.train = learner.usable(&self.train, events)?;
            self.held_out = self.held_out.map(|dataset| learner.usable(&dataset, events)).transpose()?;
            self.epochs = Epochs::new(&self.train, &self.config)?;
            self.steps = self.config.schedule.total_steps(self.epochs.steps_per_epoch());
        }
        Ok(self)
    }

    pub fn datasets(&self) -> impl Iterator<Item = &Dataset> {
        [&self.train].into_iter().chain(&self.held_out)
    }

    pub fn data_files(&self) -> Vec<&Path> {
        self.datasets().flat_map(|dataset| &dataset.summary().files).map(|file| file.as_path()).collect()
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut weights = self.config.model.adapter.iter().flat_map(|folder| {
            ["safetensors", "bin"].map(|kind| folder.join(format!("adapter_model.{kind}")))
        });
        let (train, held_out) = (self.train.summary(), self.held_out.as_ref().map(Dataset::summary));
        let rewards = if self.config.method == Method::Grpo {
            &self.config.objective.grpo.reward_command[..]
        } else {
            &[]
        };
        let resolved = json!({
            "temper_version": env!("CARGO_PKG_VERSION"),
            "steps": self.steps,
            "train_rows": train.rows,
            "train_examples": train.examples,
            "train_packs": train.packs,
            "train_tokens": train.tokens,
            "train_data_hash": train.fingerprint,
            "eval_rows": held_out.map(|data| data.rows),
            "eval_data_hash": held_out.map(|data| &data.fingerprint),
            "starting_adapter_hash": weights.find(|file| file.exists()).map(|file| checksum(&file)).transpose()?,
            "reward_script_hashes": scripts::checksums(rewards)?,
        });
        Ok(Settings::new(&self.config, resolved))
    }
}
