//! Tools and their calls, in the form that templates expect.

use serde_json::{Map, Value, json};

use crate::cell::structured;
use crate::error::excerpt;
use crate::{Message, literal};

/// Makes a turn's calls a list and each call's arguments an object, as inference servers do before templating.
pub(super) fn normalize_calls(fields: &mut Map<String, Value>) -> Result<(), String> {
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
            // Some exports encode what was a string of JSON already.
            if let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(literal::parse) {
                *arguments = object;
            }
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

/// Removes the nulls with which Arrow gives every tool and call the keys of all others.
///
/// A schema's property is never null, so one that is shows the padding. A null argument that its tool does
/// declare may be meant, and stays.
pub(super) fn remove_padding<'a>(tools: &mut [Value], turns: impl Iterator<Item = &'a mut Message>) {
    fn function(tool: &Value) -> &Value {
        tool.get("function").unwrap_or(tool)
    }
    fn properties(tool: &Value) -> Option<&Map<String, Value>> {
        function(tool)["parameters"]["properties"].as_object()
    }
    if !tools.iter().filter_map(properties).any(|all| all.values().any(Value::is_null)) {
        return;
    }
    tools.iter_mut().for_each(remove_nulls);
    let calls = turns.filter_map(|message| message.fields.get_mut("tool_calls"));
    for call in calls.flat_map(functions) {
        let declared = tools.iter().find(|tool| function(tool)["name"] == call["name"]).and_then(properties);
        if let Some(Value::Object(arguments)) = call.get_mut("arguments") {
            arguments
                .retain(|name, value| !value.is_null() || declared.is_some_and(|all| all.contains_key(name)));
            arguments.values_mut().for_each(remove_nulls);
        }
    }
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(entries) => {
            entries.retain(|_, item| !item.is_null());
            entries.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
