//! The output folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use objectives::Metrics;
use serde_json::{Map, Value};

use crate::error::AtPath;
use crate::{Error, Evaluation, Result, StepLog, Trainer};

const ADAPTER: &str = "adapter";
const METRICS: &str = "metrics.jsonl";

pub(super) struct RunFolder {
    path: PathBuf,
    metrics: File,
    /// The steps since the last line, whose means the next line has.
    unlogged: Metrics,
}

impl RunFolder {
    /// Refuses a folder whose adapter a new run would replace.
    pub fn check(path: &Path) -> Result<()> {
        if path.join(ADAPTER).exists() {
            return Err(Error::file(path, "it already holds a trained adapter; choose another --output-dir"));
        }
        Ok(())
    }

    pub fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).at(path)?;
        let metrics = File::create(path.join(METRICS)).at(&path.join(METRICS))?;
        Ok(Self { path: path.into(), metrics, unlogged: Metrics::default() })
    }

    /// Takes in a step, and writes a line if `is_due`.
    pub fn log_step(&mut self, log: &StepLog, is_due: bool) -> Result<()> {
        self.unlogged.record("loss", log.loss);
        log.metrics.iter().for_each(|(name, value)| self.unlogged.record(name, *value));
        if !is_due {
            return Ok(());
        }
        let mut metrics = std::mem::take(&mut self.unlogged).means();
        let loss = metrics.remove("loss").unwrap_or(log.loss);
        self.append(&serde_json::json!(StepLog { loss, metrics, ..log.clone() }))
    }

    pub fn log_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        let mut line = Map::from_iter([("step".to_owned(), step.into())]);
        if let Value::Object(fields) = serde_json::json!(evaluation) {
            line.extend(fields.into_iter().map(|(name, value)| (format!("eval_{name}"), value)));
        }
        self.append(&line.into())
    }

    /// One write for each line, so that a reader never sees half of one.
    fn append(&mut self, line: &Value) -> Result<()> {
        self.metrics.write_all(format!("{line}\n").as_bytes()).at(&self.path.join(METRICS))
    }

    /// The adapter's folder appears whole, or not at all.
    pub fn save_adapter(&self, trainer: &Trainer) -> Result<PathBuf> {
        let (staging, folder) = (self.path.join(".adapter.partial"), self.path.join(ADAPTER));
        trainer.save_adapter(&staging)?;
        fs::rename(&staging, &folder).at(&folder)?;
        Ok(folder)
    }
}
