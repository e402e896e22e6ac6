//! Config files, as lists of settings.

use std::path::Path;

use serde_json::{Map, Value};

use super::dialects::{self, Dialect};
use super::read::text;
use super::{HEADINGS, dotenv, yaml};
use crate::{Error, Result};

/// Each is parsed on its own, which takes a moment.
const MAX_SETTINGS: usize = 2000;
/// The newest `training_config.json` that can be read as a config.
const VERSION: u64 = 1;

pub(super) enum Contents {
    Entries(Vec<(String, Value)>),
    Variables(Vec<(String, String)>),
    /// Another tool's.
    Recipe(&'static Dialect, Map<String, Value>),
}

enum Format {
    Toml,
    Yaml,
    Json,
    Dotenv,
}

fn format(path: &Path) -> Option<Format> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    match name.rsplit_once('.')?.1 {
        "toml" => Some(Format::Toml),
        "yaml" | "yml" => Some(Format::Yaml),
        "json" => Some(Format::Json),
        extension => (extension == "env" || name.starts_with(".env")).then_some(Format::Dotenv),
    }
}

/// Whether `path` is a file, with the name of a config file.
pub fn is_config_file(path: &Path) -> bool {
    format(path).is_some() && path.is_file()
}

/// YAML's tree refuses a key that is given twice, where JSON's would keep the last.
fn json_without_repeats(text: &str) -> serde_json::Result<Value> {
    serde_json::to_value(serde_json::from_str::<serde_norway::Value>(text)?)
}

/// `is_flag` says whether a key names an option.
pub(super) fn read(path: &Path, is_flag: &dyn Fn(&str) -> bool) -> Result<Contents> {
    let (text, format) = (text(path)?, format(path));
    let require_few = |count: usize| {
        let cause = format!("a config file may have {MAX_SETTINGS} settings; is this a dataset?");
        if count > MAX_SETTINGS { Err(Error::file(path, cause)) } else { Ok(()) }
    };
    let tree = match format {
        Some(Format::Toml) => toml::from_str(&text).map_err(|cause| cause.to_string()),
        Some(Format::Yaml) => yaml::parse(&text),
        Some(Format::Json) => json_without_repeats(&text).map_err(|cause| cause.to_string()),
        Some(Format::Dotenv) => {
            let variables = dotenv::parse(&text).map_err(|cause| Error::file(path, cause))?;
            return require_few(variables.len()).map(|()| Contents::Variables(variables));
        }
        None => {
            Err("a config file's name ends in .toml, .yaml, .json or .env; for data, use --dataset".into())
        }
    };
    let Value::Object(mut fields) = tree.map_err(|cause| Error::file(path, cause))? else {
        return Err(Error::file(path, "it must hold settings by name"));
    };
    require_few(fields.len())?;
    if let Some(dialect) = Dialect::of(&fields).filter(|_| matches!(format, Some(Format::Yaml))) {
        return Ok(Contents::Recipe(dialect, fields));
    }
    // What a run adds to its own record.
    match fields.shift_remove("format_version").and_then(|version| version.as_u64()) {
        Some(version) if version > VERSION => return Err(Error::NewerFormat { path: path.into(), version }),
        Some(_) => drop(fields.shift_remove("resolved")),
        None => {}
    }
    let mut entries = Vec::new();
    let is_known = |key: &str| is_flag(key) || key == "output_name" || dialects::rule(None, key).is_some();
    fields.into_iter().for_each(|(key, value)| flatten(key, value, &is_known, &mut entries));
    require_few(entries.len()).map(|()| Contents::Entries(entries))
}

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
fn flatten(key: String, value: Value, is_known: &dyn Fn(&str) -> bool, entries: &mut Vec<(String, Value)>) {
    match value {
        Value::Object(fields) if !key.ends_with("kwargs") && !key.ends_with("pattern") => {
            fields.into_iter().for_each(|(inner, value)| {
                flatten(qualified(&key, &inner, is_known), value, is_known, entries)
            });
        }
        Value::Null if is_known(&key) => {}
        Value::Array(items) if items.is_empty() && is_known(&key) => {}
        // So that the unknown key is reported.
        Value::Null => entries.push((key, "null".into())),
        value => entries.push((key, value)),
    }
}
