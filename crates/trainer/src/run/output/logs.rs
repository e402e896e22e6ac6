//! The files that grow by a line at a time. On resuming they are cut back to the checkpoint, so
//! each step is in them once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::tensorboard::{self, Board};
use crate::error::AtPath;
use crate::{Evaluation, LoggingOptions, ReportTo, Result, StepLog};

const METRICS: &str = "metrics.jsonl";
const COMPLETIONS: &str = "completions.jsonl";
const SAMPLES: &str = "samples.jsonl";
const WRONG_ROWS: &str = "wrong_rows.jsonl";
pub(super) const FILES: [&str; 4] = [METRICS, COMPLETIONS, SAMPLES, WRONG_ROWS];

pub(crate) struct Logs {
    folder: PathBuf,
    board: Option<Board>,
}

/// One write for all the lines, so that a reader never sees half of one.
pub(super) fn append(path: &Path, lines: &[Value]) -> Result<()> {
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    File::options()
        .create(true)
        .append(true)
        .open(path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .at(path)
}

impl Logs {
    /// Cuts each log back to its length in `bytes`, or to nothing.
    pub fn open(folder: &Path, bytes: &BTreeMap<String, u64>, options: &LoggingOptions) -> Result<Self> {
        for (name, path) in FILES.map(|name| (name, folder.join(name))) {
            let length = bytes.get(name).copied().unwrap_or(0);
            if path.metadata().is_ok_and(|file| file.len() > length) {
                File::options().write(true).open(&path).and_then(|file| file.set_len(length)).at(&path)?;
            }
        }
        let mut logs = Self { folder: folder.into(), board: None };
        if options.report_to.contains(&ReportTo::Tensorboard) {
            let place = options.logging_dir.clone().unwrap_or_else(|| folder.join(tensorboard::FOLDER));
            let board = logs.board.insert(Board::create(&place, folder)?);
            let earlier = fs::read_to_string(folder.join(METRICS)).unwrap_or_default();
            earlier
                .lines()
                .filter_map(|line| serde_json::from_str(line).ok())
                .try_for_each(|line| board.add(&line))?;
        }
        Ok(logs)
    }

    /// Each log's length, once that much of it is safely on the disk.
    pub fn sync(&self) -> Result<BTreeMap<String, u64>> {
        let length = |name: &str| {
            let path = self.folder.join(name);
            let file = File::options().append(true).open(&path).at(&path)?;
            Ok((name.to_owned(), file.sync_data().and_then(|()| file.metadata()).at(&path)?.len()))
        };
        FILES.into_iter().filter(|name| self.folder.join(name).exists()).map(length).collect()
    }

    pub fn step(&mut self, log: &StepLog) -> Result<()> {
        self.metrics(json!(log))
    }

    pub fn evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        let mut line = Map::from_iter([("step".to_owned(), step.into())]);
        if let Value::Object(fields) = json!(evaluation) {
            let numbers = fields.into_iter().filter(|(_, value)| !value.is_object());
            line.extend(numbers.map(|(name, value)| (format!("eval_{name}"), value)));
        }
        line.extend(
            evaluation.scores.iter().map(|(name, mean)| (format!("eval_scores/{name}"), json!(mean))),
        );
        self.metrics(line.into())
    }

    fn metrics(&mut self, line: Value) -> Result<()> {
        self.board.iter_mut().try_for_each(|board| board.add(&line))?;
        append(&self.folder.join(METRICS), &[line])
    }

    pub fn completions(&self, lines: &[Value]) -> Result<()> {
        if lines.is_empty() { Ok(()) } else { append(&self.folder.join(COMPLETIONS), lines) }
    }

    pub fn wrong_rows(&self, step: u64, mut rows: Vec<Value>) -> Result<()> {
        rows.iter_mut().for_each(|row| row["step"] = step.into());
        append(&self.folder.join(WRONG_ROWS), &rows)
    }

    /// The prompt comes without its special tokens, and with them.
    pub fn sample(&self, step: u64, [prompt, marked]: [&str; 2], answer: &str) -> Result<()> {
        let line = json!({"step": step, "prompt": prompt, "answer": answer, "prompt_with_markers": marked});
        append(&self.folder.join(SAMPLES), &[line])
    }
}
