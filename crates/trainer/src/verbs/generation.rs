//! Sampling as text: a running batch whose turns are handed out as they end.

use chat_data::{ChatTokenizer, SpecialTokens, StopStrings, TextStream};
use engine::{Finish, Progress, Prompt, Request, Scheduler};

use super::{Completion, Trainer};
use crate::{Error, Result, Sampling};

/// A prompt's index, and that of one of its completions.
pub(crate) type Place = (usize, usize);

pub(crate) struct Generation<'a> {
    tokenizer: &'a ChatTokenizer,
    scheduler: Scheduler<'a>,
    stop_strings: &'a [String],
    drafts: Vec<Vec<Draft<'a>>>,
}

/// A turn that is being written.
#[derive(Default)]
struct Draft<'a> {
    tokens: Vec<u32>,
    watch: Option<(TextStream<'a>, StopStrings<'a>)>,
}

/// A turn that has ended.
pub(crate) struct Turn {
    pub place: Place,
    pub completion: Completion,
    /// Whether a stop token ended it. In a generation that pauses, it must then be extended or ended.
    pub has_stop_token: bool,
}

impl<'a> Generation<'a> {
    /// If it `pauses`, a completion stays in the cache after a stop token.
    pub fn new(
        trainer: &'a Trainer,
        prompts: &[Prompt],
        sampling: &'a Sampling,
        pauses: bool,
    ) -> Result<Self> {
        sampling.validate()?;
        let request = |prompt: &Prompt| {
            let mut request = Request::new(prompt.clone(), sampling.clone(), trainer.source.stop_tokens());
            request.pauses = pauses;
            request
        };
        let drafts = |prompt: &Prompt| (0..prompt.count).map(|_| Draft::default()).collect();
        Ok(Self {
            tokenizer: trainer.tokenizer(),
            scheduler: trainer
                .engine
                .schedule(prompts.iter().map(request).collect(), sampling.cache_memory)?,
            stop_strings: &sampling.stop_strings,
            drafts: prompts.iter().map(drafts).collect(),
        })
    }

    /// Whether any completion is neither over nor paused.
    pub fn has_work(&mut self) -> bool {
        self.scheduler.has_work()
    }

    /// One pass through the model.
    pub fn step(&mut self, mut on_token: impl FnMut(usize, usize, u32)) -> Result<Vec<Turn>> {
        let mut turns = Vec::new();
        for (id, progress) in self.scheduler.step()? {
            let Progress::Drew { completion, token, finish } = progress else { return Err(Error::NotFinite) };
            let (place, has_stop_token) = ((id as usize, completion), finish == Some(Finish::Stop));
            on_token(place.0, place.1, token.id);
            let draft = &mut self.drafts[place.0][place.1];
            draft.tokens.push(token.id);
            let has_stop_string = !self.stop_strings.is_empty() && !has_stop_token && {
                let new =
                    || (self.tokenizer.stream(SpecialTokens::Keep), StopStrings::new(self.stop_strings));
                let (stream, stops) = draft.watch.get_or_insert_with(new);
                stops.push(&stream.push(token.id)?, false).1
            };
            let Some(finish) = has_stop_string.then_some(Finish::Stop).or(finish) else { continue };
            let tokens = std::mem::take(draft).tokens;
            if has_stop_string {
                self.end(place);
            }
            let spoken = &tokens[..tokens.len() - usize::from(has_stop_token)];
            let text = self.tokenizer.decode(spoken, SpecialTokens::Skip)?;
            turns.push(Turn { place, completion: Completion { tokens, text, finish }, has_stop_token });
        }
        Ok(turns)
    }

    /// Starts a paused completion's next turn, after `tokens`.
    pub fn extend(&mut self, (prompt, completion): Place, tokens: &[u32]) -> Result<()> {
        Ok(self.scheduler.extend(prompt as u64, completion, tokens)?)
    }

    pub fn end(&mut self, (prompt, completion): Place) {
        self.scheduler.end(prompt as u64, completion);
    }
}
