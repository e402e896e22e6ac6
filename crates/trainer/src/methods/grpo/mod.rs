//! Group relative policy optimisation.

mod generate;
mod metrics;
mod rollout;
mod settings;

use chat_data::{ChatTokenizer, Dataset, Task};
use objectives::advantages;
use serde_json::{Value, json};

use super::rewards::{OwnRewards, Rewards};
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload};
use crate::config::has_option;
use crate::{Evaluation, Events, GrpoOptions, MethodOptions, Result, Sampling, TrainConfig, Trainer};
use generate::generate;
use metrics::Symptoms;
use rollout::Rollout;

#[derive(Default)]
pub(super) struct Grpo<'a> {
    /// They join `rewards` at the start.
    own_rewards: OwnRewards<'a>,
    rewards: Rewards<'a>,
    /// Kept only while more updates are to come from it.
    rollout: Option<Rollout>,
    symptoms: Symptoms,
}

impl<'a> Grpo<'a> {
    pub fn with_rewards(own_rewards: OwnRewards<'a>) -> Self {
        Self { own_rewards, ..Self::default() }
    }

    fn roll_out(
        &mut self,
        trainer: &Trainer,
        step: &Step<'_>,
        events: Events<'_>,
    ) -> Result<(Rollout, StepOutcome)> {
        let (options, round) = (&step.config.objective, step.done + 1);
        let samples =
            generate(trainer, &mut self.rewards, step.config, (step.dataset, &step.batches.concat()), round)?;
        let totals: Vec<f64> = samples.iter().map(|sample| sample.reward.total).collect();
        let advantages = advantages(&totals, options.grpo.num_generations, settings::reward_scale(options));

        let names = &self.rewards.names;
        let describe = |(sample, advantage): (_, &f64)| metrics::describe(sample, names, round, *advantage);
        let completions = samples.iter().zip(&advantages).map(describe).collect();
        let metrics = metrics::of(&samples, names, options.grpo.num_generations);
        self.symptoms.report(&metrics, events);
        Ok((
            Rollout::new(trainer, step, samples, &advantages)?,
            StepOutcome { metrics, completions, skipped_tokens: 0 },
        ))
    }
}

impl TrainingMethod for Grpo<'_> {
    fn name(&self) -> &str {
        "grpo"
    }

    fn description(&self) -> &str {
        "group relative policy optimisation (GRPO)"
    }

    fn task(&self) -> Task {
        Task::Prompts
    }

    fn learning_rate(&self) -> f64 {
        1e-5
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        let MethodOptions { grpo, beta, .. } = &config.objective;
        Workload {
            repeats: grpo.num_iterations as u64,
            max_prompt_length: grpo.max_prompt_length,
            uses_reference: beta.is_some_and(|beta| beta != 0.0),
            ..Workload::sampled(config, grpo.num_generations, settings::sampling(&config.objective))
        }
    }

    fn begin(&mut self, trainer: &mut Trainer, config: &TrainConfig, _: Events<'_>) -> Result<()> {
        self.rollout = None;
        trainer.set_temperature(config.objective.sampling.temperature.unwrap_or(1.0))
    }

    fn accumulate(
        &mut self,
        trainer: &mut Trainer,
        step: &Step<'_>,
        events: Events<'_>,
    ) -> Result<StepOutcome> {
        let options = &step.config.objective;
        let (rollout, mut outcome) = match self.rollout.take() {
            Some(rollout) => (rollout, StepOutcome::default()),
            None => self.roll_out(trainer, step, events)?,
        };
        rollout.accumulate(trainer, settings::objective(options)?.0, step.pass_tokens, &mut outcome)?;
        let is_used_up = (step.done + 1).is_multiple_of(options.grpo.num_iterations as u64);
        self.rollout = (!is_used_up).then_some(rollout);
        Ok(outcome)
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let (HeldOut { config, dataset, .. }, mut samples) = (held_out, Vec::new());
        held_out.for_each_batch(events, |examples| {
            samples.extend(generate(trainer, &mut self.rewards, config, (dataset, examples), 0)?);
            Ok(())
        })?;
        let metrics =
            metrics::of(&samples, &self.rewards.names, config.objective.grpo.num_generations).means();
        let tokens = samples.iter().map(|sample| sample.completion.tokens.len()).sum();
        // GRPO's own loss is about 0 whatever the policy. This is the thing that it lowers.
        Ok(Evaluation::new(0.0 - metrics["reward"], tokens, dataset, metrics))
    }

    fn metric_names(&self) -> Vec<String> {
        metrics::names(&self.rewards.names)
    }

    fn uses_option(&self, option: &str) -> bool {
        ["beta", "loss-type"].contains(&option)
            || has_option::<GrpoOptions>(option)
            || has_option::<Sampling>(option)
    }

    fn validate(&self, options: &MethodOptions) -> Result<()> {
        settings::validate(options)
    }

    fn resolve(&self, config: &mut TrainConfig, events: Events<'_>) -> Result<()> {
        settings::resolve(config, events)
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        let options = &config.objective.grpo;
        json!([options.reward, options.reward_command, options.reward_weights])
    }

    fn start(&mut self, config: &TrainConfig) -> Result<()> {
        self.rewards = Rewards::new(&config.objective.grpo, std::mem::take(&mut self.own_rewards))?;
        Ok(())
    }

    fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer, events: Events<'_>) -> Result<()> {
        self.rewards.check(dataset, tokenizer, events)
    }

    fn usable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        self.rewards.scorable(dataset, events)
    }

    fn state(&self) -> Value {
        json!(self.rollout)
    }

    fn restore(&mut self, state: Value) -> serde_json::Result<()> {
        self.rollout = serde_json::from_value(state)?;
        Ok(())
    }
}
