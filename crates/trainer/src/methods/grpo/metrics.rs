//! What a rollout logs, and what it tells the user.

use objectives::{Metrics, mean_and_deviation};
use serde_json::{Map, Value, json};

use crate::methods::agent::{CALLS, FAILURES, OVERLONG};
use crate::methods::roll_out::Sample;
use crate::{Event, Events, Finish};

/// The rollouts over which a symptom must hold before the user hears of it.
const SYMPTOM_ROLLOUTS: u64 = 3;
const CUT_OFF: &str = "completions/clipped_ratio";
const NO_SIGNAL: &str = "frac_reward_zero_std";
const UNSCORED: &str = "frac_unscored";
const SYMPTOMS: [(&str, &str); 5] = [
    (FAILURES, "most calls of tools fail; completions.jsonl has the errors that the model was shown"),
    (UNSCORED, "no reward applies to most completions, so they teach nothing; add one that does"),
    (
        OVERLONG,
        "most tools' results leave no room for an answer; raise --max-completion-length, or lower --max-tool-output",
    ),
    (CUT_OFF, "most completions are cut off; raise --max-completion-length, or ask for shorter answers"),
    (
        NO_SIGNAL,
        "in most groups all rewards are equal, so they teach nothing; try other prompts, a finer reward or more generations",
    ),
];

/// For each symptom, the rollouts in a row that had it, until it is reported.
pub(super) struct Symptoms([Option<u64>; SYMPTOMS.len()]);

impl Default for Symptoms {
    fn default() -> Self {
        Self([Some(0); SYMPTOMS.len()])
    }
}

impl Symptoms {
    pub fn report(&mut self, metrics: &Metrics, events: Events<'_>) {
        let means = metrics.means();
        for ((name, advice), run) in SYMPTOMS.into_iter().zip(&mut self.0) {
            *run = run.map(|rollouts| if means.get(name) > Some(&0.5) { rollouts + 1 } else { 0 });
            if run.take_if(|rollouts| *rollouts == SYMPTOM_ROLLOUTS).is_some() {
                events(Event::Warning(advice.into()));
            }
        }
    }
}

/// The metrics that can rank checkpoints, with the rewards of these `names`.
pub(super) fn names(names: &[String], has_tools: bool) -> Vec<String> {
    let each = names.iter().map(|name| format!("rewards/{name}/mean"));
    let usual = ["reward", "completions/mean_length", CUT_OFF].into_iter().chain(has_tools.then_some(CALLS));
    usual.map(String::from).chain(each).collect()
}

/// The totals of the completions that some reward applies to.
fn totals(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(|one| one.reward.total).filter(|total| !total.is_nan()).collect()
}

/// TRL's metrics of a rollout, and the share of it that each reward gave no score for, where there is one.
pub(super) fn of(samples: &[Sample], names: &[String], group_size: usize) -> Metrics {
    let mut metrics = Metrics::default();
    let mut spread = |[mean_name, deviation_name, skipped_name]: [String; 3], scores: Vec<f64>| {
        let ((mean, deviation), count) = (mean_and_deviation(&scores), scores.len() as f64);
        if !scores.is_empty() {
            metrics.record(&mean_name, mean);
            metrics.record(&deviation_name, deviation);
        }
        if scores.len() < samples.len() {
            metrics.record(&skipped_name, 1.0 - count / samples.len() as f64);
        }
    };
    spread(["reward", "reward_std", UNSCORED].map(String::from), totals(samples));
    for (index, name) in names.iter().enumerate() {
        let scores = samples.iter().filter_map(|one| one.reward.each[index]).collect();
        spread(["mean", "std", UNSCORED].map(|kind| format!("rewards/{name}/{kind}")), scores);
    }
    for Sample { written, .. } in samples {
        metrics.record("completions/mean_length", written.drawn_tokens() as f64);
        metrics.record(CUT_OFF, f64::from(written.finish == Finish::Length));
    }
    for group in samples.chunks(group_size).map(totals) {
        metrics
            .record(NO_SIGNAL, f64::from(!group.is_empty() && group.iter().all(|total| *total == group[0])));
    }
    metrics
}

/// A line of `completions.jsonl`.
pub(super) fn describe(
    Sample { prompt_text, written, reward, .. }: &Sample,
    names: &[String],
    step: u64,
    advantage: f64,
) -> Value {
    let each: Map<_, _> = names.iter().cloned().zip(reward.each.iter().map(|score| json!(score))).collect();
    let mut line = json!({
        "step": step,
        "prompt": prompt_text,
        "completion": written.text,
        "reward": reward.total,
        "rewards": each,
        "advantage": advantage,
        "finish": written.finish,
        "completion_ids": written.tokens,
    });
    if !written.turns.is_empty() {
        line["turns"] = json!(written.turns);
        line["tool_spans"] = written.tool_spans.iter().map(|span| json!([span.start, span.end])).collect();
    }
    if !reward.extras.is_empty() {
        line["extras"] = json!(reward.extras);
    }
    line
}
