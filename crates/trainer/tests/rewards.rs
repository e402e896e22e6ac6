//! A reward written in Rust, in a whole run.

use trainer::objectives::rewards::{Attempt, Reward, RewardError};
use trainer::{DeviceChoice, Event, Method, Run, TrainConfig};

/// 0, 1, 0, 1 and so on, whatever was written.
struct Alternating;

impl Reward for Alternating {
    fn name(&self) -> String {
        "alternating".into()
    }

    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>, RewardError> {
        Ok((0..attempts.len()).map(|place| (place % 2) as f64).collect())
    }
}

#[test]
fn a_reward_of_your_own_is_weighted_logged_and_learnt_from() {
    let folder = tempfile::tempdir().unwrap();
    let mut config =
        TrainConfig::sft("../test-support/fixtures/qwen3", "../test-support/fixtures/chats.jsonl")
            .with_output_dir(folder.path().join("run"));
    (config.method, config.model.device) = (Method::Grpo, DeviceChoice::Cpu);
    config.data.dataset_cache_dir = Some(folder.path().join("cache"));
    (config.schedule.max_steps, config.objective.sampling.max_completion_length) = (Some(2), 4);

    let mut steps = Vec::new();
    let keep = |event| {
        if let Event::Step(step) = event {
            steps.push(step);
        }
    };
    Run::new(&config).with_reward(Alternating, 3.0).train(keep).unwrap();
    assert_eq!(steps.len(), 2);
    for step in steps {
        assert_eq!((step.metrics["rewards/alternating/mean"], step.metrics["reward"]), (0.5, 1.5));
        assert!(step.grad_norm > 0.0);
    }
}
