//! Readying a loaded model for a run, and saying what the run will be.

use chat_data::Dataset;
use lora::Targets;

use crate::config::spelling;
use crate::event::{Events, grouped};
use crate::{Event, Result, RunPlan, TrainConfig, Trainer};

pub(super) fn configure(trainer: &mut Trainer, config: &TrainConfig, events: Events<'_>) -> Result<()> {
    trainer.set_optimizer(config.optimizer.clone())?;
    trainer.set_gradient_checkpointing(config.gradient_checkpointing);
    config.schedule.idle_option().into_iter().for_each(|idle| events(Event::Warning(idle.into())));

    let Some(adapter) = trainer.engine.adapter() else {
        let lora = config.lora.config();
        trainer.new_adapter(lora.clone(), config.seed)?;
        let unmatched = lora.targets.unmatched(trainer.engine.linear_layers());
        if !unmatched.is_empty() {
            events(Event::Warning(format!(
                "--lora-target-modules: no adaptable layer is named {}",
                unmatched.join(" or ")
            )));
        }
        return Ok(());
    };
    let (own, asked) = (&adapter.config, config.lora.over(adapter.config.clone()));
    let chosen = |targets: &Targets| targets.select(trainer.engine.linear_layers());
    let differences = [
        ("lora-r", asked.rank != own.rank),
        ("lora-alpha", asked.alpha != own.alpha),
        ("use-rslora", asked.rank_stabilized != own.rank_stabilized),
        ("lora-target-modules", chosen(&asked.targets)? != chosen(&own.targets)?),
    ];
    for (option, _) in differences.into_iter().filter(|(_, differs)| *differs) {
        events(Event::Warning(format!(
            "--{option} has no effect: training goes on from --adapter, which has its own"
        )));
    }
    trainer.pass.seed = config.seed;
    trainer.engine.set_dropout(asked.dropout)
}

pub(super) fn describe(
    trainer: &Trainer,
    config: &TrainConfig,
    dataset: &Dataset,
    steps_per_epoch: u64,
) -> RunPlan {
    let (adapter, data) = (trainer.engine.adapter().expect("the run has an adapter"), dataset.summary());
    let steps = config.schedule.total_steps(steps_per_epoch);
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
        "rank {}, alpha {}, dropout {}, on {}",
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
        on_off(trainer.pass.recompute),
    );
    RunPlan {
        steps,
        steps_per_epoch,
        trainable_parameters: adapter.parameters,
        frozen_parameters: trainer.engine.weights().parameters,
        settings: vec![("data", data), ("adapter", layers), ("training", training)],
    }
}
