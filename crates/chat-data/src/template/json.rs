//! `tojson` as transformers defines it: Python's `json.dumps`, without Jinja's escapes for HTML.

use std::fmt::Write as _;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::bounds::check_size;
use super::{data, invalid, python};

/// The widest indent, and the deepest nesting, that a template may ask for.
const MAX_INDENT: usize = 256;

pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, kwargs: Kwargs) -> Result<String, Error> {
    let indent = match kwargs.get::<Option<Value>>("indent")? {
        None => None,
        Some(indent) => Some(match (indent.as_str(), indent.as_usize()) {
            (Some(text), _) if text.len() <= MAX_INDENT => text.to_owned(),
            (_, Some(width)) if width <= MAX_INDENT => " ".repeat(width),
            _ => return Err(invalid("bad indent for tojson")),
        }),
    };
    let separators = match kwargs.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let style = Style {
        ensure_ascii: kwargs.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: kwargs.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        separators,
    };
    kwargs.assert_all_used()?;
    let mut out = String::new();
    style.write(&mut out, value, 0)?;
    Ok(out)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn dumps(value: &serde_json::Value) -> String {
    let kwargs = Kwargs::from_iter([("ensure_ascii", Value::from(false))]);
    tojson(&data::value(value), None, kwargs).unwrap_or_else(|_| value.to_string())
}

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// Between items, and between a key and its value.
    separators: [String; 2],
}

impl Style {
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_INDENT => return Err(invalid("the value is nested too deeply for tojson")),
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Plain if data::is_raw_number(value) => out.push_str(&value.to_string()),
            ValueKind::Number => out.push_str(&python::str(value)?),
            ValueKind::String => self.write_string(out, value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(out, value, depth)?,
            kind => return Err(invalid(format!("a value that is {kind} has no JSON form"))),
        }
        check_size(out.len())
    }

    fn write_items(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.separators[0]);
            }
            self.new_line(out, depth + 1);
            if is_map {
                self.write_string(out, &python::str(item)?);
                out.push_str(&self.separators[1]);
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) {
        // serde_json escapes the same characters as Python, in the same way.
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return out.push_str(&quoted);
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => out.push(byte.into()),
                _ => _ = write!(out, "\\u{unit:04x}"),
            }
        }
    }
}
