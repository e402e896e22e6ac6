//! Batched generation. Each prompt is read once for its whole group; finished completions leave the
//! batch, and waiting prompts join as the cache has room.

mod draw;
mod options;
mod rows;

use std::ops::Range;

use kernels::{Span, Spans};
use models::Tokens;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use crate::executor::Executor;
use crate::{Error, Result};
pub use options::Sampling;
use rows::FreeRows;

/// Bounds the activations of one pass: a long prompt is read in pieces of this many tokens.
const READ_TOKENS: usize = 2048;
/// Bounds the logits of one pass: no prompt joins a batch that already has this many sequences.
const BATCH_SEQUENCES: usize = 256;

/// Tokens to continue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// Usually from [`ChatTokenizer::prompt`](chat_data::ChatTokenizer::prompt).
    pub tokens: Vec<u32>,
    /// The completions wanted.
    pub count: usize,
    /// Each completion's randomness comes from this and its own index, whatever else is in the batch.
    pub seed: u64,
}

impl Prompt {
    /// Asks for one completion.
    pub fn new(tokens: Vec<u32>, seed: u64) -> Self {
        Self { tokens, count: 1, seed }
    }

    /// Asks for `count` completions.
    pub fn with_count(self, count: usize) -> Self {
        Self { count, ..self }
    }
}

/// What the model wrote.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Generated {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
}

/// Why a completion ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote a stop token.
    Stop,
    /// It reached the longest length allowed.
    Length,
}

/// A prompt that has rows of the cache: its own, and then each completion's.
struct Group {
    prompt: usize,
    rows: Range<usize>,
    /// The prompt's tokens that are in the cache.
    read: usize,
    unfinished: Vec<Unfinished>,
}

/// An unfinished completion.
struct Unfinished {
    index: usize,
    tokens: Vec<u32>,
    rng: ChaCha8Rng,
    /// Its row of this pass's logits, unless its prompt is still being read.
    logits: Option<usize>,
}

pub(crate) fn complete(
    executor: &dyn Executor,
    prompts: &[Prompt],
    sampling: &Sampling,
    stop_tokens: &[u32],
    on_token: &mut dyn FnMut(usize, usize, u32),
) -> Result<Vec<Vec<Generated>>> {
    sampling.validate()?;
    let limit = sampling.max_completion_length;
    if prompts.iter().any(|prompt| prompt.tokens.is_empty()) {
        return Err(Error::Misuse("a prompt has no tokens".into()));
    }
    let rows_for = |prompt: &Prompt| prompt.count.saturating_mul(limit).saturating_add(prompt.tokens.len());
    // A group's recurrent states are charged to its rows.
    let state_share = |prompt: &Prompt| {
        executor
            .cache_bytes_per_sequence()
            .saturating_mul(prompt.count.saturating_add(1))
            .div_ceil(rows_for(prompt))
    };
    let row_bytes = executor.cache_bytes_per_token() + prompts.iter().map(state_share).max().unwrap_or(1);
    let capacity = cache_rows(prompts.iter().map(rows_for), row_bytes, sampling)?;
    let (mut decoder, mut free) = (executor.decoder(capacity)?, FreeRows::new(capacity));
    let is_stop = |token| stop_tokens.contains(&token);

    let mut finished: Vec<Vec<Option<Generated>>> =
        prompts.iter().map(|prompt| vec![None; prompt.count]).collect();
    let mut waiting = prompts.iter().enumerate().filter(|(_, prompt)| prompt.count > 0).peekable();
    let mut groups = Vec::<Group>::new();
    loop {
        while let Some((index, prompt)) = waiting.peek()
            && groups.iter().map(|group| group.unfinished.len()).sum::<usize>() < BATCH_SEQUENCES
            && let Some(rows) = free.take(rows_for(prompt))
        {
            groups.push(Group::new(*index, prompt, rows));
            waiting.next();
        }
        if groups.is_empty() {
            return Ok(finished.into_iter().map(|group| group.into_iter().flatten().collect()).collect());
        }

        let logits = decoder.next_logits(&next_pass(&mut groups, prompts, limit))?;
        let logits: Vec<&[f32]> = logits.chunks(executor.config().vocabulary).collect();
        groups.par_iter_mut().flat_map(|group| &mut group.unfinished).try_for_each(|completion| {
            if let Some(row) = completion.logits {
                completion
                    .tokens
                    .push(draw::token(logits[row], sampling, &mut completion.rng).ok_or(Error::NotFinite)?);
            }
            Ok::<_, Error>(())
        })?;

        for Group { prompt, unfinished, .. } in &mut groups {
            for completion in std::mem::take(unfinished) {
                let newest = completion.logits.and(completion.tokens.last().copied());
                newest.into_iter().for_each(|token| on_token(*prompt, completion.index, token));
                let finish = match newest {
                    Some(token) if is_stop(token) => Finish::Stop,
                    _ if completion.tokens.len() == limit => Finish::Length,
                    _ => {
                        unfinished.push(completion);
                        continue;
                    }
                };
                finished[*prompt][completion.index] = Some(Generated { tokens: completion.tokens, finish });
            }
        }
        for group in groups.extract_if(.., |group| group.unfinished.is_empty()) {
            decoder.release(&group.rows);
            free.give_back(group.rows);
        }
    }
}

/// Room for every group if the budget allows, and never less than the largest needs.
fn cache_rows(
    needs: impl Iterator<Item = usize> + Clone,
    row_bytes: usize,
    sampling: &Sampling,
) -> Result<usize> {
    let budget = (sampling.cache_memory << 20) / row_bytes;
    let largest = needs.clone().max().unwrap_or(1);
    if largest > budget {
        let needed = largest.saturating_mul(row_bytes).div_ceil(1 << 20);
        let cause = format!(
            "one prompt and its completions need {needed} MiB; raise this, or lower --max-completion-length"
        );
        return Err(Error::Option { option: "cache-memory", cause });
    }
    Ok(needs.fold(0, usize::saturating_add).clamp(largest, budget))
}

impl Group {
    fn new(index: usize, prompt: &Prompt, rows: Range<usize>) -> Self {
        let completion = |index| {
            let mut rng = ChaCha8Rng::seed_from_u64(prompt.seed);
            rng.set_stream(index as u64);
            Unfinished { index, tokens: Vec::new(), rng, logits: None }
        };
        Self { prompt: index, rows, read: 0, unfinished: (0..prompt.count).map(completion).collect() }
    }
}

/// The next piece of each unread prompt, and each unfinished completion's newest token.
fn next_pass(groups: &mut [Group], prompts: &[Prompt], limit: usize) -> Tokens {
    let (mut ids, mut spans) = (Vec::new(), Vec::new());
    for group in groups {
        let (prompt, start) = (&prompts[group.prompt].tokens, group.rows.start);
        let prefix = start..start + prompt.len();
        if group.read == prompt.len() {
            for completion in &mut group.unfinished {
                let own = prefix.end + completion.index * limit;
                completion.logits = Some(spans.len());
                spans.push(
                    Span::cached(ids.len()..ids.len() + 1, own..own + completion.tokens.len())
                        .after(prefix.clone()),
                );
                ids.extend(completion.tokens.last());
            }
        } else if ids.len() < READ_TOKENS {
            let piece = &prompt[group.read..prompt.len().min(group.read + READ_TOKENS)];
            group.read += piece.len();
            let logits = (group.read == prompt.len()).then_some(spans.len());
            group.unfinished.iter_mut().for_each(|completion| completion.logits = logits);
            spans.push(Span::cached(ids.len()..ids.len() + piece.len(), start..start + group.read));
            ids.extend(piece);
        }
    }
    Tokens::new(ids, Spans::new(spans))
}
