//! Several rewards, weighted and logged.

mod command;
mod function;
mod judge;
mod remote;
mod scoring;
mod scripts;

use std::rc::Rc;
use std::time::Duration;

use chat_data::{ChatTokenizer, Dataset, Example, SpecialTokens};
use objectives::rewards::{BuiltIn, Reward, RewardError};

pub(super) use remote::RunState;
pub(super) use scoring::Rewarded;
pub(crate) use scripts::script_checksums;

use super::user_code::{Function, UserCode};
use crate::config::{NamedReward, named_rewards};
use crate::event::Events;
use crate::{Error, Event, GrpoOptions, Result};
use command::CommandReward;
use function::FunctionReward;
use judge::JudgeReward;
use remote::Remote;

/// A library user's rewards, each with its weight.
pub(crate) type OwnRewards<'a> = Vec<(Box<dyn Reward + 'a>, f64)>;

enum Source<'a> {
    /// It gets all the rollout's completions at once, on the thread that samples.
    Local(Box<dyn Reward + 'a>),
    Remote(Box<dyn Remote>),
    /// An environment that is written in Rust.
    Environment,
}

#[derive(Default)]
pub(super) struct Rewards<'a> {
    sources: Vec<(Source<'a>, f64)>,
    /// One for each reward, all different.
    pub names: Vec<String>,
    code: Option<Rc<UserCode>>,
    wants_format: bool,
}

impl<'a> Rewards<'a> {
    /// Those of `options`, whose Python is in `code`, and then a library user's `own` and their environment's.
    pub fn new(
        options: &GrpoOptions,
        code: Option<Rc<UserCode>>,
        (own, has_environment): (OwnRewards<'a>, bool),
    ) -> Result<Self> {
        let mut all = Self { code: code.clone(), ..Self::default() };
        for reward in named_rewards("reward", &options.reward)? {
            match reward {
                NamedReward::BuiltIn(reward) => all.add_built_in(reward),
                NamedReward::Judge(model) => all.add_remote("judge", JudgeReward::start(options, model)?),
            }
        }
        for command in &options.reward_command {
            let timeout = Duration::from_secs_f64(options.reward_timeout);
            all.add_remote("command", CommandReward::start(command, timeout)?);
        }
        code.iter().for_each(|code| all.add_functions(code, &code.loaded.rewards));
        require_weights(&options.reward_weights, all.sources.len())?;
        all.sources.iter_mut().zip(&options.reward_weights).for_each(|((_, weight), given)| *weight = *given);

        code.iter().for_each(|code| all.add_functions(code, &code.loaded.environment_rewards));
        own.into_iter().for_each(|(reward, weight)| all.add(&reward.name(), Source::Local(reward), weight));
        if has_environment {
            all.add("environment", Source::Environment, 1.0);
        }
        if all.sources.is_empty() {
            all.add_built_in(BuiltIn::Combined);
        }
        Ok(all)
    }

    fn add(&mut self, name: &str, source: Source<'a>, weight: f64) {
        let mut candidates =
            [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
        self.names.extend(candidates.find(|candidate| !self.names.contains(candidate)));
        self.sources.push((source, weight));
    }

    fn add_built_in(&mut self, reward: BuiltIn) {
        self.wants_format |= reward.wants_format();
        self.add(&reward.name(), Source::Local(Box::new(reward)), 1.0);
    }

    fn add_remote(&mut self, name: &str, reward: impl Remote + 'static) {
        self.add(name, Source::Remote(Box::new(reward)), 1.0);
    }

    fn add_functions(&mut self, code: &Rc<UserCode>, functions: &[Function]) {
        functions
            .iter()
            .for_each(|function| self.add_remote(&function.name, FunctionReward::new(code, function)));
    }

    fn survey(&self, dataset: &Dataset) {
        for (source, _) in &self.sources {
            if let Source::Remote(reward) = source {
                reward.survey(dataset);
            }
        }
    }

    /// The first reward that cannot score `row`, and why.
    fn check_row(&self, row: &Example) -> Result<(), (&String, RewardError)> {
        self.sources.iter().zip(&self.names).try_for_each(|((source, _), name)| {
            let checked = match source {
                Source::Local(reward) => reward.check_row(&row.columns),
                Source::Remote(reward) => reward.check_row(row),
                Source::Environment => Ok(()),
            };
            checked.map_err(|cause| (name, cause))
        })
    }

    /// `dataset` without the rows that a reward cannot score, which are counted.
    pub fn scorable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        self.survey(dataset);
        let kept = dataset.without_invalid(|example| {
            self.check_row(example).map_err(|(name, cause)| format!("for the reward `{name}`, {cause}"))
        })?;
        let new = &kept.summary().warnings[dataset.summary().warnings.len()..];
        new.iter().for_each(|warning| events(Event::Warning(warning.to_string())));
        Ok(kept)
    }

    pub fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer, events: Events<'_>) -> Result<()> {
        self.survey(dataset);
        let mut is_format_unasked = self.wants_format;
        for example in dataset.examples() {
            self.check_row(&example).map_err(|(name, cause)| Error::Unscorable {
                row: example.origin.to_string(),
                reward: name.clone(),
                cause,
            })?;
            is_format_unasked = is_format_unasked
                && !tokenizer.decode(example.sequence.tokens(), SpecialTokens::Keep)?.contains("<answer>");
        }
        if is_format_unasked {
            events(Event::Warning(
                "a reward wants answers in a format that no prompt asks for; add \
                 --system-prompt 'Reply as <reasoning>...</reasoning><answer>...</answer>'"
                    .into(),
            ));
        }
        Ok(())
    }
}

/// Refuses weights that are not one for each of so many `rewards`.
pub(super) fn require_weights(weights: &[f64], rewards: usize) -> Result<()> {
    if weights.is_empty() || weights.len() == rewards {
        return Ok(());
    }
    Err(Error::option("reward-weights", format!("there are {} for {rewards} reward(s)", weights.len())))
}
