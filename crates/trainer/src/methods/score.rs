//! A task's score: greedy answers to held-out prompts, judged against the rows' own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use chat_data::{Dataset, Example, Task};
use objectives::Metrics;
use serde_json::{Value, json};

use super::rewards::{Rewards, RunState};
use super::roll_out::{Groups, Sample, roll_out};
use super::step::map_among;
use crate::config::{has_judge, named_rewards};
use crate::event::Events;
use crate::inputs::Reader;
use crate::{Error, Event, Finish, GrpoOptions, MethodOptions, Phase, Result, Sampling, Scores, Trainer};

/// The prompts that are answered together, between two reports of progress.
const BATCH_PROMPTS: usize = 64;
const STOPPED: &str = "stopped";
/// The settings of generation that a score keeps to.
const OPTIONS: [&str; 4] = ["max-completion-length", "cache-memory", "repetition-penalty", "stop-strings"];

/// Whether the scores of these `names` read `option`.
pub(super) fn uses_option(names: &[String], option: &str) -> bool {
    !names.is_empty() && OPTIONS.contains(&option)
        || has_judge(names) && (GrpoOptions::OF_JUDGE.contains(&option) || option == "reward-timeout")
}

/// The rewards that `--score` names. A judge's settings are in `options`.
fn named(names: &[String], options: &GrpoOptions) -> Result<Rewards<'static>> {
    named_rewards("score", names)?;
    options.validate_limits()?;
    let (reward, reward_command, reward_weights) = (names.to_vec(), Vec::new(), Vec::new());
    Rewards::new(
        &GrpoOptions { reward, reward_command, reward_weights, ..options.clone() },
        None,
        Default::default(),
    )
}

/// What a run with these scores can rank its checkpoints by, besides its method's metrics.
pub(crate) fn metric_names(names: &[String], options: &GrpoOptions) -> Result<Vec<String>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    Ok([named(names, options)?.names, vec![STOPPED.into()]].concat())
}

pub(crate) struct Scorer {
    rewards: Rewards<'static>,
    rows: Vec<Example>,
    sampling: Sampling,
}

impl Scorer {
    /// Reads the held-out rows of `paths` again, as prompts. `reader` is the one that read them for the loss.
    pub fn read(
        names: &[String],
        (reader, paths): (&Reader<'_>, &[PathBuf]),
        held_out: &Dataset,
        all: &MethodOptions,
        events: Events<'_>,
    ) -> Result<Option<Self>> {
        if names.is_empty() {
            return Ok(None);
        }
        let mut options = reader.options.for_prompts();
        // Such a split depends on the task, so its rows are picked out of all.
        let is_picked = options.legacy_rows && options.eval_split.is_some();
        if is_picked {
            (options.eval_split, options.eval_limit) = (None, None);
        }
        let (reader, mut heard) = (Reader { options: &options, task: Task::Prompts, ..*reader }, Vec::new());
        let mut prompts = reader.for_evaluation(paths, &mut |event| heard.push(event))?;
        let (rewards, limits) = (named(names, &all.grpo)?, &all.sampling);
        if options.skip_invalid {
            prompts = rewards.scorable(&prompts, events)?;
        }
        let mut rows: Vec<Example> = prompts.examples().collect();
        if is_picked {
            let held_out: BTreeSet<_> =
                held_out.examples().map(|row| (row.origin.path, row.origin.line)).collect();
            rows.retain(|row| held_out.contains(&(row.origin.path.clone(), row.origin.line)));
            if rows.is_empty() {
                return Err(Error::option("score", "no held-out row has a prompt to answer"));
            }
        } else if prompts.summary().rows != held_out.summary().rows {
            // The same rows would have the same warnings, which the user has seen.
            heard.into_iter().filter(|event| matches!(event, Event::Warning(_))).for_each(&mut *events);
        }

        let (tokenizer, mut sampling) = (&reader.source.tokenizer, Sampling::default());
        rewards.check(&prompts, tokenizer, events)?;
        (sampling.cache_memory, sampling.repetition_penalty) =
            (limits.cache_memory, limits.repetition_penalty);
        sampling.stop_strings.clone_from(&limits.stop_strings);
        if limits.max_completion_length != sampling.max_completion_length {
            sampling.max_completion_length = limits.max_completion_length;
        } else {
            // A right answer must not be cut off by a limit that nobody chose.
            for example in &rows {
                let answer = example.columns.get("answer").and_then(Value::as_str).unwrap_or_default();
                let room = (2 * tokenizer.encode(answer)?.len()).min(options.max_length);
                sampling.max_completion_length = sampling.max_completion_length.max(room);
            }
        }
        sampling.validate()?;
        Ok(Some(Self { rewards, rows, sampling }))
    }

    /// The scores, and a record of each answer that fell short of full marks.
    pub fn run(&mut self, trainer: &Trainer, events: Events<'_>) -> Result<(Scores, Vec<Value>)> {
        let (batches, mut heard) = (Vec::from_iter(self.rows.chunks(BATCH_PROMPTS)), Vec::new());
        let answers = map_among(trainer.world(), (&batches, Phase::Scoring), events, |rows| {
            let rows = rows.iter().map(|row| (row.clone(), 0)).collect();
            let groups = Groups { rows, size: 1, sampling: &self.sampling, state: RunState::default() };
            Ok(roll_out(trainer, (&mut self.rewards, None), groups, &mut |event| heard.push(event))?.0)
        })?;
        heard.into_iter().for_each(&mut *events);
        let (mut means, mut wrong, mut unscored) = (Metrics::default(), Vec::new(), 0);
        for (row, Sample { prompt_text, written, reward, .. }) in
            self.rows.iter().zip(answers.into_iter().flatten())
        {
            let each = self.rewards.names.iter().zip(&reward.each);
            each.clone().for_each(|(name, score)| score.iter().for_each(|score| means.record(name, *score)));
            means.record(STOPPED, f64::from(written.finish == Finish::Stop));
            unscored += usize::from(reward.each.contains(&None));
            if reward.each.iter().any(|score| *score < Some(1.0)) {
                wrong.push(json!({
                    "row": row.origin.to_string(),
                    "prompt": prompt_text,
                    "expected": row.columns.get("answer"),
                    "answer": written.text,
                    "finish": written.finish,
                    "scores": each.collect::<BTreeMap<_, _>>(),
                }));
            }
        }
        let mut scores = means.means();
        if let Some(name) = self.rewards.names.iter().find(|name| !scores.contains_key(*name)) {
            return Err(Error::Reward { reward: name.clone(), cause: "it scored no answer".into() });
        } else if unscored > 0 {
            events(Event::Warning(format!(
                "{unscored} answer(s) got no score from the judge, and are not in its mean"
            )));
        }
        let stopped = scores.remove(STOPPED).expect("a dataset has a row");
        Ok((Scores { scores, stopped }, wrong))
    }
}
