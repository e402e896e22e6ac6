//! Where tools run: in the user's Python, or in a Rust program's environments.

use std::rc::Rc;

use chat_data::ToolCall;
use serde::Deserialize;
use serde_json::{Value, json};

use super::environment::{Environment, EnvironmentFactory};
use crate::bridge::{POLL, Ticket};
use crate::methods::episode::{Episode, all_columns};
use crate::methods::user_code::UserCode;
use crate::{Error, Result};

pub(super) enum World<'a> {
    Python(Rc<UserCode>),
    Rust { factory: EnvironmentFactory<'a>, environments: Vec<Box<dyn Environment + 'a>> },
}

/// What a call gave.
#[derive(Deserialize)]
pub(super) struct Output {
    pub text: String,
    pub failed: bool,
}

impl Output {
    /// As Python prints TRL's record of an exception.
    pub fn failure(cause: &str) -> Self {
        let escaped = cause.replace('\\', "\\\\").replace('\n', "\\n");
        let quoted = match escaped.contains('\'') && !escaped.contains('"') {
            true => format!("\"{escaped}\""),
            false => format!("'{}'", escaped.replace('\'', "\\'")),
        };
        Self { text: format!("{{'error': {quoted}}}"), failed: true }
    }
}

pub(super) enum Call {
    Running(Ticket),
    Done(Output),
}

fn failed(cause: String) -> Error {
    Error::Environment { cause: cause.into() }
}

impl<'a> World<'a> {
    pub fn of_factory(mut factory: EnvironmentFactory<'a>) -> Self {
        Self::Rust { environments: vec![factory()], factory }
    }

    /// As chat templates take them.
    pub fn tools(&self) -> Vec<Value> {
        let as_tool = |tool: Value| match tool.get("function") {
            Some(_) => tool,
            None => json!({"type": "function", "function": tool}),
        };
        match self {
            Self::Python(code) => code.loaded.tools.clone(),
            Self::Rust { environments, .. } => environments[0].tools().into_iter().map(as_tool).collect(),
        }
    }

    /// Gives each of a rollout's `episodes` a fresh environment. Returns what each adds to its prompt.
    pub fn reset(&mut self, episodes: &[Episode], seeds: &[u64]) -> Result<Vec<Option<String>>> {
        let row = |episode: &Episode| {
            let mut row = all_columns(&episode.row);
            row.insert("prompt".into(), episode.prompt_value());
            row
        };
        match self {
            Self::Python(code) if code.options.environment.is_none() => Ok(vec![None; episodes.len()]),
            Self::Python(code) => {
                let send = |(episode, seed): (&Episode, &u64)| {
                    let arguments = json!({"episode": episode.number, "row": row(episode), "seed": seed});
                    code.bridge().send("temper_tools.reset", arguments)
                };
                let wait = |ticket| loop {
                    match code.poll(ticket).map_err(failed)? {
                        Some(observation) => return Ok(observation),
                        None => std::thread::sleep(POLL),
                    }
                };
                let tickets: Vec<_> = episodes.iter().zip(seeds).map(send).collect();
                tickets.into_iter().map(wait).collect()
            }
            Self::Rust { factory, environments } => {
                environments.resize_with(environments.len().max(episodes.len()), factory);
                let all = environments.iter_mut().zip(episodes).zip(seeds);
                let observations = all.map(|((own, episode), seed)| own.reset(&row(episode), *seed));
                observations.collect::<Result<_, _>>().map_err(|cause| Error::Environment { cause })
            }
        }
    }

    pub fn start(&mut self, episode: usize, call: &ToolCall) -> Call {
        match self {
            Self::Python(code) => {
                let arguments = json!({
                    "episode": episode,
                    "name": call.name,
                    "arguments": call.arguments,
                    "seconds": code.options.tool_timeout,
                    // One more shows that it was too long.
                    "characters": code.options.max_tool_output.saturating_add(1),
                });
                Call::Running(code.bridge().send("temper_tools.call", arguments))
            }
            Self::Rust { environments, .. } => Call::Done(match environments[episode].call(call) {
                Ok(text) => Output { text, failed: false },
                Err(cause) => Output::failure(&cause.to_string()),
            }),
        }
    }

    /// Whether `call` is done by now.
    pub fn poll(&self, call: &mut Call) -> Result<bool> {
        if let (Self::Python(code), Call::Running(ticket)) = (self, &*call)
            && let Some(output) = code.poll(*ticket).map_err(failed)?
        {
            *call = Call::Done(output);
        }
        Ok(matches!(call, Call::Done(_)))
    }

    /// That of Python's environments is among its reward functions.
    pub fn reward(&mut self, episode: usize) -> Option<f64> {
        match self {
            Self::Python(_) => None,
            Self::Rust { environments, .. } => environments[episode].reward(),
        }
    }
}
