//! temper and the Python peer behind one interface, since they take the same command line.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process;
use crate::python::Python;

/// Command-line options, built up and shared between runs.
#[derive(Clone, Default)]
pub struct Options {
    words: Vec<OsString>,
    folder: Option<PathBuf>,
    environment: Vec<(&'static str, OsString)>,
}

impl Options {
    /// Options whose relative paths start from `folder`.
    pub fn within(folder: &Path, words: &[String]) -> Self {
        Self {
            words: words.iter().map(OsString::from).collect(),
            folder: Some(folder.to_owned()),
            ..Self::default()
        }
    }

    /// Adds the words of `line`.
    pub fn and(&self, line: &str) -> Self {
        let mut options = self.clone();
        options.words.extend(line.split_whitespace().map(OsString::from));
        options
    }

    /// Adds the words of `other`.
    pub fn then(&self, other: &Self) -> Self {
        Self { words: [&self.words[..], &other.words].concat(), ..self.clone() }
    }

    /// Sets a variable of the program's environment.
    pub fn env(&self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut options = self.clone();
        options.environment.push((name, value.as_ref().to_owned()));
        options
    }

    /// Leaves out an option and its one value.
    pub fn without(&self, name: &str) -> Self {
        let mut options = self.clone();
        if let Some(index) = options.words.iter().position(|word| word == name) {
            options.words.drain(index..index + 2);
        }
        options
    }

    /// Gives `command` the words, the folder and the environment.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.folder.iter().for_each(|folder| _ = command.current_dir(folder));
        command.args(&self.words).envs(self.environment.clone())
    }

    /// Adds an option whose value may hold spaces.
    pub fn with(&self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut options = self.and(name);
        options.words.push(value.as_ref().to_owned());
        options
    }
}

/// A line of `metrics.jsonl`.
#[derive(Debug, Default, Deserialize)]
pub struct Step {
    pub step: usize,
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
    /// All tokens so far, supervised or not. TRL writes it as a float, and its ORPO and GKD not at all.
    #[serde(default)]
    pub num_tokens: f64,
    pub elapsed_s: f64,
    pub memory_bytes: Option<u64>,
}

pub struct Training {
    pub steps: Vec<Step>,
    pub adapter: PathBuf,
    pub stderr: String,
    pub peak_bytes: Option<u64>,
    /// Of the whole command.
    pub seconds: f64,
}

/// What `eval --json` prints.
#[derive(Deserialize)]
pub struct Evaluation {
    pub loss: f64,
    pub num_tokens: u64,
}

pub enum Program<'a> {
    Temper(&'a Path),
    Peer(&'a Python),
}

impl Program<'_> {
    /// Trains in the new folder `out`, and fails unless exactly `steps` steps were logged.
    pub fn train(&self, options: &Options, out: &Path, steps: usize) -> Result<Training> {
        let finished = self.run("train", &options.with("--output-dir", out))?;
        let path = out.join("metrics.jsonl");
        let logged =
            fs::read_to_string(&path).map_err(Into::into).and_then(|text| parse_metrics(&text, steps));
        let steps = logged.with_context(|| format!("reading {}", path.display()))?;
        Ok(Training {
            steps,
            adapter: out.join("adapter"),
            stderr: finished.stderr,
            peak_bytes: finished.peak_bytes,
            seconds: finished.seconds,
        })
    }

    pub fn eval(&self, options: &Options) -> Result<Evaluation> {
        self.run("eval", &options.and("--json"))?.json()
    }

    pub fn run(&self, subcommand: &str, options: &Options) -> Result<process::Finished> {
        let (name, mut command) = match self {
            Self::Temper(path) => ("temper", Command::new(path)),
            Self::Peer(python) => ("peer.py", python.script("peer.py")),
        };
        eprintln!("running {name} {subcommand}");
        process::run(options.apply(command.arg(subcommand)))
    }
}

fn parse_metrics(text: &str, count: usize) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for line in text.lines() {
        let value: serde_json::Value = serde_json::from_str(line).with_context(|| line.to_owned())?;
        // Evaluation lines have no `loss`.
        if value.get("loss").is_some() {
            steps.push(Step::deserialize(value).with_context(|| line.to_owned())?);
        }
    }
    let numbers: Vec<_> = steps.iter().map(|step| step.step).collect();
    ensure!(numbers.iter().copied().eq(1..=count), "expected steps 1 to {count}, found {numbers:?}");
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_must_hold_every_step_with_a_number_for_a_loss() {
        let step = r#"{"step":1,"loss":2.5,"grad_norm":1,"learning_rate":0,"num_tokens":9,"elapsed_s":1}"#;
        let text = format!("{step}\n{{\"step\":1,\"eval_loss\":2.0}}\n");
        assert_eq!(parse_metrics(&text, 1).unwrap()[0].loss, 2.5);
        assert!(parse_metrics(&text, 2).is_err());
        assert!(parse_metrics(&text.replace("2.5", "null"), 1).is_err());
    }
}
