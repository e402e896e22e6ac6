//! Python's behaviour, where the engine's own differs from it in ways that templates can see.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::sync::LazyLock;

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

use super::bounds::{check_size, count_printed};
use super::data::is_raw_number;
use super::{growth, invalid};

pub(super) fn install(environment: &mut Environment) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String as Text, Undefined};

    environment.set_formatter(|out, _, value| {
        let text = str(value)?;
        count_printed(text.len())?;
        Ok(out.write_str(&text)?)
    });
    environment.set_unknown_method_callback(method);
    environment.add_filter("string", |value: &Value| str(value).map(Cow::into_owned));
    environment.add_filter("trim", |value: &Value, chars: Option<&str>| {
        str(value).map(|text| text.trim_matches(strippable(chars)).to_owned())
    });
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| match value.kind() {
            Undefined => Ok(0),
            _ => minijinja::filters::length(value),
        });
    }
    environment.add_filter("items", |value: &Value| match value.kind() {
        Undefined => Ok(Value::from(Vec::<Value>::new())),
        _ => minijinja::filters::items(value),
    });
    environment.add_test("iterable", |value: &Value| {
        matches!(value.kind(), Text | Seq | Map | Iterable | Undefined)
    });
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Text | Seq | Map | Iterable | Undefined)
    });
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), Number | Bool) || is_raw_number(value));
}

/// Python's `str(value)`.
pub(super) fn str(value: &Value) -> Result<Cow<'_, str>, Error> {
    let mut out = String::new();
    match value.as_str() {
        Some(text) => return Ok(text.into()),
        None if value.is_undefined() => {}
        None => write_repr(&mut out, value, 0)?,
    }
    Ok(out.into())
}

fn write_repr(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    match value.kind() {
        _ if depth > 256 => out.push_str("..."),
        ValueKind::String => out.push_str(&repr_text(value.as_str().unwrap_or_default())),
        ValueKind::Number if !value.is_integer() => {
            out.push_str(&repr_float(f64::try_from(value.clone()).unwrap_or(f64::NAN)));
        }
        kind @ (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
            let is_map = kind == ValueKind::Map;
            out.push(if is_map { '{' } else { '[' });
            for (index, item) in value.try_iter()?.enumerate() {
                out.push_str(if index > 0 { ", " } else { "" });
                write_repr(out, &item, depth + 1)?;
                if is_map {
                    out.push_str(": ");
                    write_repr(out, &value.get_item(&item)?, depth + 1)?;
                }
            }
            out.push(if is_map { '}' } else { ']' });
        }
        _ => write!(out, "{value}")?,
    }
    // Lists that share their items take little memory, and may still spell out to any length.
    check_size(out.len())
}

/// Rust's `{:?}` turns to exponents at the same sizes, but writes them without sign or padding.
fn repr_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn repr_text(text: &str) -> String {
    static UNPRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\pC\pZ]").expect("the pattern is valid"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        let _ = match c {
            '\\' | '\n' | '\r' | '\t' => write!(out, "{}", c.escape_default()),
            _ if c == quote => write!(out, "\\{c}"),
            ' '..='~' => out.write_char(c),
            _ if !UNPRINTABLE.is_match(c.encode_utf8(&mut [0; 4])) => out.write_char(c),
            ..='\u{ff}' => write!(out, "\\x{:02x}", u32::from(c)),
            ..='\u{ffff}' => write!(out, "\\u{:04x}", u32::from(c)),
            _ => write!(out, "\\U{:08x}", u32::from(c)),
        };
    }
    out.push(quote);
    out
}

/// What `strip(chars)` removes. Python counts the four ASCII separators as white space.
fn strippable(chars: Option<&str>) -> impl Fn(char) -> bool + Copy {
    move |c| chars.map_or(c.is_whitespace() || ('\x1c'..='\x1f').contains(&c), |chars| chars.contains(c))
}

fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    growth::check(name, value, args)?;
    match value.as_str().map(|text| text_method(text, name, args)) {
        Some(Err(error)) if error.kind() == ErrorKind::UnknownMethod => {}
        Some(result) => return result,
        None => {}
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)
}

/// The methods of `str` that the engine's companion lacks, or that count bytes there and characters in Python.
fn text_method(text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let optional = || from_args::<(Option<&str>,)>(args).map(|args| args.0);
    let needle = || from_args::<(&str,)>(args).map(|args| args.0);
    Ok(match name {
        "strip" => text.trim_matches(strippable(optional()?)).into(),
        "lstrip" => text.trim_start_matches(strippable(optional()?)).into(),
        "rstrip" => text.trim_end_matches(strippable(optional()?)).into(),
        "removeprefix" => text.strip_prefix(needle()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(needle()?).unwrap_or(text).into(),
        "count" => text.matches(needle()?).count().into(),
        "find" | "index" | "rfind" | "rindex" => {
            let found = if name.starts_with('r') { text.rfind(needle()?) } else { text.find(needle()?) };
            match found {
                Some(at) => text[..at].chars().count().into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(invalid("substring not found")),
            }
        }
        "partition" | "rpartition" => {
            let separator = needle()?;
            let parts = match name {
                "partition" => text.split_once(separator).ok_or([text, "", ""]),
                _ => text.rsplit_once(separator).ok_or(["", "", text]),
            };
            Value::from_iter(parts.map_or_else(|whole| whole, |(before, after)| [before, separator, after]))
        }
        "rsplit" => {
            let (separator, most): (&str, Option<i64>) = from_args(args)?;
            let pieces = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            text.rsplitn(pieces, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        "islower" => (text.chars().any(char::is_lowercase) && !text.chars().any(char::is_uppercase)).into(),
        "isupper" => (text.chars().any(char::is_uppercase) && !text.chars().any(char::is_lowercase)).into(),
        "isspace" | "isdigit" | "isnumeric" | "isalnum" | "isalpha" if text.is_empty() => false.into(),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}
