//! Weights & Biases, through its own client in the user's Python.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::follower::{Connect, Fault, Record};
use super::source::{Ending, Line, Source};
use crate::bridge::{Bridge, START_TIME};
use crate::run::names::tag;

/// The pause between two looks for a reply. Nothing waits for this thread.
const POLL: Duration = Duration::from_millis(50);

struct Client(Bridge);

pub(super) fn connect(python: Option<PathBuf>) -> Connect {
    Box::new(move |source| {
        let bridge = Bridge::start(python.as_deref(), &[("temper_wandb", include_str!("wandb_run.py"))]);
        let mut client =
            Client(bridge.map_err(|fault| Fault { cause: fault.to_string(), is_lasting: true })?);
        client.call("import_client", json!({})).map_err(|fault| Fault {
            cause: format!("`import wandb` failed. {}", fault.cause),
            is_lasting: true,
        })?;
        let (own_id, settings) = (&source.identity.id, source.settings());
        let folder = source.folder.to_string_lossy();
        client.call(
            "start",
            json!({"own_id": own_id, "name": source.name, "folder": folder, "settings": settings}),
        )?;
        Ok(Box::new(client) as Box<dyn Record>)
    })
}

impl Client {
    fn call(&mut self, function: &str, arguments: Value) -> Result<(), Fault> {
        let ticket = self.0.send(&format!("temper_wandb.{function}"), arguments);
        // A traceback's last line says what was wrong.
        let failed = |fault: crate::bridge::Fault| {
            Fault::passing(fault.to_string().lines().last().unwrap_or_default())
        };
        while self.0.poll::<()>(ticket, START_TIME).map_err(failed)?.is_none() {
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

impl Record for Client {
    fn add_lines(&mut self, lines: &[Line]) -> Result<(), Fault> {
        let entry = |line: &Line| {
            let numbers = line.numbers.iter().map(|(name, value)| (tag(name), json!(value)));
            let numbers: Map<_, _> =
                numbers.chain([("train/global_step".into(), line.step.into())]).collect();
            json!([line.index, numbers])
        };
        self.call("log", json!({"lines": lines.iter().map(entry).collect::<Vec<_>>()}))
    }

    fn set_samples(&mut self, table: &Value) -> Result<(), Fault> {
        self.call("set_samples", table.clone())
    }

    fn finish(&mut self, source: &Source, ending: Ending) -> Result<(), Fault> {
        let totals: Value = source.totals().into_iter().flat_map(|(_, totals)| totals).collect();
        self.call("finish", json!({"totals": totals, "exit_code": u8::from(ending != Ending::Finished)}))
    }
}
