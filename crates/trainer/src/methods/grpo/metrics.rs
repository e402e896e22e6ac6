//! What a rollout logs, and what it tells the user.

use objectives::{Metrics, mean_and_deviation};
use serde_json::{Map, Value, json};

use super::generate::Sample;
use crate::methods::rewards::Rewarded;
use crate::{Event, Events, Finish};

/// The rollouts over which a symptom must hold before the user hears of it.
const SYMPTOM_ROLLOUTS: u64 = 3;
const CUT_OFF: &str = "completions/clipped_ratio";
const NO_SIGNAL: &str = "frac_reward_zero_std";
const SYMPTOMS: [(&str, &str); 2] = [
    (CUT_OFF, "most completions are cut off; raise --max-completion-length, or ask for shorter answers"),
    (
        NO_SIGNAL,
        "in most groups all rewards are equal, so they teach nothing; try other prompts, a finer reward or more generations",
    ),
];

/// For each symptom, the rollouts in a row that had it, until it is reported.
pub(super) struct Symptoms([Option<u64>; 2]);

impl Default for Symptoms {
    fn default() -> Self {
        Self([Some(0); 2])
    }
}

impl Symptoms {
    pub fn report(&mut self, metrics: &Metrics, events: Events<'_>) {
        let means = metrics.means();
        for ((name, advice), run) in SYMPTOMS.into_iter().zip(&mut self.0) {
            *run = run.map(|rollouts| if means[name] > 0.5 { rollouts + 1 } else { 0 });
            if run.take_if(|rollouts| *rollouts == SYMPTOM_ROLLOUTS).is_some() {
                events(Event::Warning(advice.into()));
            }
        }
    }
}

/// The metrics that can rank checkpoints, with the rewards of these `names`.
pub(super) fn names(names: &[String]) -> Vec<String> {
    let each = names.iter().map(|name| format!("rewards/{name}/mean"));
    ["reward", "completions/mean_length", CUT_OFF].map(String::from).into_iter().chain(each).collect()
}

/// TRL's metrics of a rollout.
pub(super) fn of(samples: &[Sample], names: &[String], group_size: usize) -> Metrics {
    let mut metrics = Metrics::default();
    let mut spread = |[mean_name, deviation_name]: [String; 2], score: &dyn Fn(&Rewarded) -> f64| {
        let (mean, deviation) =
            mean_and_deviation(&samples.iter().map(|one| score(&one.reward)).collect::<Vec<_>>());
        metrics.record(&mean_name, mean);
        metrics.record(&deviation_name, deviation);
    };
    spread(["reward".into(), "reward_std".into()], &|reward| reward.total);
    for (index, name) in names.iter().enumerate() {
        spread(["mean", "std"].map(|kind| format!("rewards/{name}/{kind}")), &|reward| reward.each[index]);
    }
    for Sample { completion, .. } in samples {
        metrics.record("completions/mean_length", completion.tokens.len() as f64);
        metrics.record(CUT_OFF, f64::from(completion.finish == Finish::Length));
    }
    for group in samples.chunks(group_size) {
        metrics
            .record(NO_SIGNAL, f64::from(group.iter().all(|one| one.reward.total == group[0].reward.total)));
    }
    metrics
}

/// A line of `completions.jsonl`.
pub(super) fn describe(one: &Sample, names: &[String], step: u64, advantage: f64) -> Value {
    let each: Map<_, _> =
        names.iter().cloned().zip(one.reward.each.iter().map(|score| json!(score))).collect();
    json!({
        "step": step,
        "prompt": one.prompt_text,
        "completion": one.completion.text,
        "reward": one.reward.total,
        "rewards": each,
        "advantage": advantage,
        "finish": one.completion.finish,
        "completion_ids": one.completion.tokens,
    })
}
