//! What rewards that other programs work out have in common.

use std::collections::BTreeMap;

use chat_data::{Dataset, Example};
use objectives::rewards::RewardError;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Events;
use crate::methods::episode::Episode;

/// How far the run has come, by the names of transformers' `TrainerState`.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(crate) struct RunState {
    pub global_step: u64,
    pub max_steps: u64,
}

/// One reward's answer for one group.
#[derive(Default, Deserialize)]
pub(super) struct Verdict {
    /// `None` where it does not apply.
    pub scores: Vec<Option<f64>>,
    pub metrics: Vec<(String, f64)>,
    /// A value of each name for each completion, for `completions.jsonl`.
    pub extras: BTreeMap<String, Vec<Value>>,
}

impl Verdict {
    pub fn of(scores: Vec<Option<f64>>) -> Self {
        Self { scores, ..Self::default() }
    }
}

/// A reward that takes groups as they finish, and works while others are sampled.
pub(super) trait Remote {
    /// Sees a whole dataset before any of its rows is checked.
    fn survey(&self, _dataset: &Dataset) {}

    /// Refuses a row that it could not score.
    fn check_row(&self, _row: &Example) -> Result<(), RewardError> {
        Ok(())
    }

    /// Forgets a rollout that was broken off, and reports a crash before any time is spent on the next.
    fn begin(&mut self) -> Result<(), RewardError>;

    /// Hands over a group, and does not wait.
    fn submit(&mut self, group: &[Episode], state: RunState);

    /// The verdict on the oldest group that has had none, if it has come.
    fn poll(&mut self, events: Events<'_>) -> Result<Option<Verdict>, RewardError>;
}
