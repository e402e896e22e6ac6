//! One running batch, which requests join and leave.

use std::collections::{BTreeSet, VecDeque};

use models::Window;

use super::cache_size::CacheSize;
use super::group::{BATCH_SEQUENCES, Group, PassBuilder};
use super::request::{Progress, Request};
use super::rows::FreeRows;
use crate::executor::{Decoder, Executor};
use crate::{Error, Result};

/// A KV cache, the requests that share it, and those that wait for room, in the order that they came.
///
/// On the CPU a completion depends only on its own request: not on the others, nor on the cache's size.
pub struct Scheduler<'a> {
    decoder: Box<dyn Decoder + 'a>,
    executor: &'a dyn Executor,
    size: CacheSize,
    window: Option<Window>,
    free_rows: FreeRows,
    free_window_rows: FreeRows,
    free_states: usize,
    waiting: VecDeque<(u64, Request)>,
    running: Vec<Group>,
}

impl<'a> Scheduler<'a> {
    /// No request joins a batch that already has this many sequences.
    pub const BATCH_SEQUENCES: usize = BATCH_SEQUENCES;

    pub(crate) fn new(executor: &'a dyn Executor, size: CacheSize) -> Result<Self> {
        Ok(Self {
            decoder: executor.decoder(size.rows, size.window_rows).map_err(with_own_remedy)?,
            executor,
            size,
            window: executor.config().window(),
            free_rows: FreeRows::new(size.rows),
            free_window_rows: FreeRows::new(size.window_rows),
            free_states: size.states,
            waiting: VecDeque::new(),
            running: Vec::new(),
        })
    }

    /// The tokens that the cache holds. A request takes its prompt's, and the most for each completion.
    pub fn cache_tokens(&self) -> usize {
        self.size.rows
    }

    /// The most completions of one prompt, which a hybrid model's recurrent states can make few.
    pub fn most_completions(&self) -> usize {
        self.size.states.saturating_sub(1)
    }

    /// Whether no request is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether a [`step`](Self::step) would take any request further. It would not while all are paused.
    pub fn has_work(&mut self) -> bool {
        self.admit();
        !self.running.iter().all(Group::is_paused)
    }

    /// Queues a request under an `id` of the caller's choice. It is refused if it could never run.
    pub fn submit(&mut self, id: u64, request: Request) -> Result<()> {
        request.validate(self.executor.vocabulary(request.adapter))?;
        let length = request.prompt.tokens.len().saturating_add(request.sampling.max_completion_length);
        if let Some(most) = self.executor.config().longest_generation().filter(|most| length > *most) {
            let cause = format!(
                "this model's LongRoPE changes past {most} tokens, so a prompt and its completion may have only \
                 that many, not {length}"
            );
            return Err(Error::Option { option: "max-completion-length", cause });
        }
        let need = CacheSize::of(&request, self.window);
        if need.rows > self.size.rows
            || need.window_rows > self.size.window_rows
            || need.states > self.size.states
        {
            let cause = "the cache cannot hold this prompt and its completions; raise this".into();
            return Err(Error::Option { option: "cache-memory", cause });
        }
        self.waiting.push_back((id, request));
        Ok(())
    }

    /// Drops a request, unless it has finished, and frees its rows.
    pub fn cancel(&mut self, id: u64) {
        self.waiting.retain(|(waiting, _)| *waiting != id);
        self.remove(|group| group.id == id);
    }

    /// Ends one completion of a running request, as a stop string does.
    pub fn end(&mut self, id: u64, completion: usize) {
        self.running.iter_mut().filter(|group| group.id == id).for_each(|group| group.end(completion));
        self.remove(Group::is_finished);
    }

    /// Lets a [paused](Request::pauses) completion go on after `tokens`, which count towards its length. Only they
    /// and its stop token are read, since the rest is in the cache.
    pub fn extend(&mut self, id: u64, completion: usize, tokens: &[u32]) -> Result<()> {
        if let Some(group) = self.running.iter_mut().find(|group| group.id == id) {
            let vocabulary = self.executor.vocabulary(group.request.adapter);
            if let Some(&token) = tokens.iter().find(|token| **token as usize >= vocabulary) {
                return Err(Error::UnknownToken { token, vocabulary });
            } else if group.extend(completion, tokens) {
                return Ok(());
            }
        }
        Err(Error::Misuse("that completion is not paused, or has no room to go on after these tokens".into()))
    }

    /// Lets waiting requests in, and takes each running one a token or a piece of its prompt further, in one pass
    /// for each adapter. An error is the device's, and no request can go on after it.
    pub fn step(&mut self) -> Result<Vec<(u64, Progress)>> {
        self.admit();
        let mut progress = Vec::new();
        let awake = self.running.iter().filter(|group| !group.is_paused());
        for adapter in awake.map(|group| group.request.adapter).collect::<BTreeSet<_>>() {
            let mut groups: Vec<_> =
                self.running.iter_mut().filter(|group| group.request.adapter == adapter).collect();
            let mut pass = PassBuilder::default();
            groups.iter_mut().for_each(|group| group.join(&mut pass));
            let pass = pass.finish(adapter);
            let decoded = self.decoder.next_tokens(&pass).map_err(with_own_remedy)?;
            for group in groups {
                progress.extend(group.advance(&pass, &decoded).into_iter().map(|gain| (group.id, gain)));
            }
        }
        self.remove(Group::is_finished);
        Ok(progress)
    }

    fn admit(&mut self) {
        while let Some(need) = self.waiting.front().map(|(_, request)| CacheSize::of(request, self.window))
            && self.running.iter().map(Group::sequences).sum::<usize>() < BATCH_SEQUENCES
            && need.states <= self.free_states
            && self.free_window_rows.has(need.window_rows)
            && let Some(rows) = self.free_rows.take(need.rows)
            && let Some(window_rows) = self.free_window_rows.take(need.window_rows)
            && let Some((id, request)) = self.waiting.pop_front()
        {
            self.free_states -= need.states;
            self.running.push(Group::new(id, request, [rows, window_rows], self.window));
        }
        // A request may ask for nothing at all.
        self.remove(Group::is_finished);
    }

    fn remove(&mut self, is_over: impl Fn(&Group) -> bool) {
        for group in self.running.extract_if(.., |group| is_over(group)) {
            self.decoder.release(&group.rows);
            self.free_states += CacheSize::of(&group.request, self.window).states;
            self.free_rows.give_back(group.rows);
            self.free_window_rows.give_back(group.window_rows);
        }
    }
}

/// A device names the remedies for training.
fn with_own_remedy(error: Error) -> Error {
    match error {
        Error::OutOfMemory { cause, .. } => {
            let remedy = "give a lower --cache-memory, or close other programs that use the card".into();
            Error::OutOfMemory { cause, remedy }
        }
        other => other,
    }
}
