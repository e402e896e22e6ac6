//! JSON and Python's `repr` to values, with every number as it was spelled.
//!
//! serde_json does all the parsing. What it would refuse or round is respelled for it first.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Number, Value, json};

use crate::error::excerpt;

/// The one key of an object that stands for a number which no float would print the same: `1.10`, `1e5`.
const NUMBER: &str = "\0number";
/// The one key of an object that stands for bytes which are not text, or for a type that is not read.
const OPAQUE: &str = "\0opaque";
const STRING: &str = r#""(?:\\.|[^"\\])*""#;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

/// A number that prints as `spelling`.
pub(crate) fn number(spelling: &str) -> Value {
    let usual = |number: &Number| {
        // Python writes smaller and larger floats with an exponent of its own form.
        let is_plain = |x: f64| x == 0.0 || (1e-4..1e15).contains(&x.abs());
        number.to_string() == spelling && (!number.is_f64() || number.as_f64().is_some_and(is_plain))
    };
    spelling.parse().ok().filter(usual).map_or_else(|| json!({ NUMBER: spelling }), Value::Number)
}

/// A 32-bit float, with the fewest digits that give it.
pub(crate) fn single(number: f32) -> Value {
    number.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

/// A cell of Parquet's or Arrow's JSON type.
pub(crate) fn typed_json(text: &str) -> Result<Value, String> {
    json(text).map_err(|error| format!("a cell of type JSON is not valid ({error}): {:?}", excerpt(text)))
}

/// The text of a number that has kept its spelling.
pub(crate) fn spelling(value: &Value) -> Option<&str> {
    value.as_object().filter(|object| object.len() == 1)?.get(NUMBER)?.as_str()
}

/// A cell of bytes: text if it is UTF-8, as older writers store text so.
pub(crate) fn bytes(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| opaque(), Value::from)
}

/// A cell that has no text.
pub(crate) fn opaque() -> Value {
    json!({ OPAQUE: true })
}

pub(crate) fn is_opaque(value: &Value) -> bool {
    value.get(OPAQUE).is_some()
}

/// `value` as plain JSON, for other programs: numbers are floats again, and what is opaque null.
pub(crate) fn plain(value: &Value) -> Value {
    match (spelling(value), value) {
        (Some(number), _) => number.parse().map_or(Value::Null, Value::Number),
        _ if is_opaque(value) => Value::Null,
        (_, Value::Array(items)) => items.iter().map(plain).collect(),
        (_, Value::Object(entries)) => entries.iter().map(|(key, item)| (key.clone(), plain(item))).collect(),
        _ => value.clone(),
    }
}

/// `text` with `respell` applied to each match of `words`.
fn replaced<'a>(text: &'a str, words: &Regex, respell: impl Fn(&str) -> Option<String>) -> Cow<'a, str> {
    let (mut out, mut copied) = (String::new(), 0);
    for found in words.find_iter(text) {
        if let Some(word) = respell(found.as_str()) {
            out.extend([&text[copied..found.start()], &word]);
            copied = found.end();
        }
    }
    if copied == 0 { text.into() } else { (out + &text[copied..]).into() }
}

/// Python's `json` writes a value that is missing from a data frame as `NaN`.
pub(crate) fn nan_as_null(text: &str) -> Cow<'_, str> {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{STRING}|NaN")));
    replaced(text, &WORDS, |word| (word == "NaN").then(|| "null".into()))
}

fn has_float(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64(),
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(entries) => entries.values().any(has_float),
        _ => false,
    }
}

pub(crate) fn json(text: &str) -> serde_json::Result<Value> {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{STRING}|-?[0-9][-+.0-9eE]*")));
    let (value, text) = match serde_json::from_str(text) {
        Ok(value) => (value, Cow::Borrowed(text)),
        Err(_) => {
            let text = nan_as_null(text);
            (serde_json::from_str(&text)?, text)
        }
    };
    if !has_float(&value) {
        return Ok(value);
    }
    let kept = |word: &str| {
        let number = (!word.starts_with('"')).then(|| number(word))?;
        number.is_object().then(|| number.to_string())
    };
    match replaced(&text, &WORDS, kept) {
        Cow::Owned(text) => serde_json::from_str(&text),
        Cow::Borrowed(_) => Ok(value),
    }
}

/// A list or an object inside a string: JSON, or what pandas puts in a CSV.
pub(crate) fn parse(text: &str) -> Result<Value, String> {
    json(text).or_else(|error| {
        json(&python_as_json(text)).map_err(|_| format!("is not valid JSON ({error}): {:?}", excerpt(text)))
    })
}

fn python_as_json(text: &str) -> String {
    // NumPy shows a list as `array([...], dtype=object)`, and the outermost with no commas between its items.
    static WORDS: LazyLock<Regex> = LazyLock::new(|| {
        let string = format!(r"(?:{STRING}|'(?:\\.|[^'\\])*')");
        pattern(&format!(
            r"(?s){string}\s*|[}}\]]\s*|array\(|(?:,\s*dtype=[^)]*)?\)\s*|,\s*[}}\]]\s*|[A-Za-z]+|[\[{{]"
        ))
    });
    static ESCAPES: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"(?s)\\(?:x[[:xdigit:]]{2}|U[[:xdigit:]]{8}|.)|["\x00-\x1f]"#));
    let escape = |found: &Captures| {
        let character = match found[0].split_at(1) {
            (character, "") => character.chars().next(),
            (_, "'") => Some('\''),
            (_, code) => {
                code.get(1..).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?))
            }
        };
        let quoted = character.map(|character| json!(character).to_string());
        quoted.map_or_else(|| found[0].to_owned(), |quoted| quoted[1..quoted.len() - 1].to_owned())
    };
    let (mut out, mut copied) = (String::new(), 0);
    for found in WORDS.find_iter(text) {
        out += &text[copied..found.start()];
        copied = found.end();
        let word = found.as_str().trim_end();
        if word.starts_with(['\'', '"', '[', '{']) && out.ends_with(['"', ']', '}']) {
            out.push(',');
        }
        match word {
            "None" | "nan" => out += "null",
            "True" | "False" => out += &word.to_lowercase(),
            _ if word.starts_with(['\'', '"']) => {
                out.extend(["\"", &ESCAPES.replace_all(&word[1..word.len() - 1], escape), "\""]);
            }
            _ if word.ends_with(['(', ')']) => {}
            _ => out += word.trim_start_matches(','),
        }
    }
    out + &text[copied..]
}
