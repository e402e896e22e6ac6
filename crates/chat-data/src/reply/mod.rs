//! What a model wrote, taken apart as it comes into reasoning, content and tool calls.

mod calls;
mod channels;
mod results;
mod stop;

use std::sync::Arc;

use serde_json::Value;

use crate::{ChatTokenizer, DataError, Result, SpecialTokens};
use calls::CallFormat;
pub use calls::ToolCall;
pub use results::Reply;
pub use stop::StopStrings;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
/// Enough of a prompt's last tokens to hold the opener of a think block.
const PROMPT_END_TOKENS: usize = 12;

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
pub enum ReplyPart {
    /// More of the think block that opens it.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A whole call.
    Call(ToolCall),
}

/// Takes a reply's text in any pieces, and gives the same parts however it was cut.
///
/// White space around a think block or a call is dropped. A call that is not well formed stays in the content.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    format: Option<CallFormat>,
    tools: Arc<[Value]>,
    place: Place,
    /// What has come and has not been given out, since it may begin a marker.
    held: String,
    skips_space: bool,
    /// That of the message being read, if the reply is in channels.
    header: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Start,
    Reasoning,
    AnswerStart,
    Answer,
    Call(CallFormat),
    Channels,
}

impl ChatTokenizer {
    /// A parser for the reply to `prompt`. With `tools`, it reads calls as the chat template writes them.
    pub fn reply_parser(&self, prompt: &[u32], tools: &[Value]) -> Result<ReplyParser> {
        if channels::are_used(&self.template) {
            return Ok(ReplyParser { place: Place::Channels, ..ReplyParser::new(None, tools, false) });
        }
        let unknown = || {
            let cause = "this model's chat template writes no tool calls, or none in a format that is known";
            DataError::Template(cause.into())
        };
        let format = (!tools.is_empty()).then(|| CallFormat::of(&self.template).ok_or_else(unknown));
        let end =
            self.decode(&prompt[prompt.len().saturating_sub(PROMPT_END_TOKENS)..], SpecialTokens::Keep)?;
        Ok(ReplyParser::new(format.transpose()?, tools, end.trim_end().ends_with(THINK)))
    }
}

impl ReplyParser {
    fn new(format: Option<CallFormat>, tools: &[Value], is_thinking: bool) -> Self {
        let place = if is_thinking { Place::Reasoning } else { Place::Start };
        Self {
            format,
            tools: tools.into(),
            place,
            held: String::new(),
            skips_space: is_thinking,
            header: None,
        }
    }

    /// The markers that it must be shown, even where they are special tokens: see [`TextStream::showing`].
    ///
    /// [`TextStream::showing`]: crate::TextStream::showing
    pub fn markers(&self) -> Vec<&'static str> {
        if self.place == Place::Channels {
            return channels::MARKERS.into();
        }
        let mut markers = vec![THINK, END_THINK];
        markers.extend(
            self.format.iter().flat_map(|format| format.closer().into_iter().chain([format.opener()])),
        );
        if self.format == Some(CallFormat::Mistral) {
            markers.extend(["[ARGS]", "[CALL_ID]"]);
        }
        markers
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held += text;
        self.parts(false)
    }

    /// Returns what was still held back when the reply ended.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.parts(true)
    }

    fn parts(&mut self, has_ended: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        while let Some(place) = self.read(has_ended, &mut parts) {
            self.place = place;
        }
        parts.retain(
            |part| !matches!(part, ReplyPart::Reasoning(text) | ReplyPart::Content(text) if text.is_empty()),
        );
        parts
    }

    /// Reads as far as the present place goes. Returns the next, if that has begun.
    fn read(&mut self, has_ended: bool, parts: &mut Vec<ReplyPart>) -> Option<Place> {
        if self.skips_space {
            self.take(self.held.len() - self.held.trim_start().len());
            self.skips_space = self.held.is_empty();
        }
        let start = self.held.trim_start();
        match (self.place, self.format) {
            (Place::Channels, _) => {
                parts.extend(channels::read(&mut self.held, &mut self.header, has_ended));
                None
            }
            (Place::Start, _) if start.starts_with(THINK) => {
                self.skip(self.held.len() - start.len() + THINK.len());
                Some(Place::Reasoning)
            }
            (Place::Start, _) => (has_ended || !THINK.starts_with(start)).then_some(Place::AnswerStart),
            (Place::Reasoning, _) => {
                let found = self.held.find(END_THINK);
                let end = found.unwrap_or(if has_ended { self.held.len() } else { self.certain(END_THINK) });
                let length = self.held[..end].trim_end().len();
                parts.push(ReplyPart::Reasoning(self.take(length)));
                self.skip(found? - length + END_THINK.len());
                Some(Place::AnswerStart)
            }
            (Place::AnswerStart, Some(format @ CallFormat::BareJson)) if start.starts_with('{') => {
                Some(Place::Call(format))
            }
            (Place::AnswerStart, _) => (has_ended || !start.is_empty()).then_some(Place::Answer),
            (Place::Answer, Some(format)) if !has_ended || self.held.contains(format.opener()) => {
                let found = self.held.find(format.opener());
                let end = found.unwrap_or_else(|| self.certain(format.opener()));
                parts.push(ReplyPart::Content(self.take(self.held[..end].trim_end().len())));
                found.map(|_| Place::Call(format))
            }
            (Place::Answer, _) => {
                parts.push(ReplyPart::Content(self.take(self.held.len())));
                None
            }
            (Place::Call(format), _) => {
                // The first closer may lie inside an argument, and the last call may lack one.
                let closers = format.closer().into_iter().flat_map(|closer| self.held.match_indices(closer));
                let mut ends = closers.chain(has_ended.then_some((self.held.len(), "")));
                let found = ends.find_map(|(end, closer)| {
                    Some((format.parse(&self.held[..end], &self.tools)?, end + closer.len()))
                });
                let Some((calls, end)) = found else {
                    parts.extend(has_ended.then(|| ReplyPart::Content(self.take(self.held.len()))));
                    return None;
                };
                parts.extend(calls.into_iter().map(ReplyPart::Call));
                self.skip(end);
                Some(Place::Answer)
            }
        }
    }

    fn certain(&self, marker: &str) -> usize {
        before_partial(&self.held, marker)
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }

    /// Drops that much, and the white space that follows it.
    fn skip(&mut self, bytes: usize) {
        self.held.drain(..bytes);
        self.skips_space = true;
    }
}

/// The length of `text` without any end of it that more text could make into `marker`.
fn before_partial(text: &str, marker: &str) -> usize {
    let mut starts = text.len().saturating_sub(marker.len())..text.len();
    starts.find(|start| text.get(*start..).is_some_and(|end| marker.starts_with(end))).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use CallFormat::{BareJson, Mistral, TaggedJson, TaggedXml};

    /// `[reasoning, content, calls]`, which must be the same whole and a character at a time.
    fn parsed(format: Option<CallFormat>, is_thinking: bool, text: &str) -> Value {
        let properties = json!({"zip": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}});
        let tools = [json!({"function": {"name": "weather", "parameters": {"properties": properties}}})];
        let [whole, in_pieces] = [vec![text], text.split("").collect()].map(|pieces| {
            let mut parser = ReplyParser::new(format, &tools, is_thinking);
            let mut parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
            parts.extend(parser.finish());
            let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
            for part in parts {
                match part {
                    ReplyPart::Reasoning(text) => reasoning += &text,
                    ReplyPart::Content(text) => content += &text,
                    ReplyPart::Call(call) => calls.push(json!([call.name, call.arguments])),
                }
            }
            json!([reasoning, content, calls])
        });
        assert_eq!(whole, in_pieces, "{text}");
        whole
    }

    #[test]
    fn reasoning_is_only_a_block_that_opens_the_reply() {
        assert_eq!(parsed(None, false, "<think>\né < b\n</think>\n\nNo. \n"), json!(["é < b", "No. \n", []]));
        assert_eq!(parsed(None, true, "Hm.\n</think>\n\nYes"), json!(["Hm.", "Yes", []]));
        assert_eq!(parsed(None, true, "Cut off </th"), json!(["Cut off </th", "", []]));
        for plain in
            ["", " \n", " <thi", " A <think>b</think> <tool_call>{\"name\": \"weather\"}</tool_call> "]
        {
            assert_eq!(parsed(None, false, plain), json!(["", plain, []]));
        }
    }

    #[test]
    fn each_format_gives_its_calls() {
        let calls = json!([["weather", {"zip": "10115", "days": 2}], ["weather", {}]]);
        let arguments = r#"{"zip": "10115", "days": 2}"#;
        let (first, second) =
            (format!(r#"{{"name": "weather", "arguments": {arguments}}}"#), r#"{"name": "weather"}"#);
        let xml = "<function=weather>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
        for (format, content, text) in [
            (
                TaggedJson,
                "So.",
                format!("So.\n<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>\n"),
            ),
            (TaggedJson, "", format!("<tool_call>[{first}, {second}]")),
            (
                TaggedXml,
                "So.",
                format!(
                    "So.\n\n<tool_call>\n{xml}\n</tool_call>\n<tool_call>\n<function=weather>\n</function>"
                ),
            ),
            (Mistral, "", format!("[TOOL_CALLS] [{first}, {second}]")),
            (
                Mistral,
                "So.",
                format!("So.[TOOL_CALLS]weather[ARGS]{arguments}[TOOL_CALLS]weather[CALL_ID]a[ARGS]{{}}"),
            ),
            (BareJson, "", format!("{}; {second}", first.replace("arguments", "parameters"))),
            (BareJson, "", format!("<|python_tag|>{first}\n{second}")),
        ] {
            let text = format!("<think>Ask.</think>\n{text}");
            assert_eq!(parsed(Some(format), false, &text), json!(["Ask.", content, calls]), "{text}");
        }
    }

    #[test]
    fn arguments_keep_their_own_markers_and_types() {
        let text = r#"<tool_call>{"name": "weather", "arguments": {"note": "</tool_call>"}}</tool_call>"#;
        assert_eq!(parsed(Some(TaggedJson), false, text)[2][0][1], json!({"note": "</tool_call>"}));
        let text = "<tool_call><function=weather><parameter=note>\nNone\n</parameter><parameter=zip>\n\n True\n</parameter>\
                    <parameter=all>\nTrue\n</parameter><parameter=at>\n[1]\n</parameter></function></tool_call>";
        let expected = json!({"note": null, "zip": "\n True", "all": true, "at": [1]});
        assert_eq!(parsed(Some(TaggedXml), false, text)[2][0][1], expected);
    }

    #[test]
    fn what_is_no_call_stays_in_the_content() {
        for (format, text) in [
            (TaggedJson, "So. \n<tool_call>{\"name\": \"weather\", \"argu"),
            (TaggedJson, "1 <tool 2 \n"),
            (TaggedXml, "<tool_call><function=weather>stray</function></tool_call>"),
            (Mistral, "[TOOL_CALLS][]"),
            (BareJson, " {\"name\": \"Ada\"}"),
        ] {
            assert_eq!(parsed(Some(format), false, text), json!(["", text, []]));
        }
    }
}
