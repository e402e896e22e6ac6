//! Odds ratio preference optimisation.

use chat_data::Task;
use serde_json::{Value, json};

use super::pairs::{self, Pair};
use super::reference::{self, BETA};
use super::tally::Tally;
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload, passes};
use crate::{Batch, Evaluation, Events, MethodOptions, Result, TrainConfig, Trainer};

pub(super) struct Orpo;

/// The objective for a batch of `pairs`, or for any part of it.
fn objective(options: &MethodOptions, pairs: &[Pair]) -> Result<objectives::Orpo> {
    let mut orpo = objectives::Orpo::new(reference::beta(options)?);
    let tokens = |pair: &Pair| pair.sides[0].prompt_len().saturating_sub(1) + pair.chosen_tokens();
    orpo.tokens_per_pair = Some(pairs.iter().map(tokens).sum::<usize>() as f64 / pairs.len() as f64);
    Ok(orpo)
}

fn batch(pairs: &[Pair]) -> Batch {
    let mut batch = Batch::default();
    pairs.iter().for_each(|pair| batch.push_prompt_and_group(&pair.sides));
    batch
}

impl TrainingMethod for Orpo {
    fn name(&self) -> &str {
        "orpo"
    }

    fn description(&self) -> &str {
        "odds ratio preference optimisation (ORPO)"
    }

    fn task(&self) -> Task {
        Task::Preference
    }

    /// Most of its loss is SFT's.
    fn learning_rate(&self) -> f64 {
        1e-4
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload { sequences: 2, uses_reference: false, ..Workload::new(config) }
    }

    fn begin(&mut self, trainer: &mut Trainer, _: &TrainConfig, events: Events<'_>) -> Result<()> {
        reference::turn_dropout_off(trainer, "ORPO", events);
        Ok(())
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        for examples in &step.batches {
            let pairs = Pair::all(step.dataset, examples);
            let orpo = objective(&step.config.objective, &pairs)?;
            for pass in passes(&pairs, step.pass_tokens, Pair::rows) {
                trainer.forward_backward(&batch(pass), &orpo)?;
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
        Tally::evaluate(trainer, held_out, events, |examples, tally| {
            let pairs = Pair::all(held_out.dataset, examples);
            let orpo = objective(&held_out.config.objective, &pairs)?;
            for pass in passes(&pairs, held_out.pass_tokens, Pair::rows) {
                pairs::measure(&orpo, &trainer.log_probs(&batch(pass))?, 3, tally);
            }
            Ok(())
        })
    }

    fn metric_names(&self) -> Vec<String> {
        [pairs::metric_names(), ["nll_loss", "log_odds_ratio", "log_odds_chosen"].map(String::from).into()]
            .concat()
    }

    fn uses_option(&self, option: &str) -> bool {
        option == "beta"
    }

    fn validate(&self, options: &MethodOptions) -> Result<()> {
        reference::beta(options).map(drop)
    }

    fn resolve(&self, config: &mut TrainConfig, _: Events<'_>) -> Result<()> {
        config.objective.beta.get_or_insert(BETA);
        Ok(())
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        json!(config.objective.beta.unwrap_or(BETA))
    }

    fn comparable_metric(&self) -> Option<&'static str> {
        Some("rewards/accuracies")
    }
}
