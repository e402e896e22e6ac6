//! A row's content to masked tokens.

use std::ops::Range;

use serde_json::Value;

use crate::mask::Rendered;
use crate::message::{Chat, Message};
use crate::row::{Exchange, functions};
use crate::template::{Ending, dumps, is_past_limit};
use crate::{ChatTokenizer, DataOptions, LossOn, Sequence, WarningKind};

const NO_ASSISTANT_TURN: &str = "no assistant turn to train on; add one or remove this row";

pub(crate) struct Encoder<'a> {
    pub tokenizer: &'a ChatTokenizer,
    pub options: &'a DataOptions,
    pub warnings: &'a mut Vec<WarningKind>,
}

impl Encoder<'_> {
    pub fn text(&self, text: &str) -> Result<Sequence, String> {
        Ok(Sequence::new(self.with_eos(text)?, 0))
    }

    /// One sequence, or one for each assistant turn.
    pub fn chat(&mut self, chat: &Chat) -> Result<Vec<Sequence>, String> {
        if self.options.loss_on == LossOn::Completion {
            let options = &DataOptions { loss_on: LossOn::All, ..self.options.clone() };
            return Encoder { options, warnings: self.warnings, ..*self }.chat(chat);
        }
        let mut turns = self.answers(&chat.messages, 0)?;
        if self.options.loss_on == LossOn::LastAssistant {
            let last = chat.messages.iter().rposition(Message::is_assistant);
            turns.retain(|turn| Some(*turn) == last);
        }
        if turns.is_empty() {
            return Ok(Vec::new());
        }
        if !self.options.split_turns {
            return Ok(vec![self.in_accepted_form(chat, Ending::Nothing, |this, chat, text| {
                this.mask(chat, text, &turns)
            })?]);
        }
        let alone = |turn: usize| {
            let chat = chat.with_messages(chat.messages[..=turn].to_vec());
            self.in_accepted_form(&chat, Ending::Nothing, |this, chat, text| this.mask(chat, text, &[turn]))
        };
        turns.into_iter().map(alone).collect()
    }

    /// The prompt followed by each answer in turn; with no answer, the prompt alone.
    pub fn exchange(&mut self, exchange: &Exchange) -> Result<Vec<Sequence>, String> {
        let sequences: Result<Vec<_>, String> = match exchange {
            Exchange::Plain { prompt, answers } => {
                let ids = self.tokenizer.plain_ids(prompt)?;
                if answers.is_empty() {
                    return Ok(vec![Sequence::new(ids, usize::MAX)]);
                }
                if answers.iter().any(|answer| answer.trim().is_empty()) {
                    self.warnings.push(WarningKind::EmptyAnswer);
                }
                let complete =
                    |answer| Ok(self.completion(&ids, self.with_eos(&format!("{prompt}{answer}"))?));
                answers.iter().map(complete).collect()
            }
            Exchange::Templated { prompt, answers } if answers.is_empty() => {
                let sequence = self.in_accepted_form(prompt, Ending::GenerationPrompt, |this, chat, text| {
                    this.check_context(chat, &text.text);
                    Ok(Sequence::new(this.ids(&text.text)?, usize::MAX))
                });
                return Ok(vec![sequence?]);
            }
            Exchange::Templated { prompt, answers } => {
                answers.iter().map(|answer| self.answer(prompt, answer)).collect()
            }
        };
        let mut sequences = sequences?;
        // A token can merge across the prompt's edge on one side only, and a pair needs one prompt.
        if let [chosen, rejected] = &mut sequences[..] {
            let end = chosen.prompt_len().max(rejected.prompt_len());
            let shared = common_prefix(&chosen.tokens, &rejected.tokens)
                .min(chosen.prompt_len())
                .min(rejected.prompt_len());
            for side in [chosen, rejected] {
                side.supervised.iter_mut().take(end).skip(shared).for_each(|supervised| *supervised = true);
            }
        }
        Ok(sequences)
    }

    fn answer(&mut self, prompt: &Chat, answer: &[Message]) -> Result<Sequence, String> {
        let chat = prompt.with_messages([&prompt.messages, answer].concat());
        let first = prompt.messages.len();
        let mut turns = self.answers(&chat.messages, first)?;
        if self.options.loss_on == LossOn::LastAssistant {
            turns.drain(..turns.len().saturating_sub(1));
        }
        self.in_accepted_form(&chat, Ending::Nothing, |this, chat, text| {
            let sequence = this.mask(chat, text, &turns)?;
            let is_in_parts = answer.iter().any(|turn| !turn.masked_bytes().is_empty());
            if answer.len() > 1 || is_in_parts || turns.is_empty() || this.options.loss_on == LossOn::All {
                return Ok(sequence);
            }
            // Where the template rewrites the prompt, TRL's rule would train on it.
            let prompt = text.prompt(first)?;
            let before_answer = match text.text.starts_with(&prompt) {
                true => "",
                false => &text.text[..text.spans(&turns, &this.tokenizer.turn_format)?[0][0].start],
            };
            let before_answer = before_answer.rsplit_once("<think>").map_or(before_answer, |split| split.0);
            if prompt.starts_with(before_answer) {
                this.warnings.retain(|kind| *kind != WarningKind::ReasoningMasked);
                Ok(this.completion(&this.ids(&prompt)?, sequence.tokens))
            } else {
                Ok(sequence)
            }
        })
    }

    /// TRL's rule: the completion starts where the tokens differ from those of the prompt alone.
    fn completion(&self, prompt: &[u32], tokens: Vec<u32>) -> Sequence {
        let prompt_len = if self.options.loss_on == LossOn::All { 0 } else { common_prefix(prompt, &tokens) };
        Sequence::new(tokens, prompt_len)
    }

    /// The assistant turns from `first` on that may be supervised.
    fn answers(&mut self, messages: &[Message], first: usize) -> Result<Vec<usize>, String> {
        let assistant = (first..messages.len()).filter(|&turn| messages[turn].is_assistant());
        let (muted, turns): (Vec<_>, Vec<_>) = assistant.partition(|&turn| messages[turn].is_muted());
        if !muted.is_empty() {
            self.warnings.push(WarningKind::MutedTurn);
        } else if turns.is_empty() {
            return Err(NO_ASSISTANT_TURN.into());
        }
        Ok(turns)
    }

    /// Runs `encode` on the chat as given or, if the template refuses that, with its tool calls in the older
    /// forms that some templates need: a `content` even if empty, then arguments as a JSON string.
    fn in_accepted_form(
        &mut self,
        chat: &Chat,
        ending: Ending,
        encode: impl Fn(&mut Self, &Chat, &Rendered) -> Result<Sequence, String>,
    ) -> Result<Sequence, String> {
        let template = &self.tokenizer.template;
        let mut attempt =
            |chat: &Chat| encode(self, chat, &Rendered::new(template.bind(chat), &chat.messages, ending)?);
        attempt(chat).or_else(|cause| {
            if is_past_limit(&cause) {
                return Err(cause);
            }
            let mut chat = chat.clone();
            for message in &mut chat.messages {
                message.fields.entry("content").or_insert("".into());
            }
            attempt(&chat).or_else(|cause| {
                let calls =
                    chat.messages.iter_mut().filter_map(|message| message.fields.get_mut("tool_calls"));
                let arguments =
                    calls.flat_map(functions).filter_map(|function| function.get_mut("arguments"));
                match arguments.map(|arguments| *arguments = dumps(arguments).into()).count() {
                    0 => Err(cause),
                    _ => attempt(&chat).map_err(|_| cause),
                }
            })
        })
    }

    /// The tokens of a chat, supervised in the assistant turns `turns`.
    fn mask(&mut self, chat: &Chat, rendered: &Rendered, turns: &[usize]) -> Result<Sequence, String> {
        let Chat { messages, .. } = chat;
        let (text, turn_format) = (&rendered.text, &self.tokenizer.turn_format);
        let assistant = || (0..messages.len()).filter(|&turn| messages[turn].is_assistant());
        // The bytes of each of `turns`, where they are known turn by turn.
        let mut own = Vec::new();
        let by_tags = self.tokenizer.template.has_generation_tags
            && self.options.loss_on == LossOn::Assistant
            && assistant().count() == turns.len();
        let spans = if self.options.loss_on == LossOn::All {
            let muted: Vec<_> = assistant().filter(|&turn| messages[turn].is_muted()).collect();
            complement(rendered.spans(&muted, turn_format)?.as_flattened(), text.len())
        } else if let Some(spans) = by_tags.then(|| rendered.tagged_spans()).flatten() {
            if spans.len() == turns.len() {
                own.extend(spans.iter().map(|span| [span.clone(), 0..0]));
            }
            spans
        } else {
            own = rendered.spans(turns, turn_format)?;
            own.concat()
        };

        let spans = self.without_masked_parts(spans, messages, rendered, turns)?;

        let tokens = self.tokenizer.tokens(text)?;
        let mut ahead = spans.iter().filter(|span| !span.is_empty()).peekable();
        // As in transformers, a token that merges across an edge counts as inside.
        let supervised = tokens.iter().map(|token| {
            while ahead.next_if(|span| span.end <= token.bytes.start as usize).is_some() {}
            ahead.peek().is_some_and(|span| span.start < token.bytes.end as usize)
        });
        let mut sequence = Sequence {
            supervised: supervised.collect(),
            tokens: tokens.iter().map(|token| token.id).collect(),
        };
        if let Some((eos, eos_text)) = &self.tokenizer.eos
            && self.tokenizer.needs_eos
            && turns.last() == Some(&(messages.len() - 1))
            && !text.trim_end().ends_with(eos_text)
        {
            sequence.tokens.push(*eos);
            sequence.supervised.push(true);
        }
        if sequence.targets() == 0 && !turns.is_empty() {
            return Err("the chat template prints nothing for the assistant's turns; give another with --chat-template".into());
        }

        self.check_context(chat, text);
        for (index, &turn) in turns.iter().enumerate() {
            let shown = own.get(index).map_or([text, ""], |parts| parts.clone().map(|part| &text[part]));
            self.check_answer(&messages[turn], turn + 1 == messages.len(), shown, text);
        }
        Ok(sequence)
    }

    /// `spans`, without the parts of `turns` that the row says not to learn.
    fn without_masked_parts(
        &mut self,
        mut spans: Vec<Range<usize>>,
        messages: &[Message],
        rendered: &Rendered,
        turns: &[usize],
    ) -> Result<Vec<Range<usize>>, String> {
        for &turn in turns {
            let (content, masked) = (messages[turn].content(), messages[turn].masked_bytes());
            if masked.is_empty() {
                continue;
            }
            self.warnings.push(WarningKind::MutedTurn);
            let own = rendered.spans(&[turn], &self.tokenizer.turn_format)?.concat();
            // Templates trim a content.
            let (words, skipped) = (content.trim(), content.len() - content.trim_start().len());
            let start =
                own.iter().find_map(|span| Some(span.start + rendered.text[span.clone()].rfind(words)?));
            let start = start.ok_or_else(|| {
                format!(
                    "the chat template rewrites turn {}, so a part of it cannot be masked; mask all or none",
                    turn + 1
                )
            })?;
            let place = |byte: usize| start + byte.saturating_sub(skipped).min(words.len());
            for part in masked {
                let (from, to) = (place(part.start), place(part.end));
                let around =
                    |span: &Range<usize>| [span.start..span.end.min(from), span.start.max(to)..span.end];
                spans = spans.iter().flat_map(around).filter(|span| !span.is_empty()).collect();
            }
        }
        Ok(spans)
    }

    fn check_context(&mut self, chat: &Chat, text: &str) {
        let system = chat.messages.iter().filter(|message| message.role() == "system").map(Message::content);
        if !system.chain(chat.tools.iter().map(function_name)).all(|part| contains_start_of(text, part)) {
            self.warnings.push(WarningKind::ContextDiscarded);
        }
        if chat.messages.iter().any(|message| self.tokenizer.has_special_token(message.content())) {
            self.warnings.push(WarningKind::SpecialTokenInText);
        }
    }

    /// `shown` are the supervised parts of `text`.
    fn check_answer(&mut self, message: &Message, is_last: bool, shown: [&str; 2], text: &str) {
        let (reasoning, answer) = message.reasoning_and_answer();
        let calls = message.tool_calls();
        let is_shown = |part| shown.iter().any(|shown| contains_start_of(shown, part));
        if !is_shown(answer) || !calls.iter().map(function_name).all(is_shown) {
            self.warnings.push(WarningKind::AnswerDiscarded);
        } else if !is_shown(reasoning) {
            self.warnings.push(if is_last && contains_start_of(text, reasoning) {
                WarningKind::ReasoningMasked
            } else if is_last {
                WarningKind::ReasoningDiscarded
            } else {
                WarningKind::EarlierReasoningDiscarded
            });
        } else if calls.is_empty() && answer.trim().is_empty() && reasoning.trim().is_empty() {
            self.warnings.push(WarningKind::EmptyAnswer);
        }
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(self.tokenizer.tokens(text)?.iter().map(|token| token.id).collect())
    }

    /// The ids of a plain text that ends with one EOS.
    fn with_eos(&self, text: &str) -> Result<Vec<u32>, String> {
        let (eos, _) = (self.tokenizer.eos.as_ref()).ok_or(
            "the tokenizer has no EOS token to end this row; set `eos_token` in tokenizer_config.json",
        )?;
        let mut ids = self.tokenizer.plain_ids(text)?;
        ids.extend((ids.last() != Some(eos)).then_some(eos));
        Ok(ids)
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn complement(spans: &[Range<usize>], len: usize) -> Vec<Range<usize>> {
    let starts = [0].into_iter().chain(spans.iter().map(|span| span.end));
    starts.zip(spans.iter().map(|span| span.start).chain([len])).map(|(start, end)| start..end).collect()
}

fn function_name(tool: &Value) -> &str {
    tool["function"]["name"].as_str().or(tool["name"].as_str()).unwrap_or_default()
}

/// Whether `text` has the start of `part`. Templates trim, indent and escape, so the rest may differ.
fn contains_start_of(text: &str, part: &str) -> bool {
    let is_blank = |c: char| c.is_whitespace() || c.is_control();
    let mut pieces =
        part.trim_start_matches(is_blank).split(|c: char| c.is_control() || c == '"' || c == '\\');
    text.contains(pieces.next().unwrap_or_default().trim_end())
}
