//! Group relative policy optimisation.

mod generate;
mod metrics;
mod rollout;
mod settings;

use chat_data::{ChatTokenizer, Dataset, Task};
use objectives::Metrics;
use serde_json::{Value, json};

use super::agent::{Agent, EnvironmentFactory, longest_prompt};
use super::rewards::{OwnRewards, Rewards};
use super::roll_out::Sample;
use super::user_code::UserCode;
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload};
use crate::config::has_option;
use crate::{Error, Evaluation, Events, GrpoOptions, MethodOptions, Result, Sampling, TrainConfig, Trainer};
use generate::Feedback;
use metrics::Symptoms;
use rollout::Rollout;

/// What a library user adds to GRPO.
#[derive(Default)]
pub(crate) struct Extensions<'a> {
    pub rewards: OwnRewards<'a>,
    pub environment: Option<EnvironmentFactory<'a>>,
}

impl Extensions<'_> {
    pub fn is_empty(&self) -> bool {
        self.rewards.is_empty() && self.environment.is_none()
    }
}

#[derive(Default)]
pub(super) struct Grpo<'a> {
    /// They join `feedback` at the start.
    extensions: Extensions<'a>,
    has_own_environment: bool,
    feedback: Feedback<'a>,
    /// Kept only while more updates are to come from it.
    rollout: Option<Rollout>,
    symptoms: Symptoms,
}

impl<'a> Grpo<'a> {
    pub fn with_extensions(extensions: Extensions<'a>) -> Self {
        Self { has_own_environment: extensions.environment.is_some(), extensions, ..Self::default() }
    }

    fn has_tools(&self, config: &TrainConfig) -> bool {
        self.has_own_environment || config.objective.grpo.has_tools()
    }

    fn roll_out(
        &mut self,
        trainer: &Trainer,
        step: &Step<'_>,
        events: Events<'_>,
    ) -> Result<(Rollout, StepOutcome)> {
        let (options, round) = (&step.config.objective, step.done + 1);
        let (loss, examples) = (settings::objective(options)?, step.batches.concat());
        self.feedback.steps = Some(step.steps);
        let (samples, mut logged) =
            self.feedback.generate(trainer, step.config, (step.dataset, &examples), round, events)?;
        let mut totals: Vec<f64> = samples.iter().map(|sample| sample.reward.total).collect();
        if loss.kl_penalty() != 0.0 {
            let divergences = rollout::divergences(trainer, step, &samples, &mut logged)?;
            totals.iter_mut().zip(divergences).for_each(|(total, own)| *total -= loss.kl_penalty() * own);
        }
        // From here on every process has the whole step.
        let totals = trainer.world().gather(totals)?.concat();
        let (samples, metrics) = self.joined(trainer.world().gather((samples, logged))?, step.config);
        let advantages = loss.advantages(&totals, &options.grpo);
        let rollout = Rollout::new(trainer, step, &samples, &advantages)?;
        if !trainer.world().is_main() {
            return Ok((rollout, StepOutcome::default()));
        }
        let names = &self.feedback.rewards.names;
        let describe = |(sample, advantage): (_, &f64)| metrics::describe(sample, names, round, *advantage);
        let completions = samples.iter().zip(&advantages).map(describe).collect();
        self.symptoms.report(&metrics, events);
        Ok((rollout, StepOutcome { metrics, completions, skipped_tokens: 0 }))
    }

    /// The samples of all `parts`, and their metrics.
    fn joined(&self, parts: Vec<(Vec<Sample>, Metrics)>, config: &TrainConfig) -> (Vec<Sample>, Metrics) {
        let (mut samples, mut metrics) = (Vec::new(), Metrics::default());
        for (more, logged) in parts {
            samples.extend(more);
            metrics.merge(&logged);
        }
        metrics.merge(&metrics::of(
            &samples,
            &self.feedback.rewards.names,
            config.objective.grpo.num_generations,
        ));
        (samples, metrics)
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
            least_length: if self.has_tools(config) { longest_prompt(config) } else { 0 },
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
        rollout.accumulate(trainer, settings::objective(options)?, step.pass_tokens, &mut outcome)?;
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
        let (HeldOut { config, dataset, .. }, mut heard) = (held_out, Vec::new());
        let parts = held_out.map_batches(trainer, events, |examples| {
            self.feedback.generate(trainer, config, (dataset, examples), 0, &mut |event| heard.push(event))
        })?;
        heard.into_iter().for_each(events);
        let (samples, metrics) = self.joined(parts, config);
        let (metrics, tokens) = (metrics.means(), samples.iter().map(|one| one.written.drawn_tokens()).sum());
        let reward = metrics
            .get("reward")
            .ok_or_else(|| Error::option("reward", "none applies to any held-out row"))?;
        // GRPO's own loss is about 0 whatever the policy. This is the thing that it lowers.
        Ok(Evaluation::new(0.0 - reward, tokens, dataset, metrics))
    }

    fn metric_names(&self) -> Vec<String> {
        metrics::names(&self.feedback.rewards.names, self.feedback.agent.is_some())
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
        if self.has_tools(config) {
            // A preview would be answered without them.
            config.evaluation.sample_answers.get_or_insert(0);
        }
        settings::resolve(config, events)
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        let options = &config.objective.grpo;
        json!([
            options.reward,
            options.reward_command,
            options.reward_weights,
            options.reward_funcs,
            options.environment,
            options.judge_rubric
        ])
    }

    fn start(&mut self, config: &TrainConfig) -> Result<()> {
        settings::refuse_idle(config, self.has_tools(config))?;
        let (options, own) = (&config.objective.grpo, std::mem::take(&mut self.extensions));
        let code = UserCode::start(options)?;
        self.feedback.agent = Agent::new(config, code.clone(), own.environment)?;
        self.feedback.rewards = Rewards::new(options, code, (own.rewards, self.has_own_environment))?;
        Ok(())
    }

    fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer, events: Events<'_>) -> Result<()> {
        self.feedback.agent.iter().try_for_each(|agent| agent.check(dataset, tokenizer))?;
        self.feedback.rewards.check(dataset, tokenizer, events)
    }

    fn usable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        self.feedback.rewards.scorable(dataset, events)
    }

    fn state(&self) -> Value {
        json!(self.rollout)
    }

    fn restore(&mut self, state: Value) -> serde_json::Result<()> {
        self.rollout = serde_json::from_value(state)?;
        Ok(())
    }
}
