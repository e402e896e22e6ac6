//! One completion, from its tokens to its text.

use chat_data::{ReplyParser, ReplyPart, Result, SpecialTokens, StopStrings, TextStream};
use engine::{Finish, Token};

use super::job::{Endpoint, Job};
use super::wire::{Call, FinishReason, Gain, Listed};

/// Enough of a prompt's last tokens to hold a whole character.
const LEAD_TOKENS: usize = 4;

pub(super) struct Choice<'a> {
    job: &'a Job<'a>,
    prompt: &'a [u32],
    /// `None` before the first token and after the last.
    stream: Option<TextStream<'a>>,
    stops: StopStrings<'a>,
    parser: Option<ReplyParser>,
    /// The characters before the next token, the prompt's among them.
    offset: usize,
    calls: usize,
    /// The tokens taken so far.
    pub tokens: usize,
    pub is_finished: bool,
    /// What the client has not been sent.
    pub gain: Gain,
}

impl<'a> Choice<'a> {
    pub fn new(job: &'a Job<'a>, prompt: &'a [u32]) -> Self {
        Self {
            job,
            prompt,
            stream: None,
            stops: StopStrings::new(&job.stop_strings),
            parser: job.parser.clone(),
            offset: 0,
            calls: 0,
            tokens: 0,
            is_finished: false,
            gain: Gain::default(),
        }
    }

    /// Begins with the prompt, if that is echoed. `scores` are of its tokens but the first, if they were asked for.
    pub fn open(&mut self, scores: &[Token]) -> Result<()> {
        let Job { model, echoes, has_log_probs, endpoint, .. } = self.job;
        let markers = self.parser.as_ref().map(ReplyParser::markers).unwrap_or_default();
        let stream = self.stream.insert(model.tokenizer.stream(SpecialTokens::Skip).showing(&markers));
        if *endpoint == Endpoint::Chat {
            return Ok(());
        }
        // A continuation keeps the space that a text's first token would lose.
        for token in &self.prompt[self.prompt.len().saturating_sub(LEAD_TOKENS)..] {
            stream.push(*token)?;
        }
        if *echoes || *has_log_probs {
            let mut echo = model.tokenizer.stream(SpecialTokens::Keep);
            for (index, &id) in self.prompt.iter().enumerate() {
                if *echoes && *has_log_probs {
                    let score = index.checked_sub(1).and_then(|before| scores.get(before));
                    self.gain.listed.push(Listed::new(&model.tokenizer, id, score, self.offset)?);
                }
                let text = echo.push(id)?;
                self.offset += text.chars().count();
                self.gain.content += if *echoes { &text } else { "" };
            }
        }
        Ok(())
    }

    /// Takes the next token, and the reason that the engine has stopped, if it has.
    pub fn push(&mut self, token: &Token, finish: Option<Finish>) -> Result<()> {
        if self.tokens == 0 && self.stream.is_none() {
            self.open(&[])?;
        }
        let Some(stream) = &mut self.stream else { return Ok(()) };
        self.tokens += 1;
        if self.job.has_log_probs {
            self.gain.listed.push(Listed::new(
                &self.job.model.tokenizer,
                token.id,
                Some(token),
                self.offset,
            )?);
        }
        let mut text = if finish == Some(Finish::Stop) { String::new() } else { stream.push(token.id)? };
        if let Some(stream) = self.stream.take_if(|_| finish.is_some()) {
            text += &stream.finish()?;
        }
        self.offset += text.chars().count();
        let (text, has_stopped) = self.stops.push(&text, finish.is_some());
        let has_ended = has_stopped || finish.is_some();
        match &mut self.parser {
            None => self.gain.content += &text,
            Some(parser) => {
                let mut parts = parser.push(&text);
                parts.extend(if has_ended { parser.finish() } else { Vec::new() });
                parts.into_iter().for_each(|part| self.add(part));
            }
        }
        if self.has_all_calls() || has_ended {
            let is_cut = finish == Some(Finish::Length) && !has_stopped && !self.has_all_calls();
            let reason = if self.calls > 0 { FinishReason::ToolCalls } else { FinishReason::Stop };
            self.finish(if is_cut { FinishReason::Length } else { reason });
        }
        Ok(())
    }

    pub fn finish(&mut self, reason: FinishReason) {
        (self.stream, self.is_finished, self.gain.finish) = (None, true, Some(reason));
    }

    fn has_all_calls(&self) -> bool {
        self.calls > 0 && !self.job.allows_several_calls
    }

    fn add(&mut self, part: ReplyPart) {
        match part {
            _ if self.has_all_calls() => {}
            ReplyPart::Reasoning(text) => self.gain.reasoning += &text,
            ReplyPart::Content(text) => self.gain.content += &text,
            ReplyPart::Call(call) => {
                self.gain.calls.push(Call::new(call, self.job.streams.then_some(self.calls)));
                self.calls += 1;
            }
        }
    }
}
