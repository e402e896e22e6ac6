//! A request's choices together, as one reply or as a stream's chunks.

use engine::Progress;

use super::choice::Choice;
use super::job::{Endpoint, Job};
use super::wire::{FinishReason, Reply, Usage, WireChoice};
use crate::refusal::Refusal;

pub(crate) struct Answer<'a> {
    job: &'a Job<'a>,
    id: String,
    created: u64,
    /// Each prompt's in turn.
    choices: Vec<Choice<'a>>,
    /// Whether each has had a chunk. A chat's first names the role.
    has_begun: Vec<bool>,
}

impl<'a> Answer<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        let prompts =
            job.requests.iter().flat_map(|request| std::iter::repeat_n(&request.prompt.tokens, job.n));
        let choices: Vec<_> = prompts.map(|prompt| Choice::new(job, prompt)).collect();
        let kind = if job.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{kind}-{:016x}", super::random());
        Self { job, id, created: super::now(), has_begun: vec![false; choices.len()], choices }
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.is_finished)
    }

    /// Takes what a prompt has gained. `end` gets a prompt and a completion that have ended before the engine knows.
    pub fn take(
        &mut self,
        (prompt, progress): (usize, Progress),
        end: impl Fn(usize, usize),
    ) -> Result<(), Refusal> {
        let choices = &mut self.choices[prompt * self.job.n..][..self.job.n];
        match progress {
            Progress::Scored(scores) => {
                for choice in choices {
                    choice.open(&scores).map_err(Refusal::internal)?;
                    if self.job.requests[prompt].prompt.count == 0 {
                        choice.finish(FinishReason::Length);
                    }
                }
            }
            Progress::Drew { completion, .. } if choices[completion].is_finished => {}
            Progress::Drew { completion, token, finish } => {
                choices[completion].push(&token, finish).map_err(Refusal::internal)?;
                if choices[completion].is_finished && finish.is_none() {
                    end(prompt, completion);
                }
            }
            Progress::NotFinite => {
                let cause =
                    "the model's output is not finite; check its weights and the adapter, or try --dtype f32";
                return Err(Refusal::internal(cause));
            }
        }
        Ok(())
    }

    /// Each prompt counts once, and a stop token counts as written.
    pub fn usage(&self) -> Usage {
        let prompt_tokens = self.job.requests.iter().map(|request| request.prompt.tokens.len()).sum();
        let completion_tokens = self.choices.iter().map(|choice| choice.tokens).sum();
        Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }

    /// The reply to a request that does not stream, once it is finished.
    pub fn whole(&mut self) -> serde_json::Result<Vec<u8>> {
        let gains = self.choices.iter_mut().map(|choice| std::mem::take(&mut choice.gain));
        let choices =
            gains.enumerate().map(|(index, gain)| WireChoice::new(self.job, index, gain, true)).collect();
        self.reply(choices, Some(self.usage()))
    }

    /// A chunk for each choice that has gained something since the last call, and at the end one for the usage.
    pub fn chunks(&mut self) -> serde_json::Result<Vec<Vec<u8>>> {
        let mut chunks = Vec::new();
        for index in 0..self.choices.len() {
            if let Some(gain) = self.choices[index].gain.take() {
                let is_first = !std::mem::replace(&mut self.has_begun[index], true);
                chunks.push(self.reply(vec![WireChoice::new(self.job, index, gain, is_first)], None)?);
            }
        }
        if self.job.streams_usage && self.is_finished() {
            chunks.push(self.reply(Vec::new(), Some(self.usage()))?);
        }
        Ok(chunks)
    }

    fn reply(&self, choices: Vec<WireChoice>, usage: Option<Usage>) -> serde_json::Result<Vec<u8>> {
        let object = match self.job.endpoint {
            Endpoint::Chat if self.job.streams => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        let (id, created, model) = (&self.id, self.created, &self.job.model.name);
        serde_json::to_vec(&Reply { id, object, created, model, choices, usage })
    }
}
