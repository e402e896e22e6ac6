//! gpt-oss's replies: messages on channels, each with a header that says what it is.

use super::{ReplyPart, ToolCall, before_partial};
use crate::message::{Chat, Message};
use crate::template::{Ending, Template, Turn};

const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
pub(super) const MARKERS: [&str; 5] = ["<|start|>", CHANNEL, "<|constrain|>", MESSAGE, END];

/// Whether `template` puts an answer on a channel.
pub(super) fn are_used(template: &Template) -> bool {
    let (chat, messages) = (Chat::default(), [Message::user("Q"), Message::assistant("A")]);
    let text = template.bind(&chat).render(&messages.each_ref().map(Turn::from), Ending::Nothing);
    text.is_ok_and(|text| text.contains(&format!("{CHANNEL}final{MESSAGE}A")))
}

/// Takes from `held` what is certain. `header` is that of the message being read, once it is whole.
pub(super) fn read(held: &mut String, header: &mut Option<String>, has_ended: bool) -> Vec<ReplyPart> {
    let mut parts = Vec::new();
    loop {
        let Some(own) = header else {
            let Some((own, rest)) = held.split_once(MESSAGE) else {
                // A header that was cut short says nothing. Text with no marker is all the answer there is.
                let is_plain = has_ended && !MARKERS.iter().any(|marker| held.contains(marker));
                parts.extend(is_plain.then(|| ReplyPart::Content(std::mem::take(held))));
                return parts;
            };
            (*header, *held) = (Some(own.into()), rest.into());
            continue;
        };
        let (found, recipient) = (held.find(END), recipient(own));
        let end = match found {
            Some(end) => end,
            None if has_ended => held.len(),
            None if recipient.is_some() => return parts,
            None => before_partial(held, END),
        };
        let text: String = held.drain(..end).collect();
        parts.push(match recipient.map(|name| (name, serde_json::from_str(&text))) {
            Some((name, Ok(arguments))) => ReplyPart::Call(ToolCall { name: name.into(), arguments }),
            None if own.contains("analysis") => ReplyPart::Reasoning(text),
            _ => ReplyPart::Content(text),
        });
        if found.is_none() {
            return parts;
        }
        held.drain(..END.len());
        *header = None;
    }
}

/// The function that a header calls. It may be named before the channel or after it.
fn recipient(header: &str) -> Option<&str> {
    let name = header.split_once("to=")?.1.split([' ', '<']).next()?;
    Some(name.strip_prefix("functions.").unwrap_or(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn channels_give_reasoning_content_and_calls_however_the_text_is_cut() {
        let thought = "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant";
        let call = json!([["weather", {"days": 2}]]);
        for (rest, content, calls) in [
            ("<|channel|>final<|message|>Yes <|e", "Yes <|e", json!([])),
            (" to=functions.weather<|channel|>commentary json<|message|>{\"days\": 2}", "", call.clone()),
            (
                "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{\"days\": 2}",
                "",
                call,
            ),
            (" to=functions.weather<|channel|>commentary<|message|>{\"da", "{\"da", json!([])),
            ("<|channel|>fin", "", json!([])),
        ] {
            let text = format!("{thought}{rest}");
            for pieces in [vec![text.as_str()], text.split("").collect()] {
                let (mut held, mut header, mut parts) = (String::new(), None, Vec::new());
                for piece in pieces {
                    held += piece;
                    parts.extend(read(&mut held, &mut header, false));
                }
                parts.extend(read(&mut held, &mut header, true));
                let mut found = (String::new(), String::new(), Vec::new());
                parts.into_iter().for_each(|part| match part {
                    ReplyPart::Reasoning(text) => found.0 += &text,
                    ReplyPart::Content(text) => found.1 += &text,
                    ReplyPart::Call(call) => found.2.push(json!([call.name, call.arguments])),
                });
                assert_eq!(json!(found), json!(["a < b", content, calls]), "{text}");
            }
        }
    }
}
