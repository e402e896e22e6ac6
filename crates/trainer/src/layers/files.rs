//! Config files, as lists of settings.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use super::{Entry, Unknown, dotenv, normalised, spellings};
use crate::error::AtPath;
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;
/// The newest `training_config.json` that can be read as a config.
const VERSION: u64 = 1;

/// UTF-8, or UTF-16 with its byte-order mark.
fn text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).at(path)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::file(
            path,
            format!("a config file may have {MAX_BYTES} bytes; is this a dataset?"),
        ));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::file(path, "it is not UTF-8 text; save it as that")),
    }
}

/// YAML's tree refuses a key that is given twice, where JSON's would keep the last.
fn without_repeats(tree: Result<serde_norway::Value, impl ToString>) -> Result<Value, String> {
    serde_json::to_value(tree.map_err(|cause| cause.to_string())?).map_err(|cause| cause.to_string())
}

/// `is_flag` says whether a key names an option.
pub(super) fn read(path: &Path, is_flag: &dyn Fn(&str) -> bool) -> Result<(Vec<Entry>, Unknown)> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let text = text(path)?;
    let tree = match name.rsplit('.').next().unwrap_or_default() {
        "toml" => toml::from_str(&text).map_err(|cause| cause.to_string()),
        "yaml" | "yml" => without_repeats(serde_norway::from_str(&text)),
        "json" => without_repeats(serde_json::from_str(&text)),
        extension if extension == "env" || name.starts_with(".env") => {
            return Ok((dotenv::parse(&text).map_err(|cause| Error::file(path, cause))?, Unknown::Warn));
        }
        _ => Err("a config file's name ends in .toml, .yaml, .json or .env; for data, use --dataset".into()),
    };
    let Value::Object(mut fields) = tree.map_err(|cause| Error::file(path, cause))? else {
        return Err(Error::file(path, "it must hold settings by name"));
    };
    // What a run adds to its own record.
    match fields.remove("format_version").and_then(|version| version.as_u64()) {
        Some(version) if version > VERSION => return Err(Error::NewerFormat { path: path.into(), version }),
        Some(_) => drop(fields.remove("resolved")),
        None => {}
    }
    let mut entries = Vec::new();
    let is_known =
        |key: &str| is_flag(key) || key == "output_name" || spellings::is_foreign(&normalised(key));
    fields.into_iter().for_each(|(key, value)| flatten(key, value, &is_known, &mut entries));
    Ok((entries, Unknown::Refuse))
}

/// Headings that say nothing about the keys under them.
const HEADINGS: &str = "adapter checkpoint checkpoints data dpo generation grpo logging lora model optimizer output \
                        peft run sampling schedule scheduler sft train trainer training";

/// The setting that `inner` means under `heading`. If there is none, a name that shows both.
fn qualified(heading: &str, inner: &str, is_known: &dyn Fn(&str) -> bool) -> String {
    let is_evaluation = ["eval", "evaluation", "validation", "test"].contains(&&*heading.to_lowercase());
    let joined = format!("{}_{inner}", if is_evaluation { "eval" } else { heading });
    // Any other key under `evaluation` would change the training instead.
    let is_about_evaluation =
        ["eval", "best", "better", "early", "sample"].iter().any(|word| inner.contains(word));
    if is_known(&joined) {
        joined
    } else if HEADINGS.split(' ').any(|known| heading.eq_ignore_ascii_case(known))
        || is_evaluation && is_about_evaluation
    {
        inner.into()
    } else {
        format!("{heading}.{inner}")
    }
}

/// A table is a heading, which may be the start of its keys' names: `r` under `lora` is `lora_r`.
fn flatten(key: String, value: Value, is_known: &dyn Fn(&str) -> bool, entries: &mut Vec<Entry>) {
    match value {
        Value::Object(fields) if !key.ends_with("kwargs") && !key.ends_with("pattern") => {
            fields.into_iter().for_each(|(inner, value)| {
                flatten(qualified(&key, &inner, is_known), value, is_known, entries)
            });
        }
        Value::Null if is_known(&key) => {}
        Value::Array(items) if items.is_empty() && is_known(&key) => {}
        Value::Array(items) => entries.push(Entry { key, values: items.into_iter().map(word).collect() }),
        single => entries.push(Entry { key, values: vec![word(single)] }),
    }
}

fn word(value: Value) -> String {
    match value {
        Value::String(text) => text,
        // So that 1e3 will do for a count.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
