//! Batched generation. Each prompt is read once for its whole group; finished completions leave the
//! batch, and waiting prompts join as the cache has room.

mod draw;
mod rows;

use std::ops::Range;

use chat_data::{ChatTokenizer, SpecialTokens};
use kernels::{Span, Spans};
use models::Tokens;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use crate::engine::Engine;
use crate::{Error, Result, Sampling};
use rows::FreeRows;

/// Bounds the activations of one pass: a long prompt is read in pieces of this many tokens.
const READ_TOKENS: usize = 2048;
/// Bounds the logits of one pass: no prompt joins a batch that already has this many sequences.
const BATCH_SEQUENCES: usize = 256;

/// Tokens to continue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// Usually from [`ChatTokenizer::prompt`].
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
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Their text, without special tokens or the stop token.
    pub text: String,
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

/// A model that completes prompts. A benchmark's has no tokenizer, and gives no text.
pub(crate) struct Speaker<'a> {
    pub engine: &'a dyn Engine,
    pub vocabulary: usize,
    pub stop_tokens: Vec<u32>,
    pub tokenizer: Option<&'a ChatTokenizer>,
}

/// A prompt that has rows of the cache: its own, and then each completion's.
struct Group {
    prompt: usize,
    rows: Range<usize>,
    /// The prompt's tokens that are in the cache.
    read: usize,
    writers: Vec<Writer>,
}

/// An unfinished completion.
struct Writer {
    index: usize,
    tokens: Vec<u32>,
    rng: ChaCha8Rng,
    /// Its row of this pass's logits, unless its prompt is still being read.
    logits: Option<usize>,
}

pub(crate) fn complete(
    speaker: &Speaker<'_>,
    prompts: &[Prompt],
    sampling: &Sampling,
    on_token: &mut dyn FnMut(usize, usize, u32),
) -> Result<Vec<Vec<Completion>>> {
    sampling.validate()?;
    let limit = sampling.max_completion_length;
    if prompts.iter().any(|prompt| prompt.tokens.is_empty()) {
        return Err(Error::Misuse("a prompt has no tokens".into()));
    }
    let rows_for = |prompt: &Prompt| prompt.count.saturating_mul(limit).saturating_add(prompt.tokens.len());
    // A group's recurrent states are charged to its rows.
    let state_share = |prompt: &Prompt| {
        speaker
            .engine
            .cache_bytes_per_sequence()
            .saturating_mul(prompt.count.saturating_add(1))
            .div_ceil(rows_for(prompt))
    };
    let row_bytes =
        speaker.engine.cache_bytes_per_token() + prompts.iter().map(state_share).max().unwrap_or(1);
    let capacity = cache_rows(prompts.iter().map(rows_for), row_bytes, sampling)?;
    let (mut decoder, mut free) = (speaker.engine.decoder(capacity)?, FreeRows::new(capacity));
    let is_stop = |token| speaker.stop_tokens.contains(&token);

    let mut finished: Vec<Vec<Option<Completion>>> =
        prompts.iter().map(|prompt| vec![None; prompt.count]).collect();
    let mut waiting = prompts.iter().enumerate().filter(|(_, prompt)| prompt.count > 0).peekable();
    let mut groups = Vec::<Group>::new();
    loop {
        while let Some((index, prompt)) = waiting.peek()
            && groups.iter().map(|group| group.writers.len()).sum::<usize>() < BATCH_SEQUENCES
            && let Some(rows) = free.take(rows_for(prompt))
        {
            groups.push(Group::new(*index, prompt, rows));
            waiting.next();
        }
        if groups.is_empty() {
            return Ok(finished.into_iter().map(|group| group.into_iter().flatten().collect()).collect());
        }

        let logits = decoder.next_logits(&next_pass(&mut groups, prompts, limit))?;
        let logits: Vec<&[f32]> = logits.chunks(speaker.vocabulary).collect();
        groups.par_iter_mut().flat_map(|group| &mut group.writers).try_for_each(|writer| {
            if let Some(row) = writer.logits {
                writer
                    .tokens
                    .push(draw::token(logits[row], sampling, &mut writer.rng).ok_or(Error::NotFinite)?);
            }
            Ok::<_, Error>(())
        })?;

        for Group { prompt, writers, .. } in &mut groups {
            for writer in std::mem::take(writers) {
                let newest = writer.logits.and(writer.tokens.last().copied());
                newest.into_iter().for_each(|token| on_token(*prompt, writer.index, token));
                let (finish, spoken) = match newest {
                    Some(token) if is_stop(token) => (Finish::Stop, writer.tokens.len() - 1),
                    _ if writer.tokens.len() == limit => (Finish::Length, limit),
                    _ => {
                        writers.push(writer);
                        continue;
                    }
                };
                let decode = |tokenizer: &ChatTokenizer| {
                    tokenizer.decode(&writer.tokens[..spoken], SpecialTokens::Skip)
                };
                let text = speaker.tokenizer.map(decode).transpose()?.unwrap_or_default();
                finished[*prompt][writer.index] = Some(Completion { tokens: writer.tokens, text, finish });
            }
        }
        for group in groups.extract_if(.., |group| group.writers.is_empty()) {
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
        return Err(Error::option("cache-memory", cause));
    }
    Ok(needs.fold(0, usize::saturating_add).clamp(largest, budget))
}

impl Group {
    fn new(index: usize, prompt: &Prompt, rows: Range<usize>) -> Self {
        let writer = |index| {
            let mut rng = ChaCha8Rng::seed_from_u64(prompt.seed);
            rng.set_stream(index as u64);
            Writer { index, tokens: Vec::new(), rng, logits: None }
        };
        Self { prompt: index, rows, read: 0, writers: (0..prompt.count).map(writer).collect() }
    }
}

/// The next piece of each unread prompt, and each writer's newest token.
fn next_pass(groups: &mut [Group], prompts: &[Prompt], limit: usize) -> Tokens {
    let (mut ids, mut spans) = (Vec::new(), Vec::new());
    for group in groups {
        let (prompt, start) = (&prompts[group.prompt].tokens, group.rows.start);
        let prefix = start..start + prompt.len();
        if group.read == prompt.len() {
            for writer in &mut group.writers {
                let own = prefix.end + writer.index * limit;
                writer.logits = Some(spans.len());
                spans.push(
                    Span::cached(ids.len()..ids.len() + 1, own..own + writer.tokens.len())
                        .after(prefix.clone()),
                );
                ids.extend(writer.tokens.last());
            }
        } else if ids.len() < READ_TOKENS {
            let piece = &prompt[group.read..prompt.len().min(group.read + READ_TOKENS)];
            group.read += piece.len();
            let logits = (group.read == prompt.len()).then_some(spans.len());
            group.writers.iter_mut().for_each(|writer| writer.logits = logits);
            spans.push(Span::cached(ids.len()..ids.len() + piece.len(), start..start + group.read));
            ids.extend(piece);
        }
    }
    Tokens::new(ids, Spans::new(spans))
}
