//! What trackers are told of a run, all of which comes from its folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Result;
use crate::inputs::run_files::{RESULT, SETTINGS};
use crate::stored::{read_json, read_versioned, write_versioned};
use crate::turns::turns;

pub(crate) const FILE: &str = "trackers.json";
const VERSION: u64 = 1;
/// Shell commands, which may hold a key.
const UNSENT_SETTINGS: [&str; 1] = ["reward_command"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Finished,
    Stopped,
    Failed,
}

/// What every part of a run is known by.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    pub id: String,
    /// Since 1970.
    pub started_ms: u64,
}

#[derive(Clone)]
pub(super) struct Source {
    pub folder: PathBuf,
    pub name: String,
    pub identity: Identity,
}

/// A line of `metrics.jsonl`.
pub(super) struct Line {
    /// Its place there, from 0.
    pub index: u64,
    pub step: u64,
    pub numbers: Vec<(String, f64)>,
}

/// A reader's place in `metrics.jsonl`.
#[derive(Default)]
pub(super) struct Cursor {
    bytes: u64,
    lines: u64,
}

impl Source {
    pub fn open(folder: &Path, name: Option<&str>) -> Result<Self> {
        let path = folder.join(FILE);
        if !path.exists() {
            let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            // The standard library seeds each hasher from the system.
            let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), since);
            write_versioned(
                &path,
                VERSION,
                &Identity { id: format!("{random:016x}"), started_ms: since.as_millis() as u64 },
            )?;
        }
        let own =
            folder.canonicalize().ok().and_then(|folder| Some(folder.file_name()?.to_str()?.to_owned()));
        let name = name.map(String::from).or(own).unwrap_or_else(|| "temper".into());
        Ok(Self { folder: folder.into(), name, identity: read_versioned(&path, VERSION)? })
    }

    /// The options that are set, and what the run chose, with nothing that could be a secret.
    pub fn settings(&self) -> BTreeMap<String, Value> {
        let Ok(Value::Object(mut fields)) = read_json(&self.folder.join(SETTINGS)) else {
            return BTreeMap::new();
        };
        if let Some(Value::Object(resolved)) = fields.remove("resolved") {
            fields.extend(resolved.into_iter().filter(|(_, value)| !value.is_null()));
        }
        fields.retain(|name, value| {
            !value.is_null() && name != "format_version" && !UNSENT_SETTINGS.contains(&&**name)
        });
        fields.into_iter().map(|(name, value)| (name, without_credentials(value))).collect()
    }

    /// Up to `most` whole lines after `cursor`, which moves past them.
    pub fn lines(&self, cursor: &mut Cursor, most: usize) -> io::Result<Vec<Line>> {
        let mut file = match File::open(self.folder.join("metrics.jsonl")) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            file => BufReader::new(file?),
        };
        file.seek(SeekFrom::Start(cursor.bytes))?;
        let (mut lines, mut text) = (Vec::new(), Vec::new());
        while lines.len() < most && file.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            let fields: BTreeMap<String, Value> = serde_json::from_slice(&text).unwrap_or_default();
            if let Some(step) = fields.get("step").and_then(Value::as_u64) {
                let numbers = fields.into_iter().filter_map(|(name, value)| Some((name, value.as_f64()?)));
                lines.push(Line {
                    index: cursor.lines,
                    step,
                    numbers: numbers.filter(|own| own.0 != "step").collect(),
                });
            }
            (cursor.bytes, cursor.lines) = (cursor.bytes + text.len() as u64, cursor.lines + 1);
            text.clear();
        }
        Ok(lines)
    }

    /// The sample answers as a table's `columns` and `data`, unless there are none.
    pub fn samples(&self) -> Option<Value> {
        let row = |line: Value| {
            let marked = line["prompt_with_markers"].as_str().or(line["prompt"].as_str()).unwrap_or_default();
            let turn = |(speaker, said): (Option<&str>, String)| {
                speaker.map_or(said.clone(), |who| format!("{who}: {said}"))
            };
            json!([
                line["step"],
                turns(marked).into_iter().map(turn).collect::<Vec<_>>().join("\n"),
                line["answer"]
            ])
        };
        let text = std::fs::read_to_string(self.folder.join("samples.jsonl")).ok()?;
        let lines = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let rows: Vec<_> = lines.map(row).collect();
        (!rows.is_empty()).then(|| json!({"columns": ["step", "prompt", "answer"], "data": rows}))
    }

    /// A finished run's last step, and its totals under transformers' names.
    pub fn totals(&self) -> Option<(u64, Vec<(String, f64)>)> {
        let report = read_json(&self.folder.join(RESULT)).ok()?;
        let totals = [("train_loss", "train_loss"), ("train_runtime", "elapsed_s")];
        let totals = totals.into_iter().filter_map(|(name, own)| Some((name.into(), report[own].as_f64()?)));
        Some((report["steps"].as_u64()?, totals.collect()))
    }
}

/// `value`, in which no URL has a user, a password or a query.
fn without_credentials(value: Value) -> Value {
    match value {
        Value::String(text) => {
            let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| !scheme.contains(' '))
            else {
                return text.into();
            };
            let rest = rest.rsplit('@').next().and_then(|rest| rest.split(['?', '#']).next());
            format!("{scheme}://{}", rest.unwrap_or_default()).into()
        }
        Value::Array(items) => items.into_iter().map(without_credentials).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(name, own)| (name, without_credentials(own))).collect()
        }
        other => other,
    }
}
