//! Direct preference optimisation.

mod pass;
mod settings;

use chat_data::Task;
use serde_json::{Value, json};

use super::pairs::{self, Pair};
use super::tally::Tally;
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload, reference};
use crate::config::has_option;
use crate::{DpoOptions, Evaluation, Events, MethodOptions, Result, TrainConfig, Trainer};
use pass::{Known, Reference};

#[derive(Default)]
pub(super) struct Dpo {
    training: Known,
    held_out: Known,
}

/// `is_trained` says whether the policy may differ from its reference.
fn reference<'a>(options: &MethodOptions, is_trained: bool, known: &'a mut Known) -> Reference<'a> {
    match settings::uses_reference(options) {
        true if is_trained => Reference::Computed(known),
        true => Reference::Policy,
        false => Reference::Absent,
    }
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
        let uses_reference = settings::uses_reference(&config.objective);
        // The cross-entropy term is a mean over each batch.
        let splits_batches = settings::objective(&config.objective).is_ok_and(|dpo| dpo.sft_weight == 0.0);
        Workload { sequences: 2, uses_reference, splits_batches, ..Workload::new(config) }
    }

    fn begin(&mut self, trainer: &mut Trainer, _: &TrainConfig, events: Events<'_>) -> Result<()> {
        reference::turn_dropout_off(trainer, "DPO", events);
        Ok(())
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        let options = &step.config.objective;
        let (dpo, mut reference) =
            (settings::objective(options)?, reference(options, step.done > 0, &mut self.training));
        for examples in &step.batches {
            for pass in
                reference.prepare(trainer, dpo, &Pair::all(step.dataset, examples), step.pass_tokens)?
            {
                trainer.forward_backward(&pass.batch, &*pass.objective())?;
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
        let (options, is_trained) = (&held_out.config.objective, trainer.adapter().is_some());
        let (dpo, mut reference) =
            (settings::objective(options)?, reference(options, is_trained, &mut self.held_out));
        Tally::evaluate(trainer, held_out, events, |examples, tally| {
            let all = Pair::all(held_out.dataset, examples);
            for pass in reference.prepare(trainer, dpo, &all, held_out.pass_tokens)? {
                pairs::measure(&*pass.objective(), &trainer.log_probs(&pass.batch)?, 2, tally);
            }
            Ok(())
        })
    }

    fn metric_names(&self) -> Vec<String> {
        pairs::metric_names()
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
