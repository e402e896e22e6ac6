//! Direct preference optimisation.

mod pairs;
mod settings;

use chat_data::Task;
use objectives::Metrics;
use serde_json::{Value, json};

use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload};
use crate::config::has_option;
use crate::{DpoOptions, Evaluation, Event, Events, MethodOptions, Result, TrainConfig, Trainer};
use pairs::{Known, prepare};

#[derive(Default)]
pub(super) struct Dpo {
    training: Known,
    held_out: Known,
}

impl TrainingMethod for Dpo {
    fn name(&self) -> &str {
        "dpo"
    }

    fn description(&self) -> &str {
        "direct preference optimisation (DPO)"
    }

    fn task(&self) -> Task {
        Task::Preference
    }

    fn learning_rate(&self) -> f64 {
        1e-5
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload { sequences: 2, ..Workload::new(config) }
    }

    fn begin(&mut self, trainer: &mut Trainer, _: &TrainConfig, events: Events<'_>) -> Result<()> {
        trainer.set_dropout(false);
        if trainer.adapter().is_some_and(|adapter| adapter.config.dropout > 0.0) {
            let notice = "dropout is off in DPO, so that the policy starts equal to its reference";
            events(Event::Notice(notice.into()));
        }
        Ok(())
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        let (dpo, known) = (settings::objective(&step.config.objective)?, &mut self.training);
        for examples in &step.batches {
            for pass in prepare(trainer, dpo, known, (step.dataset, examples), step.pass_tokens)? {
                trainer.forward_backward(&pass.batch, &pass.objective())?;
            }
        }
        Ok(StepOutcome::default())
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let (dpo, known) = (settings::objective(&held_out.config.objective)?, &mut self.held_out);
        let (mut sum, mut tokens, mut metrics) = (0.0, 0, Metrics::default());
        held_out.for_each_batch(events, |examples| {
            for pass in prepare(trainer, dpo, known, (held_out.dataset, examples), held_out.pass_tokens)? {
                sum += pass.measure(trainer, &mut metrics)?;
                tokens += pass.batch.supervised_tokens();
            }
            Ok(())
        })?;
        Ok(Evaluation::new(sum / held_out.dataset.len() as f64, tokens, held_out.dataset, metrics.means()))
    }

    fn metric_names(&self) -> Vec<String> {
        let rewards = ["chosen", "rejected", "margins", "accuracies"].map(|name| format!("rewards/{name}"));
        let logps = ["chosen", "rejected", "accuracies"].map(|name| format!("logps/{name}"));
        rewards.into_iter().chain(logps).collect()
    }

    fn uses_option(&self, option: &str) -> bool {
        ["beta", "loss-type"].contains(&option) || has_option::<DpoOptions>(option)
    }

    fn validate(&self, options: &MethodOptions) -> Result<()> {
        settings::objective(options).map(drop)
    }

    fn resolve(&self, config: &mut TrainConfig, _: Events<'_>) -> Result<()> {
        config.objective = settings::with_defaults(&config.objective);
        Ok(())
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        let options = settings::with_defaults(&config.objective);
        json!([options.loss_type, options.beta, options.dpo])
    }

    /// The losses have scales of their own, but any of them can prefer the chosen answer.
    fn comparable_metric(&self) -> Option<&'static str> {
        Some("rewards/accuracies")
    }
}
