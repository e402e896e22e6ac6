//! Several rewards, weighted and logged.

mod command;
mod scripts;

use std::ops::Range;
use std::time::Duration;

use chat_data::{ChatTokenizer, Dataset, SpecialTokens};
use objectives::rewards::{Attempt, BuiltIn, Reward};

use command::CommandReward;
pub(crate) use scripts::script_checksums;

use crate::config::built_in_rewards;
use crate::event::Events;
use crate::{Error, Event, GrpoOptions, Result};

/// A library user's rewards, each with its weight.
pub(crate) type OwnRewards<'a> = Vec<(Box<dyn Reward + 'a>, f64)>;

#[derive(Default)]
pub(crate) struct Rewards<'a> {
    rewards: OwnRewards<'a>,
    /// One for each reward, all different.
    pub names: Vec<String>,
    wants_format: bool,
    /// Which of the rewards are other programs.
    commands: Range<usize>,
}

/// One completion's scores.
#[derive(Clone, Default)]
pub(crate) struct Rewarded {
    pub total: f64,
    pub each: Vec<f64>,
}

impl<'a> Rewards<'a> {
    pub fn new(options: &GrpoOptions, own: OwnRewards<'a>) -> Result<Self> {
        let mut built_in = built_in_rewards("reward", &options.reward)?;
        if built_in.is_empty() && options.reward_command.is_empty() && own.is_empty() {
            built_in.push(BuiltIn::Combined);
        }
        let wants_format = built_in.iter().any(BuiltIn::wants_format);
        let mut named: Vec<Box<dyn Reward>> =
            built_in.into_iter().map(|reward| Box::new(reward) as _).collect();
        let commands = named.len()..named.len() + options.reward_command.len();
        for command in &options.reward_command {
            named.push(Box::new(CommandReward::start(
                command,
                Duration::from_secs_f64(options.reward_timeout),
            )?));
        }
        let weights = options.reward_weights.iter().copied().chain(std::iter::repeat(1.0));
        let rewards: OwnRewards<'a> =
            named.into_iter().map(|reward| reward as _).zip(weights).chain(own).collect();

        let mut names = Vec::new();
        for name in rewards.iter().map(|(reward, _)| reward.name()) {
            let numbered = (2..).map(|number| format!("{name}_{number}"));
            names.extend(
                [name.clone()].into_iter().chain(numbered).find(|candidate| !names.contains(candidate)),
            );
        }
        Ok(Self { rewards, names, wants_format, commands })
    }

    /// `dataset` without the rows that a reward cannot score, which are counted.
    pub fn scorable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        let kept = dataset.without_invalid(|example| {
            self.rewards.iter().zip(&self.names).try_for_each(|((reward, _), name)| {
                reward
                    .check_row(&example.columns)
                    .map_err(|cause| format!("for the reward `{name}`, {cause}"))
            })
        })?;
        let new = &kept.summary().warnings[dataset.summary().warnings.len()..];
        new.iter().for_each(|warning| events(Event::Warning(warning.to_string())));
        Ok(kept)
    }

    pub fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer, events: Events<'_>) -> Result<()> {
        let mut is_format_unasked = self.wants_format;
        for example in dataset.examples() {
            for ((reward, _), name) in self.rewards.iter().zip(&self.names) {
                let refuse = |cause| Error::Unscorable {
                    row: example.origin.to_string(),
                    reward: name.clone(),
                    cause,
                };
                reward.check_row(&example.columns).map_err(refuse)?;
            }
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

    /// Reports a program that has crashed, before any time is spent on completions for it.
    pub fn require_commands_alive(&mut self) -> Result<()> {
        self.commands.clone().try_for_each(|index| {
            let fault = |cause| Error::Reward { reward: self.names[index].clone(), cause };
            self.rewards[index].0.score(&[]).map(drop).map_err(fault)
        })
    }

    pub fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<Rewarded>> {
        let mut all = vec![Rewarded::default(); attempts.len()];
        for ((reward, weight), name) in self.rewards.iter_mut().zip(&self.names) {
            let fault = |cause| Error::Reward { reward: name.clone(), cause };
            let scores = reward.score(attempts).map_err(fault)?;
            if scores.len() != attempts.len() {
                return Err(fault(
                    format!("it gave {} scores for {} completions", scores.len(), attempts.len()).into(),
                ));
            }
            for (one, score) in all.iter_mut().zip(scores) {
                one.total += *weight * score;
                one.each.push(score);
                if !(one.total as f32).is_finite() {
                    return Err(fault(format!("it gave {score}; a score must be a finite number").into()));
                }
            }
        }
        Ok(all)
    }
}
