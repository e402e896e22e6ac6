//! How a template opens and ends an assistant turn, learned by rendering small chats.

use serde_json::json;

use crate::message::{Chat, Message};
use crate::template::{Ending, Template, Turn};

const THINK: &str = "<think>";

/// The text around an assistant turn's content. Each is empty where the template has none.
#[derive(Debug)]
pub(crate) struct TurnFormat {
    /// What the generation prompt adds to a question.
    generation_prompt: String,
    /// The start of the generation prompt that every answer has, such as the role's name.
    header: String,
    /// The marker that opens a block of reasoning, with any text between it and the reasoning.
    reasoning_opener: String,
    /// The closer in the last turn of a chat.
    pub last: String,
    /// The closer in an earlier turn.
    pub earlier: String,
    /// The closer in a turn that calls a tool.
    tool_call: String,
    /// A generation prompt that the template prints even unasked, as Llama 3's first one did.
    trailer: String,
    /// A whole rendering. It holds today's date, if the template prints that.
    pub sample: String,
}

impl TurnFormat {
    pub fn probe(template: &Template) -> Self {
        let renderer = template.bind(&Chat::default());
        let render_then = |messages: &[&Message], ending| {
            let turns: Vec<_> = messages.iter().copied().map(Turn::from).collect();
            renderer.render(&turns, ending).unwrap_or_default()
        };
        let render = |messages: &[&Message]| render_then(messages, Ending::Nothing);
        let (question, answer) = (Message::user("QUESTION"), Message::assistant("ANSWER"));
        let mut call = Message::assistant("");
        let function = json!({"name": "FUNCTION", "arguments": {}});
        call.fields.insert(
            "tool_calls".into(),
            json!([{"type": "function", "id": "call00001", "function": function}]),
        );

        let sample = render(&[&question, &answer]);
        let last = sample.rsplit_once("ANSWER").map_or("", |(_, after)| after);
        let (last, trailer) =
            if last.contains("assistant") { last.split_at(first_marker(last).len()) } else { (last, "") };
        let longer = render(&[&question, &answer, &question]);
        let between = longer.split_once("ANSWER").and_then(|(_, after)| after.split_once("QUESTION"));
        let between = between.map_or("", |(between, _)| between);
        // Phi-3 adds EOS to the last turn, and gpt-oss ends it with another token altogether.
        let earlier = match &last[..common_prefix_len(last, between)] {
            "" if !last.trim().is_empty() => first_marker(between),
            shared => shared,
        };
        let tool_call = final_marker(render(&[&question, &call]).trim_end_matches(trailer)).to_owned();

        let (asked, prompt) = (render(&[&question]), render_then(&[&question], Ending::GenerationPrompt));
        let generation_prompt = prompt.strip_prefix(&asked).unwrap_or_default();
        let header = &generation_prompt
            [..common_prefix_len(generation_prompt, longer.strip_prefix(&asked).unwrap_or_default())];
        // Some templates print reasoning only before a tool call.
        let reasoning_opener = [answer, call].into_iter().find_map(|mut turn| {
            turn.fields.extend(["reasoning_content", "thinking"].map(|name| (name.into(), "THOUGHT".into())));
            reasoning_opener(&render(&[&question, &turn])).map(String::from)
        });
        Self {
            generation_prompt: generation_prompt.into(),
            header: header.into(),
            reasoning_opener: reasoning_opener.unwrap_or(THINK.into()),
            last: last.into(),
            earlier: earlier.into(),
            tool_call,
            trailer: trailer.into(),
            sample,
        }
    }

    /// Where in `text` the model's own part starts, given the generation `prompt`.
    ///
    /// A prompt may go on into a block of reasoning, which it opens or leaves empty. That is counted as TRL
    /// counts it: unless the turn follows the prompt to its end, the block is the model's from its opener.
    pub(super) fn after_prompt(&self, prompt: &str, text: &str) -> usize {
        let agreed = common_prefix_len(prompt, text);
        let (shared, rest) = text.split_at(agreed);
        let in_block = shared.strip_suffix('\n').is_some_and(|line| line.ends_with(THINK));
        match &prompt[agreed..] {
            // An empty block's two line feeds are one token, which cannot follow the prompt's single one.
            "" => agreed + usize::from(in_block && rest.starts_with("\n</think>")),
            // The prompt has this very block with its reasoning left out, so the model never writes that.
            close if in_block && close.starts_with("\n</think>") => {
                agreed + rest.find(&close[1..]).map_or(0, |at| at + close.len() - 1)
            }
            _ => shared.trim_end().strip_suffix(self.reasoning_opener.trim_end()).map_or(agreed, str::len),
        }
    }

    /// How many bytes at the start of `text` announce an answer, if any do.
    pub(super) fn header_len(&self, text: &str) -> Option<usize> {
        (!self.header.is_empty() && text.starts_with(&self.header))
            .then(|| self.after_prompt(&self.generation_prompt, text))
    }

    /// Whether the template printed the probe's answer, without which nothing is known.
    pub fn known(&self) -> bool {
        self.sample.contains("ANSWER")
    }

    pub(super) fn without_trailer<'a>(&self, text: &'a str) -> &'a str {
        text.strip_suffix(&self.trailer).unwrap_or(text)
    }

    /// How many bytes of what follows an earlier turn belong to it: a line feed that a last turn lacks or,
    /// where turns have no closer, the next one's marker, with which the model stops.
    pub(super) fn turn_end_len(&self, after: &str) -> usize {
        if self.known() && self.last.is_empty() && after.starts_with('<') {
            first_marker(after).trim_end().len()
        } else {
            usize::from(self.last.ends_with('>') && after.starts_with('\n'))
        }
    }

    /// Those that end what the model generates.
    pub fn all(&self) -> impl Iterator<Item = &str> {
        [self.last.as_str(), self.tool_call.as_str()].into_iter()
    }

    pub fn ends_with_marker(&self) -> bool {
        self.last.trim_end().ends_with(['>', ']'])
    }
}

/// What stands before the probe's reasoning, from the last marker on, if a marker of that name closes it.
fn reasoning_opener(text: &str) -> Option<&str> {
    let (before, after) = text.split_once("THOUGHT")?;
    let opener = &before[before.rfind('<')?..];
    let name = |text| first_marker(text).replace(|c: char| !c.is_alphabetic(), "");
    (name(opener) == name(after)).then_some(opener)
}

/// `text` up to the end of its first `<marker>`, with any white space after it.
fn first_marker(text: &str) -> &str {
    text.split_once('>').map_or("", |(_, rest)| &text[..text.len() - rest.trim_start().len()])
}

/// The `<marker>` that ends `text`, with any white space after it.
pub(super) fn final_marker(text: &str) -> &str {
    text.rfind('<').filter(|_| text.trim_end().ends_with('>')).map_or("", |start| &text[start..])
}

/// How many bytes of `expected` start `text` too, never counting a part of a `<marker>`.
fn common_prefix_len(expected: &str, text: &str) -> usize {
    let equal = expected.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
    let (same, rest) = expected.split_at(expected.floor_char_boundary(equal));
    match same.rfind(['<', '>', ' ', '\n']) {
        Some(open) if same[open..].starts_with('<') && rest.contains('>') => open,
        _ => same.len(),
    }
}
