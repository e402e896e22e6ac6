//! Sampling groups of completions, and rewarding them.

use chat_data::Dataset;
use objectives::Metrics;
use xxhash_rust::xxh3::xxh3_64;

use super::settings;
use crate::methods::agent::Agent;
use crate::methods::rewards::{Rewards, RunState};
use crate::methods::roll_out::{Groups, Sample, roll_out};
use crate::{Events, Result, TrainConfig, Trainer};

/// All that answers the model: its tools and its rewards.
#[derive(Default)]
pub(super) struct Feedback<'a> {
    pub rewards: Rewards<'a>,
    pub agent: Option<Agent<'a>>,
    /// The run's steps, once one has been taken.
    pub steps: Option<u64>,
}

impl Feedback<'_> {
    /// A group for each example, one after another, and what the tools and the reward functions logged. `round`
    /// tells one rollout from another. A group's seed comes from that and its example alone.
    pub fn generate(
        &mut self,
        trainer: &Trainer,
        config: &TrainConfig,
        (dataset, examples): (&Dataset, &[usize]),
        round: u64,
        events: Events<'_>,
    ) -> Result<(Vec<Sample>, Metrics)> {
        let seed =
            |index: usize| xxh3_64([config.seed, round, index as u64].map(u64::to_le_bytes).as_flattened());
        let global_step = trainer.engine.pass.step;
        // An evaluation before any step cannot know them, and must not divide by 0.
        let max_steps = self.steps.unwrap_or(global_step.max(1));
        let groups = Groups {
            rows: examples.iter().map(|index| (dataset.example(*index), seed(*index))).collect(),
            size: config.objective.grpo.num_generations,
            sampling: &settings::sampling(&config.objective),
            state: RunState { global_step, max_steps },
        };
        roll_out(trainer, (&mut self.rewards, self.agent.as_mut()), groups, events)
    }
}
