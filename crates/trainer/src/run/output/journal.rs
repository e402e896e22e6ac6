//! `status.json`, which says where a run is now, and `events.jsonl`, which says what has happened.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::logs::append;
use super::now;
use crate::stored::{read_versioned, write_versioned};
use crate::{Error, Evaluation, Event, Phase, Result, StepLog};

pub(super) const STATUS: &str = "status.json";
pub(super) const EVENTS: &str = "events.jsonl";
const VERSION: u64 = 1;
/// The status is written at each change of phase, and otherwise no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default, Serialize)]
struct Status {
    phase: &'static str,
    step: u64,
    steps: Option<u64>,
    device: String,
    memory_bytes: Option<u64>,
    remaining_s: Option<f64>,
    metrics: Option<StepLog>,
    evaluation: Option<Evaluation>,
    error: Option<String>,
    updated_at: f64,
}

pub(crate) struct Journal {
    folder: PathBuf,
    status: Status,
    written: Option<(&'static str, Instant)>,
}

/// Records the `fault` that ended a run in `folder` whose processes could not record it themselves.
pub(crate) fn record_loss(folder: &Path, fault: &Error) -> Result<()> {
    let mut status: Map<String, Value> = read_versioned(&folder.join(STATUS), VERSION)?;
    if status.get("phase").is_some_and(|phase| phase != "failed") {
        let (step, cause) = (status.get("step").cloned(), fault.to_string());
        append(
            &folder.join(EVENTS),
            &[json!({"time": now(), "step": step, "event": "failed", "message": cause})],
        )?;
        let ending = [
            ("phase", json!("failed")),
            ("error", json!(cause)),
            ("remaining_s", Value::Null),
            ("updated_at", json!(now())),
        ];
        status.extend(ending.map(|(name, value)| (name.to_owned(), value)));
        write_versioned(&folder.join(STATUS), VERSION, &status)?;
    }
    Ok(())
}

impl Journal {
    pub fn new(folder: &Path, device: String) -> Self {
        Self {
            folder: folder.into(),
            status: Status { phase: "loading", device, ..Status::default() },
            written: None,
        }
    }

    pub fn observe(&mut self, event: &Event) -> Result<()> {
        let status = &mut self.status;
        let kind = match event {
            Event::Progress { phase, .. } => {
                status.phase = if matches!(phase, Phase::Evaluating | Phase::Scoring) {
                    "evaluating"
                } else {
                    "loading"
                };
                None
            }
            Event::Started(plan) => {
                (status.phase, status.step, status.steps) = ("training", plan.resumed_at, Some(plan.steps));
                Some("started")
            }
            Event::Step(log) => {
                let left =
                    status.steps.map(|steps| (steps - log.step) as f64 * log.elapsed_s / log.step as f64);
                (status.phase, status.step, status.remaining_s) = ("training", log.step, left);
                (status.memory_bytes, status.metrics) = (log.memory_bytes, Some(log.clone()));
                None
            }
            Event::Evaluated(evaluation) => {
                status.evaluation = Some(evaluation.clone());
                Some("evaluated")
            }
            Event::Notice(_) | Event::Listening(_) => Some("notice"),
            Event::Warning(_) => Some("warning"),
            Event::Sample { .. } => Some("sample"),
            Event::Checkpoint(_) => Some("checkpoint"),
            Event::Saved(_) => Some("saved"),
        };
        kind.map_or(Ok(()), |kind| self.record(kind, &event.to_string()))?;
        self.write_status()
    }

    /// Records how the run ended.
    pub fn close(mut self, fault: Option<&Error>) -> Result<()> {
        self.status.phase = match fault {
            None => "finished",
            Some(Error::Stopped { .. }) => "stopped",
            Some(_) => "failed",
        };
        (self.status.error, self.status.remaining_s) = (fault.map(Error::to_string), None);
        self.record(self.status.phase, self.status.error.as_deref().unwrap_or_default())?;
        self.write_status()
    }

    fn record(&self, kind: &str, message: &str) -> Result<()> {
        let line = json!({"time": now(), "step": self.status.step, "event": kind, "message": message});
        append(&self.folder.join(EVENTS), &[line])
    }

    fn write_status(&mut self) -> Result<()> {
        if self
            .written
            .is_some_and(|(phase, time)| phase == self.status.phase && time.elapsed() < STATUS_INTERVAL)
        {
            return Ok(());
        }
        (self.written, self.status.updated_at) = (Some((self.status.phase, Instant::now())), now());
        write_versioned(&self.folder.join(STATUS), VERSION, &self.status)
    }
}
