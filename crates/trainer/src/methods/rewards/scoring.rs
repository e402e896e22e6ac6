//! One rollout's rewards, while they are being worked out.

use std::collections::VecDeque;
use std::ops::Range;

use objectives::Metrics;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::remote::{RunState, Verdict};
use super::{Rewards, Source};
use crate::bridge::POLL;
use crate::methods::episode::Episode;
use crate::{Error, Events, Result};

/// One completion's scores.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Rewarded {
    /// The weighted sum of those that apply. NaN if none does.
    pub total: f64,
    pub each: Vec<Option<f64>>,
    /// What the reward functions logged about it.
    pub extras: Map<String, Value>,
}

pub(crate) struct Scoring<'r, 'a> {
    rewards: &'r mut Rewards<'a>,
    state: RunState,
    /// For each reward, the completions of the groups that it has yet to answer for.
    open: Vec<VecDeque<Range<usize>>>,
    /// Each reward's index, some completions, and its verdict on them.
    verdicts: Vec<(usize, Range<usize>, Verdict)>,
    completions: usize,
}

impl<'a> Rewards<'a> {
    /// Begins a rollout of so many `completions`.
    pub fn begin(&mut self, completions: usize, state: RunState) -> Result<Scoring<'_, 'a>> {
        self.code.iter().try_for_each(|code| code.recover())?;
        for ((source, _), name) in self.sources.iter_mut().zip(&self.names) {
            if let Source::Remote(reward) = source {
                reward.begin().map_err(|cause| Error::Reward { reward: name.clone(), cause })?;
            }
        }
        let open = vec![VecDeque::new(); self.sources.len()];
        Ok(Scoring { rewards: self, state, open, verdicts: Vec::new(), completions })
    }
}

impl Scoring<'_, '_> {
    /// Hands a finished group to the rewards that other programs work out.
    pub fn submit(&mut self, group: &[Episode]) {
        for ((source, _), open) in self.rewards.sources.iter_mut().zip(&mut self.open) {
            if let Source::Remote(reward) = source {
                reward.submit(group, self.state);
                open.push_back(group[0].number..group[0].number + group.len());
            }
        }
    }

    /// Takes the verdicts that have come. Returns whether that is all of them.
    pub fn collect(&mut self, events: Events<'_>) -> Result<bool> {
        for (index, (source, _)) in self.rewards.sources.iter_mut().enumerate() {
            let Source::Remote(reward) = source else { continue };
            let fault = |cause| Error::Reward { reward: self.rewards.names[index].clone(), cause };
            while !self.open[index].is_empty()
                && let Some(verdict) = reward.poll(events).map_err(fault)?
            {
                self.verdicts.extend(self.open[index].pop_front().map(|group| (index, group, verdict)));
            }
        }
        Ok(self.open.iter().all(VecDeque::is_empty))
    }

    /// Each of the rollout's `episodes`' scores, and the rewards' own metrics. `longest` limits an episode's tokens.
    pub fn finish(
        mut self,
        episodes: &[Episode],
        longest: usize,
        events: Events<'_>,
    ) -> Result<(Vec<Rewarded>, Metrics)> {
        let attempts: Vec<_> = episodes.iter().map(|episode| episode.attempt(longest)).collect();
        for (index, (source, _)) in self.rewards.sources.iter_mut().enumerate() {
            let fault = |cause| Error::Reward { reward: self.rewards.names[index].clone(), cause };
            let scores = match source {
                Source::Local(reward) => {
                    reward.score(&attempts).map_err(fault)?.into_iter().map(Some).collect()
                }
                Source::Environment => episodes.iter().map(|episode| episode.environment_reward).collect(),
                Source::Remote(_) => continue,
            };
            self.verdicts.push((index, 0..episodes.len(), Verdict::of(scores)));
        }
        while !self.collect(events)? {
            std::thread::sleep(POLL);
        }
        self.add_up()
    }

    fn add_up(mut self) -> Result<(Vec<Rewarded>, Metrics)> {
        let Rewards { sources, names, .. } = &*self.rewards;
        let unscored = Rewarded { total: f64::NAN, each: vec![None; names.len()], extras: Map::new() };
        let (mut all, mut metrics) = (vec![unscored; self.completions], Metrics::default());
        // The order in which they came must not reach the sums' rounding.
        self.verdicts.sort_by_key(|(index, group, _)| (*index, group.start));
        for (index, group, Verdict { scores, metrics: logged, extras }) in self.verdicts {
            let fault = |cause: String| Error::Reward { reward: names[index].clone(), cause: cause.into() };
            if scores.len() != group.len() {
                return Err(fault(format!(
                    "it gave {} scores for {} completions",
                    scores.len(),
                    group.len()
                )));
            }
            for (one, score) in all[group.clone()].iter_mut().zip(scores) {
                let Some(score) = score else { continue };
                one.total = if one.total.is_nan() { 0.0 } else { one.total } + sources[index].1 * score;
                one.each[index] = Some(score);
                if !(one.total as f32).is_finite() {
                    return Err(fault(format!("it gave {score}; a score must be a finite number")));
                }
            }
            logged.iter().for_each(|(name, value)| metrics.record(name, *value));
            for (name, values) in extras {
                for (one, value) in all[group.clone()].iter_mut().zip(values) {
                    one.extras.insert(name.clone(), value);
                }
            }
        }
        Ok((all, metrics))
    }
}
