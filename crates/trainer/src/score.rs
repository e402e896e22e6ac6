//! A task's score: greedy answers to held-out prompts, judged against the rows' own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use chat_data::{Dataset, Example, SpecialTokens, Task};
use objectives::Metrics;
use objectives::rewards::Attempt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::Reader;
use crate::event::Events;
use crate::methods::Judge;
use crate::{
    Error, Event, Finish, GrpoOptions, Method, MethodOptions, Phase, Prompt, Result, Sampling, Trainer,
};

/// The prompts that are answered together, between two reports of progress.
const BATCH_PROMPTS: usize = 64;
const STOPPED: &str = "stopped";

/// How good a model's generated answers are.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// Each reward's mean, by its name.
    pub scores: BTreeMap<String, f64>,
    /// The share of answers that ended by themselves.
    pub stopped: f64,
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scores.iter().try_for_each(|(name, mean)| write!(formatter, "{name} {mean:.3}, "))?;
        write!(formatter, "{:.0}% of answers stop", 100.0 * self.stopped)
    }
}

/// The rewards that `--score` names.
fn rewards(names: &[String]) -> GrpoOptions {
    GrpoOptions { reward: names.to_vec(), ..GrpoOptions::default() }
}

pub(crate) fn validate(names: &[String]) -> Result<()> {
    rewards(names).built_in_rewards().map(drop).map_err(|fault| match fault {
        Error::Option { cause, .. } => Error::option("score", cause),
        other => other,
    })
}

/// What a run with these scores can rank its checkpoints by, besides its method's metrics.
pub(crate) fn metric_names(names: &[String]) -> Result<Vec<String>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    Ok([Judge::new(&rewards(names), Vec::new())?.names, vec![STOPPED.into()]].concat())
}

/// `options` without the limits on generation that only the score has a use for.
pub(crate) fn method_options(method: Method, options: &MethodOptions, names: &[String]) -> MethodOptions {
    let (mut options, usual) = (options.clone(), Sampling::default());
    if method != Method::Grpo && !names.is_empty() {
        options.sampling.max_completion_length = usual.max_completion_length;
        options.sampling.cache_memory = usual.cache_memory;
    }
    options
}

pub(crate) struct Scorer {
    judge: Judge<'static>,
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
        let judge = Judge::new(&rewards(names), Vec::new())?;
        if options.skip_invalid {
            prompts = judge.scorable(&prompts, events)?;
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

        let tokenizer = &reader.source.tokenizer;
        judge.check(&prompts, &|tokens| Ok(tokenizer.decode(tokens, SpecialTokens::Keep)?), events)?;
        let mut sampling = Sampling { cache_memory: limits.cache_memory, ..Sampling::default() };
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
        Ok(Some(Self { judge, rows, sampling }))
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
            for (row, verdict) in self.judge.score(&attempts.collect::<Vec<_>>())?.into_iter().enumerate() {
                let (each, answer) = (self.judge.names.iter().zip(&verdict.each), &answers[row]);
                each.clone().for_each(|(name, score)| means.record(name, *score));
                means.record(STOPPED, f64::from(answer.finish == Finish::Stop));
                if verdict.each.iter().any(|score| *score < 1.0) {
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
