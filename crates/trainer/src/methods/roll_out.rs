//! Sampling groups of completions, with their tool calls and their rewards under way beside the sampling.

use std::rc::Rc;

use chat_data::Example;
use objectives::Metrics;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::agent::{Agent, Next};
use super::episode::{Episode, Opening, Transcript};
use super::rewards::{Rewarded, Rewards, RunState};
use crate::bridge::POLL;
use crate::verbs::{Generation, Place};
use crate::{Events, Prompt, Result, Sampling, Trainer};

/// The groups that are wanted.
pub(super) struct Groups<'a> {
    /// A row for each, and the seed that all its randomness comes from.
    pub rows: Vec<(Example, u64)>,
    /// The completions in each.
    pub size: usize,
    pub sampling: &'a Sampling,
    pub state: RunState,
}

/// A completion and its rewards.
#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    pub prompt: Vec<u32>,
    pub prompt_text: String,
    pub written: Transcript,
    pub reward: Rewarded,
}

/// The seed of a group's completion, which for the first is the group's.
fn seed_of(group: u64, index: usize) -> u64 {
    if index == 0 { group } else { xxh3_64([group, index as u64].map(u64::to_le_bytes).as_flattened()) }
}

/// Each completion before its first token, and its seed.
fn open(
    trainer: &Trainer,
    agent: Option<&mut Agent<'_>>,
    groups: Groups<'_>,
) -> Result<(Vec<Episode>, Vec<u64>)> {
    let (mut episodes, mut seeds) = (Vec::new(), Vec::new());
    for (row, seed) in groups.rows {
        let (tokens, conversation) = (row.sequence.tokens().to_vec(), row.prompt.conversation.clone());
        let (row, prompt) = (Rc::new(row), Rc::new(Opening::new(tokens, conversation, trainer.tokenizer())?));
        for index in 0..groups.size {
            episodes.push(Episode::new(episodes.len(), Rc::clone(&row), Rc::clone(&prompt)));
            seeds.push(seed_of(seed, index));
        }
    }
    agent.map(|agent| agent.open(&mut episodes, &seeds, trainer.tokenizer())).transpose()?;
    Ok((episodes, seeds))
}

/// Samples and rewards `groups`, one after another in the result, with what their tools and rewards logged.
///
/// On the CPU a group does not depend on the others, so they may be shared out among calls.
pub(super) fn roll_out(
    trainer: &Trainer,
    (rewards, mut agent): (&mut Rewards<'_>, Option<&mut Agent<'_>>),
    groups: Groups<'_>,
    events: Events<'_>,
) -> Result<(Vec<Sample>, Metrics)> {
    let Groups { size, sampling, state, .. } = groups;
    if groups.rows.is_empty() {
        return Ok(Default::default());
    }
    let mut scoring = rewards.begin(groups.rows.len() * size, state)?;
    let (mut episodes, seeds) = open(trainer, agent.as_deref_mut(), groups)?;

    // An environment may give each completion a prompt of its own. Those that have the same one share it.
    let (mut prompts, mut firsts, mut places) = (Vec::new(), Vec::new(), Vec::<Place>::new());
    for alike in episodes.chunk_by(|a, b| Rc::ptr_eq(&a.prompt, &b.prompt)) {
        places.extend((0..alike.len()).map(|index| (prompts.len(), index)));
        firsts.push(alike[0].number);
        prompts.push(
            Prompt::new(alike[0].prompt.tokens.clone(), seeds[alike[0].number]).with_count(alike.len()),
        );
    }
    let mut generation = Generation::new(trainer, &prompts, sampling, agent.is_some())?;
    let (mut unfinished, mut metrics) = (vec![size; episodes.len() / size], Metrics::default());
    while unfinished.iter().any(|count| *count > 0) {
        let (has_work, mut due) = (generation.has_work(), Vec::new());
        for turn in if has_work { generation.step(|_, _, _| {})? } else { Vec::new() } {
            let episode = &mut episodes[firsts[turn.place.0] + turn.place.1];
            (episode.written.text, episode.written.finish) =
                (turn.completion.text.clone(), turn.completion.finish);
            let calls_tools = match &mut agent {
                Some(agent) => agent.take_turn(episode, &turn, trainer.tokenizer())?,
                None => false,
            };
            episode.written.tokens.extend(turn.completion.tokens);
            due.extend((!calls_tools).then_some((episode.number, Next::End)));
        }
        if let Some(agent) = &mut agent {
            due.extend(agent.collect(&mut episodes, trainer, sampling.max_completion_length)?);
        }
        if !has_work && due.is_empty() {
            std::thread::sleep(POLL);
        }
        for (number, next) in due {
            if let Next::Results(tokens) = next {
                generation.extend(places[number], &tokens)?;
                continue;
            }
            generation.end(places[number]);
            agent.iter_mut().for_each(|agent| agent.close(&mut episodes[number], &mut metrics));
            unfinished[number / size] -= 1;
            if unfinished[number / size] == 0 {
                scoring.submit(&episodes[number / size * size..][..size]);
            }
        }
        scoring.collect(events)?;
    }
    drop(generation);
    let (rewarded, logged) = scoring.finish(&episodes, sampling.max_completion_length, events)?;
    metrics.merge(&logged);
    let sample = |(Episode { prompt, written, .. }, reward)| Sample {
        prompt: prompt.tokens.clone(),
        prompt_text: prompt.text.clone(),
        written,
        reward,
    };
    Ok((episodes.into_iter().zip(rewarded).map(sample).collect(), metrics))
}
