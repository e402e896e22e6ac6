//! Turns in the spellings of OpenAI, ShareGPT and other tools, brought to the one that templates expect.

use std::borrow::Cow;
use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::unread::{self, Kind, Lost};
use super::{Context, Diagnostics, tools};
use crate::cell::{entry, structured, text};
use crate::error::excerpt;
use crate::field::is_among;
use crate::message::MASKED_BYTES;
use crate::template::dumps;
use crate::{Message, literal};

type Object = Map<String, Value>;

/// Whether to learn a turn or a part of one: OpenAI's, ms-swift's, Axolotl's, verl's and LLaMA-Factory's keys.
const LOSS_FLAGS: [&str; 7] =
    ["weight", "loss", "loss_scale", "train", "training", "loss_mask", "loss_weight"];
/// torchtune's, which says the opposite.
const MASKED_FLAG: &str = "masked";
/// Any other key with one of these in its name may bear on the loss.
const LOSS_WORDS: [&str; 6] = ["loss", "train", "mask", "weight", "learn", "supervis"];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const OTHER_KEYS: [&str; 7] =
    ["role", "content", "tool_calls", "function_call", "tool_call_id", "name", MASKED_BYTES];

/// Reads a list of turns, or a single one.
pub(crate) fn read(
    value: &Value,
    context: Context,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<Message>, String> {
    let value = structured(value).map_err(|cause| format!("should be a list of turns, but {cause}"))?;
    let turns = value.as_array().map_or(std::slice::from_ref(&*value), Vec::as_slice);
    let messages = Vec::with_capacity(turns.len());
    let mut reader = Reader { context, diagnostics, messages, calls: 0, unanswered: VecDeque::new() };
    for (index, turn) in turns.iter().enumerate() {
        reader.turn(turn).map_err(|cause| format!("turn {}: {cause}", index + 1))?;
    }
    Ok(reader.messages)
}

struct Reader<'a> {
    context: Context<'a>,
    diagnostics: &'a mut Diagnostics,
    messages: Vec<Message>,
    /// ShareGPT's tool calls have no ids, and some templates need them, nine characters long.
    calls: usize,
    unanswered: VecDeque<String>,
}

impl Reader<'_> {
    fn turn(&mut self, turn: &Value) -> Result<(), String> {
        let turn = structured(turn).unwrap_or(Cow::Borrowed(turn));
        let turn = (turn.as_object()).ok_or_else(|| {
            format!("should be an object with `role` and `content`, not {}", excerpt(&turn.to_string()))
        })?;
        let (role_key, raw_role) = entry(turn, &["role", "from"]).ok_or("has no `role`; add one")?;
        let raw_role = text(raw_role).map_err(|cause| format!("`role` {cause}"))?.trim().to_lowercase();
        let is_call = matches!(raw_role.as_str(), "function_call" | "tool_call");
        let role = match raw_role.as_str() {
            _ if is_call => "assistant",
            "user" | "human" | "prompter" => "user",
            "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" => "assistant",
            "tool" | "observation" | "function" | "function_response" | "tool_response" | "ipython" => "tool",
            role @ ("system" | "developer") => role,
            other => {
                return Err(format!(
                    "unknown role {:?}; use system, user, assistant or tool",
                    excerpt(other)
                ));
            }
        };

        let content = entry(turn, &["content", "value", "text", "parts"]);
        let (mut fields, earlier) = (Object::from_iter([("role".into(), role.into())]), self.messages.len());
        // ms-swift gives each of an answer's calls a turn of its own.
        let joins = raw_role == "tool_call" && self.messages.last().is_some_and(Message::is_assistant);
        if is_call && !joins {
            self.unanswered.clear();
        }
        match content.map(|content| content.1) {
            Some(value) if is_call => self.add_calls(value, &mut fields)?,
            Some(Value::Array(parts))
                if role != "tool" || parts.first().is_some_and(|part| part["type"] == "text") =>
            {
                self.parts(parts, &mut fields)?;
            }
            Some(value) if role == "tool" => _ = fields.insert("content".into(), result(value).into()),
            Some(value) => {
                fields.insert(
                    "content".into(),
                    text(value).map_err(|cause| format!("`content` {cause}"))?.into(),
                );
            }
            None => {}
        }
        let is_read = |key| key == role_key || content.is_some_and(|content| key == content.0);
        for (key, value) in turn.iter().filter(|(key, value)| !is_read(*key) && !value.is_null()) {
            if self.keeps(key, value, role == "assistant") {
                fields.insert(key.trim().to_lowercase(), value.clone());
            }
        }
        if role == "tool"
            && let Some(id) = self.unanswered.pop_front()
        {
            fields.entry("tool_call_id").or_insert(id.into());
        }
        if fields.len() > 2 || !fields.contains_key("content") {
            self.normalize(&mut fields)?;
        }
        if ["content", "tool_calls", "reasoning_content"].iter().any(|name| fields.contains_key(*name)) {
            self.push(fields, joins);
        } else if self.messages.len() == earlier {
            return Err("has no `content`; add its text or remove the turn".into());
        }
        Ok(())
    }

    /// Adds a turn or, if it `joins` the one before it, only its calls.
    fn push(&mut self, mut fields: Object, joins: bool) {
        match (self.messages.last_mut(), fields.get_mut("tool_calls")) {
            (Some(last), Some(Value::Array(calls))) if joins => {
                let all = [last.tool_calls(), calls].concat();
                last.fields.insert("tool_calls".into(), all.into());
            }
            _ => self.messages.push(Message { fields }),
        }
    }

    /// Accounts for a key beside a turn's role and content. Returns whether the turn keeps it.
    fn keeps(&mut self, key: &str, value: &Value, is_assistant: bool) -> bool {
        let (name, options) = (key.trim().to_lowercase(), self.context.options);
        if is_among(key, &options.ignore_columns) {
            self.diagnostics.unread.push(name);
            return false;
        }
        let is_known = [&LOSS_FLAGS[..], &REASONING_KEYS, &OTHER_KEYS, &[MASKED_FLAG]]
            .iter()
            .any(|names| names.contains(&name.as_str()));
        if is_known || unread::is_empty(value) {
            return true;
        }
        let kind = if unread::is_media(key, value) {
            Some(Kind::Media)
        } else if LOSS_WORDS.iter().any(|word| name.contains(word)) {
            Some(Kind::LossFlag)
        } else if self.context.tokenizer.template.reads_key(&name) {
            return true;
        } else {
            unread::prose(value, &|_| is_assistant).map(Kind::TurnProse)
        };
        self.diagnostics.note(name, kind, options);
        true
    }

    /// Brings a turn's calls, reasoning and loss flag to one spelling each.
    fn normalize(&mut self, fields: &mut Object) -> Result<(), String> {
        tools::normalize_calls(fields)?;
        // As transformers does, so that each template finds the reasoning under the name that it reads.
        if let Some(reasoning) = entry(fields, &REASONING_KEYS).map(|entry| entry.1.clone()) {
            fields.entry("thinking").or_insert_with(|| reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        match loss_flag(fields)? {
            // Files give every turn a `weight`, and mean only the assistant's.
            Some((key, true)) if fields["role"] != "assistant" && key != "weight" && key != MASKED_FLAG => {
                self.diagnostics.lost.push(Lost { name: key.into(), kind: Kind::LossFlag });
            }
            Some((_, learnt)) => _ = fields.insert("weight".into(), u8::from(learnt).into()),
            None => {}
        }
        Ok(())
    }

    /// Reads a content of typed parts. Those that are results of tools become turns of their own.
    fn parts(&mut self, parts: &[Value], fields: &mut Object) -> Result<(), String> {
        let (mut content, mut reasoning, mut masked) = (String::new(), String::new(), Vec::new());
        let earlier = self.messages.len();
        for part in parts {
            let Some(part) = part.as_object().filter(|_| literal::spelling(part).is_none()) else {
                content += &text(part).map_err(|cause| format!("a part of `content` {cause}"))?;
                continue;
            };
            let kind = part.get("type").and_then(Value::as_str).unwrap_or("text");
            let body = entry(part, &["text", "value", "content", "thinking"]).map(|entry| entry.1);
            let words =
                || text(body.unwrap_or(&Value::Null)).map_err(|cause| format!("a part of `content` {cause}"));
            let is_masked = loss_flag(part)?.is_some_and(|flag| !flag.1);
            let start = content.len();
            match kind {
                "thinking" | "reasoning" => reasoning += &words()?,
                "tool_call" if body.is_some() => self.add_calls(body.unwrap_or(&Value::Null), fields)?,
                "tool_use" => {
                    let function = json!({"name": part.get("name"), "arguments": part.get("input")});
                    push_call(
                        fields,
                        json!({"type": "function", "id": part.get("id"), "function": function}),
                    );
                }
                "tool_result" => {
                    let content = body.cloned().unwrap_or_else(|| "".into());
                    self.turn(
                        &json!({"role": "tool", "content": content, "tool_call_id": part.get("tool_use_id")}),
                    )?;
                }
                _ if kind == "text" || part.get("text").is_some_and(Value::is_string) => content += &words()?,
                _ => {
                    return Err(format!(
                        "has a part of type {:?}; only text can be trained on",
                        excerpt(kind)
                    ));
                }
            }
            if is_masked && content.len() > start {
                masked.push([start, content.len()]);
            } else if is_masked && kind != "text" && fields["role"] == "assistant" {
                return Err(format!(
                    "a part of type {:?} cannot be masked alone; mask its whole turn",
                    excerpt(kind)
                ));
            }
        }
        if !content.is_empty() || self.messages.len() == earlier {
            if fields["role"] == "assistant" && !masked.is_empty() {
                let is_whole = masked.iter().map(|[start, end]| end - start).sum::<usize>() == content.len();
                match is_whole && reasoning.is_empty() && !fields.contains_key("tool_calls") {
                    true => fields.insert("weight".into(), 0.into()),
                    false => fields.insert(MASKED_BYTES.into(), json!(masked)),
                };
            }
            fields.insert("content".into(), content.into());
        }
        fields.extend((!reasoning.is_empty()).then(|| ("reasoning_content".into(), reasoning.into())));
        Ok(())
    }

    /// Adds the calls that stand in place of a content.
    fn add_calls(&mut self, value: &Value, fields: &mut Object) -> Result<(), String> {
        let value = structured(value).map_err(|cause| format!("should be a function call, but {cause}"))?;
        for function in value.as_array().map_or(std::slice::from_ref(&*value), Vec::as_slice) {
            self.calls += 1;
            let id = format!("call{:05}", self.calls);
            self.unanswered.push_back(id.clone());
            push_call(fields, json!({"type": "function", "id": id, "function": function}));
        }
        Ok(())
    }
}

fn push_call(fields: &mut Object, call: Value) {
    if let Value::Array(calls) = fields.entry("tool_calls").or_insert(json!([])) {
        calls.push(call);
    }
}

/// A tool's result as text.
fn result(value: &Value) -> String {
    text(value).unwrap_or_else(|_| dumps(value))
}

/// The flag that says whether to learn a turn or a part, and what it says. Any that says no decides.
fn loss_flag(object: &Object) -> Result<Option<(&'static str, bool)>, String> {
    let mut found = None;
    for key in LOSS_FLAGS.into_iter().chain([MASKED_FLAG]) {
        let Some(value) = object.get(key).filter(|value| !value.is_null()) else { continue };
        let spelled = text(value).unwrap_or_else(|_| value.to_string());
        let is_on = match (spelled.trim().to_lowercase().as_str(), spelled.trim().parse::<f64>()) {
            ("false", _) | (_, Ok(0.0)) => false,
            ("true", _) | (_, Ok(1.0)) => true,
            _ => {
                let found = excerpt(&spelled);
                return Err(format!(
                    "`{key}` must be 0 or 1, not {found}; --ignore-columns {key} leaves it unread"
                ));
            }
        };
        if found.is_none_or(|(_, learnt)| learnt) {
            found = Some((key, is_on != (key == MASKED_FLAG)));
        }
    }
    Ok(found)
}
