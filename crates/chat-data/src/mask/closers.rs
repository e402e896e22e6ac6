//! How a template ends an assistant turn, learned by rendering small chats.

use serde_json::json;

use crate::message::{Chat, Message};
use crate::template::{Template, Then, Turn};

/// The text after an assistant turn's content. Each is empty where the template has none.
#[derive(Debug)]
pub(crate) struct Closers {
    /// In the last turn of a chat.
    pub last: String,
    /// In an earlier turn.
    pub earlier: String,
    /// In a turn that calls a tool.
    tool_call: String,
    /// A whole rendering. It holds today's date, if the template prints that.
    pub sample: String,
}

impl Closers {
    pub fn probe(template: &Template) -> Self {
        let renderer = template.bind(&Chat::default());
        let render = |messages: &[&Message]| {
            let turns: Vec<_> = messages.iter().copied().map(Turn::from).collect();
            renderer.render(&turns, Then::Nothing).unwrap_or_default()
        };
        let (question, answer) = (Message::user("QUESTION"), Message::assistant("ANSWER"));
        let mut call = Message::assistant("");
        let function = json!({"name": "FUNCTION", "arguments": {}});
        call.fields.insert(
            "tool_calls".into(),
            json!([{"type": "function", "id": "call00001", "function": function}]),
        );

        let sample = render(&[&question, &answer]);
        let last = sample.rsplit_once("ANSWER").map_or("", |(_, after)| after);
        let longer = render(&[&question, &answer, &question]);
        let between = longer.split_once("ANSWER").and_then(|(_, after)| after.split_once("QUESTION"));
        let between = between.map_or("", |(between, _)| between);
        // Phi-3 adds EOS to the last turn, and gpt-oss ends it with another token altogether.
        let earlier = match &last[..agreement(last, between)] {
            "" if !last.trim().is_empty() => between.find('>').map_or("", |end| &between[..=end]),
            shared => shared,
        };
        let tool_call = final_marker(&render(&[&question, &call])).to_owned();
        Self { last: last.into(), earlier: earlier.into(), tool_call, sample }
    }

    /// Those that end what the model generates.
    pub fn all(&self) -> impl Iterator<Item = &str> {
        [self.last.as_str(), self.tool_call.as_str()].into_iter()
    }

    pub fn ends_with_marker(&self) -> bool {
        self.last.trim_end().ends_with(['>', ']'])
    }
}

/// The `<marker>` that ends `text`, with any white space after it.
pub(super) fn final_marker(text: &str) -> &str {
    text.rfind('<').filter(|_| text.trim_end().ends_with('>')).map_or("", |start| &text[start..])
}

/// How many bytes of `expected` start `text` too, never counting a part of a `<marker>`.
pub(super) fn agreement(expected: &str, text: &str) -> usize {
    let equal = expected.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
    let (same, rest) = expected.split_at(expected.floor_char_boundary(equal));
    match same.rfind(['<', '>', ' ', '\n']) {
        Some(open) if same[open..].starts_with('<') && rest.contains('>') => open,
        _ => same.len(),
    }
}
