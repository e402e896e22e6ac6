//! The ways that models write a tool call.

use serde_json::{Map, Value, json};

use crate::message::{Chat, Message};
use crate::template::{Ending, Template, Turn};

/// A function that the model asks to have called.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Its name.
    pub name: String,
    /// Its arguments, by name.
    pub arguments: Map<String, Value>,
}

/// How a template writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`: Qwen2.5, Qwen3 and Hermes.
    TaggedJson,
    /// `<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`: Qwen3.5 and Qwen3-Coder.
    TaggedXml,
    /// `[TOOL_CALLS]` and a JSON list, or `name[ARGS]{…}` after each such marker.
    Mistral,
    /// The whole answer is `{"name": …, "parameters": …}`: Llama 3.
    BareJson,
}

impl CallFormat {
    /// The format in which `template` prints a sample call, if it is one of these.
    pub fn of(template: &Template) -> Option<Self> {
        let function =
            json!({"name": "zq7", "description": "", "parameters": {"type": "object", "properties": {}}});
        let tools = vec![json!({"type": "function", "function": function})];
        let mut answer = Message::assistant("");
        let call = json!({"type": "function", "id": "call00001", "function": {"name": "zq7", "arguments": {"a": 1}}});
        answer.fields.insert("tool_calls".into(), json!([call]));
        let turns = [Turn::from(&Message::user("Q")), Turn::from(&answer)];
        let text = template.bind(&Chat { tools, ..Chat::default() }).render(&turns, Ending::Nothing).ok()?;
        let signs = [
            ("<function=zq7>", Self::TaggedXml),
            ("<tool_call>", Self::TaggedJson),
            ("[TOOL_CALLS]", Self::Mistral),
            (r#"{"name": "zq7", "parameters": {"a""#, Self::BareJson),
        ];
        signs.into_iter().find(|(sign, _)| text.contains(sign)).map(|(_, format)| format)
    }

    /// What comes before a call. Llama 3 may leave it out.
    pub fn opener(self) -> &'static str {
        match self {
            Self::TaggedJson | Self::TaggedXml => "<tool_call>",
            Self::Mistral => "[TOOL_CALLS]",
            Self::BareJson => "<|python_tag|>",
        }
    }

    /// What comes after it, unless calls run to the end of the answer.
    pub fn closer(self) -> Option<&'static str> {
        matches!(self, Self::TaggedJson | Self::TaggedXml).then_some("</tool_call>")
    }

    /// The calls in `text`, which has no closer. `None` unless all of it is well formed.
    pub fn parse(self, text: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
        let text = text.trim();
        let text = text.strip_prefix(self.opener()).unwrap_or(text).trim_start();
        let calls = match self {
            Self::TaggedXml => vec![from_xml(text, tools)?],
            Self::Mistral if !text.starts_with(['[', '{']) => {
                text.split(self.opener()).map(from_name_and_arguments).collect::<Option<_>>()?
            }
            _ => from_json(text)?,
        };
        // With no marker, only the name tells a call from an answer in JSON.
        let is_call = |call: &ToolCall| self != Self::BareJson || declared(tools, &call.name).is_some();
        (!calls.is_empty() && calls.iter().all(is_call)).then_some(calls)
    }
}

fn declared<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

/// Objects or lists of them, perhaps with semicolons between.
fn from_json(mut text: &str) -> Option<Vec<ToolCall>> {
    let mut objects = Vec::new();
    while !text.is_empty() {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        match values.next()?.ok()? {
            Value::Array(list) => objects.extend(list),
            one => objects.push(one),
        }
        text = text[values.byte_offset()..].trim_start_matches(|c: char| c == ';' || c.is_whitespace());
    }
    let call = |object: &Value| {
        let arguments = match object.get("arguments").or(object.get("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(encoded)) => serde_json::from_str(encoded).ok()?,
            Some(arguments) => arguments.as_object()?.clone(),
        };
        Some(ToolCall { name: object["name"].as_str()?.into(), arguments })
    };
    objects.iter().map(call).collect()
}

fn from_name_and_arguments(text: &str) -> Option<ToolCall> {
    let (name, arguments) = text.split_once("[ARGS]")?;
    let name = name.split("[CALL_ID]").next()?.trim();
    Some(ToolCall { name: name.into(), arguments: serde_json::from_str(arguments).ok()? })
}

fn from_xml(text: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = text.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let schemas =
        declared(tools, name).map_or(&Value::Null, |function| &function["parameters"]["properties"]);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (value, after) = after.split_once("</parameter>")?;
        // Each tag has a line of its own, and any other white space is the value's.
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), &schemas[key]));
        rest = after;
    }
    Some(ToolCall { name: name.into(), arguments })
}

/// That format does not quote strings, so only the tool's schema tells `"7"` from `7`.
fn typed(text: &str, schema: &Value) -> Value {
    fn allows(schema: &Value, kind: &str) -> bool {
        let listed = |key: &str| schema[key].as_array().into_iter().flatten();
        schema["type"] == kind
            || listed("type").any(|listed| listed == kind)
            || listed("anyOf").chain(listed("oneOf")).any(|choice| allows(choice, kind))
    }
    let value = match text.trim() {
        // Some of these templates print values as Python does.
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    };
    let is_meant = |value: &Value| !allows(schema, "string") || value.is_null() && allows(schema, "null");
    value.filter(is_meant).unwrap_or_else(|| text.into())
}
