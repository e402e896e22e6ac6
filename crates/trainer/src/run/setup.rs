//! Readying a loaded model for a run, and saying what the run will be.

use models::TrainingPass;
use serde_json::{Value, json};

use super::job::Job;
use crate::budget::recomputation;
use crate::config::spelling;
use crate::device::Device;
use crate::event::{Events, grouped};
use crate::{Event, Result, RunPlan, Trainer};

/// Puts the trainer where the run starts, whatever it did before.
pub(super) fn configure(trainer: &mut Trainer, job: &Job, events: Events<'_>) -> Result<()> {
    let config = &job.config;
    trainer.restart(config.seed);
    trainer.set_optimizer(config.optimizer.clone())?;
    trainer.pass = TrainingPass::new(config.seed, 0);
    trainer.pass.noise_alpha = config.neftune_noise_alpha.unwrap_or(0.0) as f32;
    trainer.pass.offload_inputs = config.offload_activations;
    if config.offload_activations && trainer.device == Device::Cpu {
        events(Event::Warning("--offload-activations saves nothing on the CPU".into()));
    }
    config.schedule.idle_option().into_iter().for_each(|idle| events(Event::Warning(idle.into())));

    let router_weight = config.router_aux_loss_coef.or(trainer.source.config.router_loss_weight());
    trainer.set_router_loss_weight(router_weight.unwrap_or(0.0))?;
    super::adapter::prepare(trainer, job, events)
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
        "gradient_checkpointing": trainer.pass.recomputed_layers > 0,
        "recomputed_layers": trainer.pass.recomputed_layers,
        "micro_batch_tokens": pass_tokens,
    })
}

pub(super) fn describe(trainer: &Trainer, job: &Job, resumed_at: u64) -> RunPlan {
    let (adapter, data) = (trainer.engine.adapter().expect("the run has an adapter"), job.train.summary());
    let (config, steps, steps_per_epoch) = (&job.config, job.steps, job.epochs.steps_per_epoch());
    let on_off = |is_on| if is_on { "on" } else { "off" };
    let data = format!(
        "{} examples, {} tokens, {} supervised; loss on {}, length {}, packing {}",
        grouped(data.examples),
        grouped(data.tokens),
        grouped(data.supervised_tokens),
        spelling(&config.data.loss_on),
        config.data.max_length,
        on_off(config.data.packing),
    );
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
        "{}, {steps} steps ({:.2} epochs) of {} x {}; learning rate {:e}, {}; recomputation {}",
        spelling(&config.method),
        steps as f64 / steps_per_epoch as f64,
        config.gradient_accumulation_steps,
        config.per_device_train_batch_size,
        config.learning_rate(),
        spelling(&config.schedule.lr_scheduler_type),
        recomputation(trainer.pass.recomputed_layers, trainer.source.config.layers),
    );
    RunPlan {
        steps,
        resumed_at,
        steps_per_epoch,
        trainable_parameters: adapter.parameters,
        frozen_parameters: trainer.engine.weights().parameters,
        settings: vec![("data", data), ("adapter", layers), ("training", training)],
    }
}
