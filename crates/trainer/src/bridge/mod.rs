//! The one way to the user's Python: a child process that speaks JSON lines.
//!
//! A request is `{"id", "call": "MODULE.FUNCTION", "arguments"}`, and its reply `{"id", "result"}` or
//! `{"id", "error"}`. The modules are scripts that the program carries, and need only the standard library.

mod process;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) use process::{Fault, Process};

use crate::{Error, Result};

/// The pause between two looks for a reply, when there is nothing else to do.
pub(crate) const POLL: Duration = Duration::from_millis(1);
/// The least time that a child has to start, and to import what it needs.
pub(crate) const START_TIME: Duration = Duration::from_secs(300);
/// Runs its last argument. No file in the working folder may stand in for a module of the standard library.
const BOOTSTRAP: &str =
    "import sys; sys.path[:] = filter(None, sys.path); exec(compile(sys.argv.pop(), '<temper>', 'exec'))";

/// A module's name and its source.
pub(crate) type Script = (&'static str, &'static str);

/// Stands for a request until its reply is taken.
pub(crate) type Ticket = u64;

#[derive(Deserialize)]
struct Reply {
    id: Ticket,
    #[serde(default)]
    result: Value,
    error: Option<String>,
}

pub(crate) struct Bridge {
    process: Process,
    last: Ticket,
    /// Each request whose reply has not been taken, and that reply once it has come.
    open: HashMap<Ticket, Option<Reply>>,
}

impl Bridge {
    /// Starts `python`, or else the one on the `PATH`, with `scripts`. Each may import those before it.
    pub fn start(python: Option<&Path>, scripts: &[Script]) -> Result<Self> {
        let start = |program: &Path| {
            let mut command = Command::new(program);
            command.args(["-c", BOOTSTRAP, include_str!("bridge.py")]);
            Process::start(command)
        };
        let program = python.unwrap_or(Path::new("python3"));
        let process = start(program).or_else(|cause| match python {
            None if cause.kind() == ErrorKind::NotFound => start(Path::new("python")),
            _ => Err(cause),
        });
        let refuse = |cause: Fault| {
            let cause = format!("cannot start {}: {cause}; name a Python of 3.9 or later", program.display());
            Error::option("python", cause)
        };
        let process = process.map_err(|cause| refuse(cause.into()))?;
        let mut bridge = Self { process, last: 0, open: HashMap::new() };
        for (name, source) in scripts {
            let arguments = json!({"name": name, "source": source});
            bridge.call::<()>("__main__.install", arguments, START_TIME).map_err(refuse)?;
        }
        Ok(bridge)
    }

    /// Asks for a call, and does not wait. Plain functions run in turn, and coroutines side by side.
    pub fn send(&mut self, function: &str, arguments: Value) -> Ticket {
        self.last += 1;
        self.open.insert(self.last, None);
        self.process.send(&json!({"id": self.last, "call": function, "arguments": arguments}));
        self.last
    }

    /// What a call returned, if it has. It is a fault if no call at all returns for as long as `patience`.
    pub fn poll<T: DeserializeOwned>(
        &mut self,
        ticket: Ticket,
        patience: Duration,
    ) -> Result<Option<T>, Fault> {
        loop {
            if let Some(Reply { result, error, .. }) = self.open.get_mut(&ticket).and_then(Option::take) {
                error.map_or(Ok(()), |traceback| Err(Fault::Raised(traceback)))?;
                let result = serde_json::from_value(result).map_err(io::Error::other)?;
                self.open.remove(&ticket);
                return Ok(Some(result));
            }
            let Some(line) = self.process.poll(patience)? else { return Ok(None) };
            // Anything else was printed while Python started.
            if let Ok(reply) = serde_json::from_str::<Reply>(&line) {
                self.open.entry(reply.id).and_modify(|place| *place = Some(reply));
            }
        }
    }

    /// Makes a call, and waits for it.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        function: &str,
        arguments: Value,
        patience: Duration,
    ) -> Result<T, Fault> {
        let ticket = self.send(function, arguments);
        loop {
            match self.poll(ticket, patience)? {
                Some(result) => return Ok(result),
                None => std::thread::sleep(POLL),
            }
        }
    }

    /// Whether every call has returned and been taken. One that failed never has.
    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
    }
}
