//! A column's value, read as text, as a structure, or as turns.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::field::same_name;
use crate::literal;

/// A string, or a number or truth value that stands where text should.
pub(crate) fn text(value: &Value) -> Result<String, String> {
    if let Some(number) = literal::spelling(value) {
        return Ok(number.into());
    }
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if number.is_f64() && number.as_f64().is_some_and(|x| x.abs() >= 1e15) => {
            Err("is a float too long to have kept its digits; save the column as text".into())
        }
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ if literal::is_opaque(value) => Err("holds bytes or another type that is not text".into()),
        _ => Err(format!("should be text, but is {}", excerpt(&literal::plain(value).to_string()))),
    }
}

/// The value itself, or the list or object that a string spells: tables and some exports store them so.
pub(crate) fn structured(value: &Value) -> Result<Cow<'_, Value>, String> {
    match value.as_str() {
        Some(text) => literal::parse(text).map(Cow::Owned),
        None => Ok(Cow::Borrowed(value)),
    }
}

/// Whether `value` is a turn, or a list that starts with one.
pub(crate) fn holds_turns(value: &Value) -> bool {
    let first = value.get(0).unwrap_or(value);
    first.as_str().is_none_or(|text| text.trim_start().starts_with('{'))
        && structured(first)
            .is_ok_and(|first| first.as_object().is_some_and(|turn| entry(turn, &["role", "from"]).is_some()))
}

/// The first of the keys `names` whose value is not null.
pub(crate) fn entry<'a>(object: &'a Map<String, Value>, names: &[&str]) -> Option<(&'a String, &'a Value)> {
    names.iter().find_map(|name| object.iter().find(|(key, value)| same_name(key, name) && !value.is_null()))
}
