//! A reward computed by a child process that lives as long as the run.
//!
//! For each group it gets one line, a JSON array of `{"prompt", "completion", "columns"}`, and
//! answers with one line, a JSON array of numbers and nulls.

use std::io;
use std::process::Command;
use std::time::Duration;

use objectives::rewards::RewardError;
use serde_json::{Value, json};

use super::remote::{Remote, RunState, Verdict};
use crate::bridge::{Fault, Process};
use crate::methods::episode::Episode;
use crate::{Error, Events, Result};

pub(super) struct CommandReward {
    words: Vec<String>,
    timeout: Duration,
    process: Process,
    /// The groups that have had no sound answer. After a fault there are some, and a retry starts it afresh.
    unanswered: usize,
}

fn start(words: &[String]) -> io::Result<Process> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Process::start(command)
}

fn excerpt(line: &str) -> String {
    format!("{:?}", line.trim().chars().take(120).collect::<String>())
}

impl CommandReward {
    /// `command` is split into words as a shell would split it, but no shell runs.
    pub fn start(command: &str, timeout: Duration) -> Result<Self> {
        let refuse = |cause: String| Error::option("reward-command", cause);
        let words = shlex::split(command).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| refuse("it is empty, or has an open quote".into()))?;
        let process =
            start(&words).map_err(|cause| refuse(format!("cannot start {:?}: {cause}", words[0])))?;
        Ok(Self { words, timeout, process, unanswered: 0 })
    }
}

impl Remote for CommandReward {
    fn begin(&mut self) -> Result<(), RewardError> {
        if std::mem::replace(&mut self.unanswered, 1) > 0 {
            self.process = start(&self.words)?;
        }
        if let Some(unasked) = self.process.poll(Duration::MAX)? {
            return Err(format!(
                "it printed {} unasked; print anything else to standard error",
                excerpt(&unasked)
            )
            .into());
        }
        self.unanswered = 0;
        Ok(())
    }

    fn submit(&mut self, group: &[Episode], _: RunState) {
        let describe = |one: &Episode| {
            let mut fields = json!({"prompt": one.prompt.text, "completion": one.written.text, "columns": one.row.columns});
            if !one.written.turns.is_empty() {
                fields["turns"] = json!(one.written.turns);
            }
            fields
        };
        self.unanswered += 1;
        self.process.send(&group.iter().map(describe).collect());
    }

    fn poll(&mut self, _: Events<'_>) -> Result<Option<Verdict>, RewardError> {
        let reply = self.process.poll(self.timeout).map_err(|fault| match fault {
            Fault::Stalled(_) => format!("{fault}; flush after each line, or raise --reward-timeout"),
            _ => fault.to_string(),
        });
        let Some(reply) = reply? else { return Ok(None) };
        let number = |score: &Value| match score {
            Value::Null => Some(None),
            _ => score.as_f64().or(score.as_bool().map(f64::from)).map(Some),
        };
        let scores = serde_json::from_str::<Vec<Value>>(&reply)
            .ok()
            .and_then(|scores| scores.iter().map(number).collect());
        let scores = scores
            .ok_or_else(|| format!("its answer {} is not a JSON array of finite numbers", excerpt(&reply)))?;
        self.unanswered -= 1;
        Ok(Some(Verdict::of(scores)))
    }
}
