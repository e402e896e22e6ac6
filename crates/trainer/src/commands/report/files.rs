//! What a page shows of a run's folder.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::Value;

use crate::error::AtPath;
use crate::{Error, Result};

/// The steps whose completions are kept. A long run's would not fit in a page, or in memory.
const COMPLETION_STEPS: usize = 12;

pub(super) struct RunFiles {
    pub name: String,
    pub metrics: Vec<Value>,
    pub samples: Vec<Value>,
    pub wrong_rows: Vec<Value>,
    /// Those of a few steps, spread over the run.
    pub completions: Vec<Value>,
    pub settings: Value,
    pub status: Value,
}

/// A last line with no end is still being written, and is left out.
fn lines(path: &Path, mut is_kept: impl FnMut(&Value) -> bool) -> Result<Vec<Value>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let (mut reader, mut values, mut line) =
        (BufReader::new(File::open(path).at(path)?), Vec::new(), String::new());
    for number in 1.. {
        line.clear();
        reader.read_line(&mut line).at(path)?;
        match serde_json::from_str(line.trim_start_matches('\u{feff}')) {
            Ok(value) => values.extend(Some(value).filter(&mut is_kept)),
            Err(_) if !line.ends_with('\n') => break,
            Err(_) if line.trim().is_empty() => {}
            Err(cause) => return Err(Error::file(path, format!("line {number} is not JSON: {cause}"))),
        }
    }
    Ok(values)
}

/// The lines of the first step, the last, and others evenly between.
fn some_completions(path: &Path) -> Result<Vec<Value>> {
    let mut steps = BTreeSet::new();
    lines(path, |line| {
        steps.extend(line["step"].as_u64());
        false
    })?;
    let (steps, gaps) = (Vec::from_iter(steps), COMPLETION_STEPS - 1);
    let kept: BTreeSet<_> =
        (0..=gaps).filter_map(|at| steps.get(at * steps.len().saturating_sub(1) / gaps)).collect();
    lines(path, |line| line["step"].as_u64().is_some_and(|step| kept.contains(&step)))
}

impl RunFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let whole = |name: &str| lines(&folder.join(name), |_| true);
        if !folder.join("metrics.jsonl").exists() {
            return Err(Error::file(folder, "it has no metrics.jsonl; name the --output-dir of a run"));
        }
        let optional = |name| {
            Some(folder.join(name))
                .filter(|path| path.exists())
                .map(|path| crate::stored::read_json(&path))
                .transpose()
        };
        Ok(Self {
            name: folder.display().to_string(),
            metrics: whole("metrics.jsonl")?,
            samples: whole("samples.jsonl")?,
            wrong_rows: whole("wrong_rows.jsonl")?,
            completions: some_completions(&folder.join("completions.jsonl"))?,
            settings: optional("training_config.json")?.unwrap_or_default(),
            status: optional("status.json")?.unwrap_or_default(),
        })
    }

    pub fn series(&self, name: &str) -> Vec<[f64; 2]> {
        self.metrics.iter().filter_map(|line| Some([line["step"].as_f64()?, line[name].as_f64()?])).collect()
    }

    pub fn last(&self, name: &str) -> &Value {
        self.metrics
            .iter()
            .rev()
            .map(|line| &line[name])
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }
}
