//! Readying a loaded model for a run, and saying what the run will be.

use chat_data::Dataset;
use engine::Device;
use models::TrainingPass;
use serde_json::{Value, json};

use super::output::{OWN_METHOD, Settings};
use crate::config::spelling;
use crate::job::Job;
use crate::memory::recomputation;
use crate::methods::{TrainingMethod, script_checksums};
use crate::stored::checksum;
use crate::text::grouped;
use crate::{Event, Events, Result, RunPlan, TrainConfig, Trainer};

/// Puts the trainer where the run starts, whatever it did before.
pub(super) fn configure(trainer: &mut Trainer, job: &Job, events: Events<'_>) -> Result<()> {
    let config = &job.config;
    trainer.engine.restart(config.seed);
    trainer.set_optimizer(config.optimizer.clone())?;
    trainer.engine.pass = TrainingPass::new(config.seed, 0);
    trainer.engine.pass.noise_alpha = config.neftune_noise_alpha.unwrap_or(0.0) as f32;
    trainer.engine.pass.offload_inputs = config.offload_activations;
    if config.offload_activations && trainer.engine.device() == Device::Cpu {
        events(Event::Warning("--offload-activations saves nothing on the CPU".into()));
    }
    config.schedule.idle_option().into_iter().for_each(|idle| events(Event::Warning(idle.into())));

    let router_weight = config.router_aux_loss_coef.or(trainer.source.config.router_loss_weight());
    trainer.set_router_loss_weight(router_weight.unwrap_or(0.0))?;
    super::adapter::prepare(trainer, job, events)
}

/// What a later command knows this run by. A user's own method is not in the config, so it is added.
pub(super) fn settings(job: &Job, method: &dyn TrainingMethod, is_users_own: bool) -> Result<Settings> {
    let mut weights =
        job.config.model.adapter.iter().flat_map(|folder| {
            ["safetensors", "bin"].map(|kind| folder.join(format!("adapter_model.{kind}")))
        });
    let (train, held_out) = (job.train.summary(), job.held_out.as_ref().map(Dataset::summary));
    let scripts = method.uses_option("reward-command").then(|| script_checksums(&job.config.objective.grpo));
    let mut resolved = json!({
        "temper_version": env!("CARGO_PKG_VERSION"),
        "steps": job.steps,
        "devices": job.config.parallel.devices(),
        "train_rows": train.rows,
        "train_examples": train.examples,
        "train_packs": train.packs,
        "train_tokens": train.tokens,
        "train_data_hash": train.fingerprint,
        "eval_rows": held_out.map(|data| data.rows),
        "eval_data_hash": held_out.map(|data| &data.fingerprint),
        "starting_adapter_hash": weights.find(|file| file.exists()).map(|file| checksum(&file)).transpose()?,
        "reward_script_hashes": scripts.transpose()?.unwrap_or_default(),
    });
    if is_users_own {
        resolved[OWN_METHOD] = json!({"name": method.name(), "settings": method.loss_settings(&job.config)});
    }
    Ok(Settings::new(&job.config, resolved, idle_options(&job.config, method)))
}

/// The options that change nothing in this run, whatever their values, by their fields' names.
fn idle_options(config: &TrainConfig, method: &dyn TrainingMethod) -> Vec<String> {
    let names = |group: Value| Vec::from_iter(group.as_object().into_iter().flatten().map(|it| it.0.clone()));
    let mut idle = names(json!(config.objective));
    idle.retain(|name| !method.uses_option(&name.replace('_', "-")));
    if config.model.adapter.is_some() {
        let is_adapters_own = |name: &String| !["lora_dropout", "adapter_keys"].contains(&name.as_str());
        idle.extend(names(json!(config.lora)).into_iter().filter(is_adapters_own));
    }
    idle.extend(config.schedule.unread_options().iter().map(|name| name.to_string()));
    idle
}

/// What `training_config.json` records about choices that were made with the model loaded.
pub(super) fn facts(trainer: &Trainer, pass_tokens: usize) -> Value {
    let adapter = trainer.engine.adapter().expect("the run has an adapter");
    json!({
        "base_commit": trainer.source.hub.revision,
        "base_hash": trainer.source.base.found().map(|base| &base.weights),
        "lora_r": adapter.config.rank,
        "lora_alpha": adapter.config.alpha,
        "lora_dropout": adapter.config.dropout,
        "lora_target_modules": adapter.kinds,
        "trainable_parameters": adapter.parameters,
        "gradient_checkpointing": trainer.engine.pass.recomputed_layers > 0,
        "recomputed_layers": trainer.engine.pass.recomputed_layers,
        "micro_batch_tokens": pass_tokens,
    })
}

pub(super) fn describe(trainer: &Trainer, job: &Job, method: &str, resumed_at: u64) -> RunPlan {
    let (adapter, data) = (trainer.engine.adapter().expect("the run has an adapter"), job.train.summary());
    let (config, steps, steps_per_epoch) = (&job.config, job.steps, job.epochs.steps_per_epoch());
    let devices = config.parallel.devices();
    let on_off = |is_on| if is_on { "on" } else { "off" };
    let (examples, tokens, length) = (grouped(data.examples), grouped(data.tokens), config.data.max_length);
    let data = match data.supervised_tokens {
        // The model writes the answers itself.
        0 => format!("{examples} prompts, {tokens} tokens; length {length}"),
        supervised => format!(
            "{examples} examples, {tokens} tokens, {} supervised; loss on {}, length {length}, packing {}",
            grouped(supervised),
            spelling(&config.data.loss_on),
            on_off(config.data.packing),
        ),
    };
    let lora = &adapter.config;
    let layers = format!(
        "{}rank {}, alpha {}, dropout {}, on {}",
        if lora.decomposed { "DoRA, " } else { "" },
        lora.rank,
        lora.alpha,
        lora.dropout,
        adapter.kinds.join(" ")
    );
    let training = format!(
        "{method}, {steps} steps ({:.2} epochs) of {}{} x {}; learning rate {:e}, {}; recomputation {}",
        steps as f64 / steps_per_epoch as f64,
        if devices > 1 { format!("{devices} devices x ") } else { String::new() },
        config.gradient_accumulation_steps,
        config.per_device_train_batch_size,
        config.learning_rate(),
        spelling(&config.schedule.lr_scheduler_type),
        recomputation(trainer.engine.pass.recomputed_layers, trainer.source.config.layers),
    );
    RunPlan {
        steps,
        resumed_at,
        steps_per_epoch,
        trainable_parameters: adapter.parameters,
        frozen_parameters: trainer.engine.weights().parameters,
        settings: [("data", data), ("adapter", layers), ("training", training)]
            .map(|(heading, text)| (heading.into(), text))
            .into(),
    }
}
