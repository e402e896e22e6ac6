//! A row's values as the engine's.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr};
use serde_json::Map;

use crate::literal;

/// A number that prints as the file spells it.
#[derive(Debug)]
pub(super) struct RawNumber(String);

impl Object for RawNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) fn is_raw_number(value: &Value) -> bool {
    value.downcast_object_ref::<RawNumber>().is_some()
}

pub(super) fn value(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::String(text) => text.as_str().into(),
        serde_json::Value::Array(items) => items.iter().map(value).collect(),
        serde_json::Value::Object(entries) => literal::spelling(json)
            .map_or_else(|| object(entries), |number| Value::from_object(RawNumber(number.into()))),
        other => Value::from_serialize(other),
    }
}

pub(super) fn object(entries: &Map<String, serde_json::Value>) -> Value {
    entries.iter().map(|(key, item)| (key.as_str(), value(item))).collect()
}
