//! Kahneman-Tversky optimisation.

mod answers;
mod settings;

use chat_data::Task;
use serde_json::{Value, json};

use super::tally::Tally;
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload, reference};
use crate::config::has_option;
use crate::{Evaluation, Event, Events, KtoOptions, MethodOptions, Result, TrainConfig, Trainer};
use answers::{Answer, Known, compare, micro_batches};

#[derive(Default)]
pub(super) struct Kto {
    training: Known,
    held_out: Known,
}

/// The most tokens in a prompt with a mismatched answer, if the loss has those.
fn mismatch_limit(config: &TrainConfig) -> Option<usize> {
    settings::estimates_kl(&config.objective).then_some(config.data.max_length)
}

impl TrainingMethod for Kto {
    fn name(&self) -> &str {
        "kto"
    }

    fn description(&self) -> &str {
        "Kahneman-Tversky optimisation (KTO)"
    }

    fn task(&self) -> Task {
        Task::Labelled
    }

    fn learning_rate(&self) -> f64 {
        1e-5
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload { mismatches_answers: settings::estimates_kl(&config.objective), ..Workload::new(config) }
    }

    fn begin(&mut self, trainer: &mut Trainer, _: &TrainConfig, events: Events<'_>) -> Result<()> {
        reference::turn_dropout_off(trainer, "KTO", events);
        Ok(())
    }

    fn accumulate(
        &mut self,
        trainer: &mut Trainer,
        step: &Step<'_>,
        events: Events<'_>,
    ) -> Result<StepOutcome> {
        let kto = settings::objective(&step.config.objective)?;
        if step.done == 0 {
            let desirable = step.dataset.examples().filter(|example| example.label() == Some(true)).count();
            let advice = settings::imbalance(kto, desirable, step.dataset.len() - desirable);
            advice.into_iter().for_each(|advice| events(Event::Warning(advice)));
        }
        for examples in &step.batches {
            let answers = Answer::all(step.dataset, examples, mismatch_limit(step.config));
            let known = (step.done > 0).then_some(&mut self.training);
            let (labels, kl) = compare(trainer, &answers, known, step.pass_tokens)?;
            for (batch, places) in micro_batches(&answers, step.pass_tokens) {
                trainer.forward_backward(&batch, &kto.against(&labels, kl).part(places))?;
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
        let HeldOut { config, dataset, pass_tokens, .. } = held_out;
        let kto = settings::objective(&config.objective)?;
        let mut evaluation = Tally::evaluate(trainer, held_out, events, |examples, tally| {
            let answers = Answer::all(dataset, examples, mismatch_limit(config));
            let known = trainer.adapter().map(|_| &mut self.held_out);
            let (labels, kl) = compare(trainer, &answers, known, pass_tokens)?;
            for (batch, places) in micro_batches(&answers, pass_tokens) {
                tally.add(&kto.against(&labels, kl).part(places), &trainer.log_probs(&batch)?);
            }
            Ok(())
        })?;
        let means = &mut evaluation.metrics;
        // Over all the rows, since a batch may have only one of the labels.
        let margin =
            means.get("rewards/chosen").zip(means.get("rewards/rejected")).map(|(good, bad)| good - bad);
        means.extend(margin.map(|margin| ("rewards/margins".into(), margin)));
        Ok(evaluation)
    }

    fn metric_names(&self) -> Vec<String> {
        let names =
            ["kl", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"];
        names.map(String::from).into()
    }

    fn uses_option(&self, option: &str) -> bool {
        ["beta", "loss-type"].contains(&option) || has_option::<KtoOptions>(option)
    }

    fn validate(&self, options: &MethodOptions) -> Result<()> {
        settings::objective(options).map(drop)
    }

    fn resolve(&self, config: &mut TrainConfig, _: Events<'_>) -> Result<()> {
        settings::resolve(config)
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        let options = &config.objective;
        json!([settings::estimates_kl(options), options.beta.unwrap_or(reference::BETA), options.kto])
    }
}
