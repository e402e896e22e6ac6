//! A task's score: greedy answers to held-out prompts, judged against the rows' own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use chat_data::{Dataset, Example, SpecialTokens, Task};
use objectives::Metrics;
use objectives::rewards::Attempt;
use serde_json::{Value, json};

use super::rewards::Rewards;
use crate::event::Events;
use crate::inputs::Reader;
use crate::{Error, Event, Finish, GrpoOptions, Phase, Prompt, Result, Sampling, Scores, Trainer};

/// The prompts that are answered together, between two reports of progress.
const BATCH_PROMPTS: usize = 64;
const STOPPED: &str = "stopped";
/// The limits on generation that a score keeps to.
pub(super) const OPTIONS: [&str; 2] = ["max-completion-length", "cache-memory"];

/// The rewards that `--score` names.
fn named(names: &[String]) -> Result<Rewards<'static>> {
    Rewards::new(&GrpoOptions { reward: names.to_vec(), ..GrpoOptions::default() }, Vec::new())
}

/// What a run with these scores can rank its checkpoints by, besides its method's metrics.
pub(crate) fn metric_names(names: &[String]) -> Result<Vec<String>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    Ok([named(names)?.names, vec![STOPPED.into()]].concat())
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
        limits: &Sampling,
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
        let rewards = named(names)?;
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
        sampling.cache_memory = limits.cache_memory;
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
        let (mut means, mut wrong, mut done) = (Metrics::default(), Vec::new(), 0);
        for rows in self.rows.chunks(BATCH_PROMPTS) {
            let prompts: Vec<_> =
                rows.iter().map(|row| Prompt::new(row.sequence.tokens().to_vec(), 0)).collect();
            let decode = |prompt: &Prompt| trainer.tokenizer().decode(&prompt.tokens, SpecialTokens::Keep);
            let texts = prompts.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
            let answers = trainer.sample(&prompts, &self.sampling)?.concat();

            let attempts = (0..rows.len()).map(|row| {
                let mut attempt = Attempt::new(&texts[row], &answers[row].text, &rows[row].columns);
                attempt.length_share =
                    answers[row].tokens.len() as f64 / self.sampling.max_completion_length as f64;
                attempt
            });
            for (row, rewarded) in self.rewards.score(&attempts.collect::<Vec<_>>())?.into_iter().enumerate()
            {
                let (each, answer) = (self.rewards.names.iter().zip(&rewarded.each), &answers[row]);
                each.clone().for_each(|(name, score)| means.record(name, *score));
                means.record(STOPPED, f64::from(answer.finish == Finish::Stop));
                if rewarded.each.iter().any(|score| *score < 1.0) {
                    wrong.push(json!({
                        "row": rows[row].origin.to_string(),
                        "prompt": texts[row],
                        "expected": rows[row].columns.get("answer"),
                        "answer": answer.text,
                        "finish": answer.finish,
                        "scores": each.collect::<BTreeMap<_, _>>(),
                    }));
                }
            }
            done += rows.len() as u64;
            events(Event::Progress { phase: Phase::Scoring, done, total: self.rows.len() as u64 });
        }
        let mut scores = means.means();
        let stopped = scores.remove(STOPPED).expect("a dataset has a row");
        Ok((Scores { scores, stopped }, wrong))
    }
}
