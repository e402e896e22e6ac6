//! Turns in OpenAI's and ShareGPT's spellings, brought to the one that templates expect.

use std::borrow::Cow;
use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::field::{same_name, text};
use super::literal;
use crate::Message;
use crate::error::excerpt;
use crate::template::dumps;

type Object = Map<String, Value>;

/// The value itself, or the list or object that a string spells: tables and some exports store them so.
pub(super) fn structured(value: &Value) -> Result<Cow<'_, Value>, String> {
    match value.as_str() {
        Some(text) => literal::parse(text).map(Cow::Owned),
        None => Ok(Cow::Borrowed(value)),
    }
}

/// Whether `value` is a turn, or a list that starts with one.
pub(crate) fn holds_turns(value: &Value) -> bool {
    let first = value.get(0).unwrap_or(value);
    structured(first)
        .is_ok_and(|first| first.as_object().is_some_and(|turn| entry(turn, &["role", "from"]).is_some()))
}

fn entry<'a>(object: &'a Object, names: &[&str]) -> Option<(&'a String, &'a Value)> {
    names.iter().find_map(|name| object.iter().find(|(key, value)| same_name(key, name) && !value.is_null()))
}

/// Reads a list of turns, or a single one.
pub(super) fn read(value: &Value) -> Result<Vec<Message>, String> {
    let value = structured(value).map_err(|cause| format!("should be a list of turns, but {cause}"))?;
    let turns = value.as_array().map_or(std::slice::from_ref(&*value), Vec::as_slice);
    let mut calls = CallIds::default();
    let read =
        |(index, turn)| read_turn(turn, &mut calls).map_err(|cause| format!("turn {}: {cause}", index + 1));
    turns.iter().enumerate().map(read).collect()
}

/// ShareGPT's tool calls have no ids, and some templates need them, nine characters long.
#[derive(Default)]
struct CallIds {
    count: usize,
    unanswered: VecDeque<String>,
}

fn read_turn(turn: &Value, calls: &mut CallIds) -> Result<Message, String> {
    let turn = structured(turn).unwrap_or(Cow::Borrowed(turn));
    let turn = (turn.as_object()).ok_or_else(|| {
        format!("should be an object with `role` and `content`, not {}", excerpt(&turn.to_string()))
    })?;
    let (role_key, speaker) = entry(turn, &["role", "from"]).ok_or("has no `role`; add one")?;
    let speaker = text(speaker).map_err(|cause| format!("`role` {cause}"))?.trim().to_lowercase();
    let role = match speaker.as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | "function_call" => "assistant",
        "tool" | "observation" | "function" | "function_response" | "ipython" => "tool",
        role @ ("system" | "developer") => role,
        other => {
            return Err(format!("unknown role {:?}; use system, user, assistant or tool", excerpt(other)));
        }
    };

    let content = entry(turn, &["content", "value"]);
    let others = turn.iter().filter(|(key, value)| {
        *key != role_key && content.is_none_or(|(content_key, _)| *key != content_key) && !value.is_null()
    });
    let mut fields = Object::from_iter([("role".into(), role.into())]);
    match content {
        Some((_, value)) if speaker == "function_call" => {
            _ = fields.insert("tool_calls".into(), sharegpt_calls(value, calls)?)
        }
        Some((_, value)) => _ = fields.insert("content".into(), read_content(value, role)?.into()),
        None => {}
    }
    fields.extend(others.map(|(key, value)| (key.trim().to_lowercase(), value.clone())));
    if role == "tool"
        && let Some(id) = calls.unanswered.pop_front()
    {
        fields.entry("tool_call_id").or_insert(id.into());
    }

    normalize_calls(&mut fields)?;
    // As transformers does, so that each template finds the reasoning under the name that it reads.
    let reasoning =
        entry(&fields, &["reasoning_content", "thinking", "reasoning"]).map(|entry| entry.1.clone());
    if let Some(reasoning) = reasoning {
        fields.entry("thinking").or_insert_with(|| reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning);
    }
    if let Some(weight) = fields.get_mut("weight") {
        *weight = match text(weight).unwrap_or_default().trim() {
            "0" | "0.0" | "false" => 0.into(),
            "1" | "1.0" | "true" => 1.into(),
            _ => return Err(format!("`weight` must be 0 or 1, not {}", excerpt(&weight.to_string()))),
        };
    }
    if !["content", "tool_calls", "reasoning_content"].iter().any(|name| fields.contains_key(*name)) {
        return Err("has no `content`; add its text or remove the turn".into());
    }
    Ok(Message { fields })
}

fn read_content(value: &Value, role: &str) -> Result<String, String> {
    let part_text = |part: &Value| match (part.get("text"), part["type"].as_str()) {
        (Some(Value::String(text)), _) => Ok(text.clone()),
        (_, Some(kind)) => {
            Err(format!("has a part of type {:?}; only text can be trained on", excerpt(kind)))
        }
        _ => text(part).map_err(|cause| format!("a part of `content` {cause}")),
    };
    let is_part = |part: &Value| part["type"] == "text";
    match value {
        Value::Array(parts) if role != "tool" || parts.first().is_some_and(is_part) => {
            parts.iter().map(part_text).collect()
        }
        Value::Array(_) | Value::Object(_) if role == "tool" => Ok(dumps(value)),
        _ => text(value).map_err(|cause| format!("`content` {cause}")),
    }
}

fn sharegpt_calls(value: &Value, ids: &mut CallIds) -> Result<Value, String> {
    let value = structured(value).map_err(|cause| format!("should be a function call, but {cause}"))?;
    ids.unanswered.clear();
    let call = |function: &Value| {
        ids.count += 1;
        let id = format!("call{:05}", ids.count);
        ids.unanswered.push_back(id.clone());
        json!({"type": "function", "id": id, "function": function})
    };
    Ok(value.as_array().map_or(std::slice::from_ref(&*value), Vec::as_slice).iter().map(call).collect())
}

/// Makes the calls a list and each call's arguments an object, as inference servers do before templating.
fn normalize_calls(fields: &mut Object) -> Result<(), String> {
    if let Some(function) = fields.shift_remove("function_call") {
        fields.entry("tool_calls").or_insert(json!([{"type": "function", "function": function}]));
    }
    let Some(calls) = fields.get_mut("tool_calls") else { return Ok(()) };
    *calls = list(calls).map_err(|cause| format!("`tool_calls` {cause}"))?.into();
    for function in functions(calls) {
        if !function["name"].is_string() {
            return Err("a tool call has no `name`; add one".into());
        }
        if let Some(arguments) = function.get_mut("arguments") {
            *arguments = match arguments.as_str().map(str::trim) {
                Some("") => json!({}),
                _ => structured(arguments)
                    .map_err(|cause| format!("a tool call's `arguments` {cause}"))?
                    .into_owned(),
            };
        }
    }
    // Templates ask only whether the key is there.
    if calls.get(0).is_none() {
        fields.shift_remove("tool_calls");
    }
    Ok(())
}

/// The object with `name` and `arguments` in each of a turn's calls.
pub(crate) fn functions(calls: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = calls.as_array_mut().into_iter().flatten();
    calls.map(|call| if call["function"].is_object() { &mut call["function"] } else { call })
}

/// A list of objects, from a list or one object, either perhaps spelled as a string.
pub(super) fn list(value: &Value) -> Result<Vec<Value>, String> {
    if value.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Ok(Vec::new());
    }
    let object = |item: &Value| match structured(item)?.into_owned() {
        object @ Value::Object(_) => Ok(object),
        other => Err(format!("should hold objects, not {}", excerpt(&other.to_string()))),
    };
    match &*structured(value)? {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.iter().map(object).collect(),
        single => Ok(vec![object(single)?]),
    }
}
