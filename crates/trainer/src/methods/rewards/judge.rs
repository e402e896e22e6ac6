//! A model at an OpenAI-compatible endpoint, as a reward.

use std::collections::VecDeque;
use std::time::Duration;

use objectives::rewards::{RewardError, reference};
use serde_json::Value;
use synth::{Case, Endpoint, Judge, Role};

use super::remote::{Remote, RunState, Verdict};
use crate::methods::episode::Episode;
use crate::{Error, Event, Events, GrpoOptions, Result};

pub(super) struct JudgeReward {
    options: GrpoOptions,
    model: Option<String>,
    judge: Judge,
    /// Whether the user has yet to hear that the key crosses a network in the clear.
    exposes_key: bool,
    /// The size of each group that has had no verdict.
    sizes: VecDeque<usize>,
}

impl JudgeReward {
    pub fn start(options: &GrpoOptions, model: Option<String>) -> Result<Self> {
        let address = options.judge_url.as_ref().ok_or_else(|| {
            Error::option("judge-url", "a judge needs the base URL of an OpenAI-compatible API")
        })?;
        let endpoint =
            Endpoint::in_role(Role::JUDGE, address, Duration::from_secs_f64(options.reward_timeout))?
                .with_key_from(options.judge_key_env.as_deref())?;
        let exposes_key = endpoint.exposes_key();
        let endpoint = model.iter().fold(endpoint, Endpoint::with_model);
        let judge = Judge::start(endpoint, options.judge_rubric.clone(), options.judge_concurrency);
        Ok(Self { options: options.clone(), model, judge, exposes_key, sizes: VecDeque::new() })
    }
}

/// Turns as a person would read them, or a plain text as it is.
fn transcript(value: &Value) -> String {
    let line = |turn: &Value| {
        let (role, content) = (turn["role"].as_str().unwrap_or_default(), turn["content"].as_str());
        let calls = turn["tool_calls"].as_array().into_iter().flatten();
        let calls: String = calls.map(|call| format!("\n(calls {})", call["function"])).collect();
        format!("{role}: {}{calls}", content.unwrap_or_default())
    };
    match value {
        Value::Array(turns) => turns.iter().map(line).collect::<Vec<_>>().join("\n\n"),
        text => text.as_str().unwrap_or_default().into(),
    }
}

impl Remote for JudgeReward {
    fn begin(&mut self) -> Result<(), RewardError> {
        if !self.sizes.is_empty() {
            *self = Self::start(&self.options, self.model.clone())?;
        }
        Ok(())
    }

    fn submit(&mut self, group: &[Episode], _: RunState) {
        for one in group {
            let response = if one.written.turns.is_empty() {
                one.written.text.clone()
            } else {
                transcript(&one.completion_value())
            };
            let mut case = Case::new(transcript(&one.prompt_value()), response);
            case.reference = reference(&one.row.columns).ok().map(String::from);
            self.judge.submit(case);
        }
        self.sizes.push_back(group.len());
    }

    fn poll(&mut self, events: Events<'_>) -> Result<Option<Verdict>, RewardError> {
        if std::mem::take(&mut self.exposes_key) {
            events(Event::Warning(
                "the judge's API key is sent unencrypted; use https if the server has it".into(),
            ));
        }
        let scores = self.judge.take(self.sizes[0], |event| match event {
            synth::Event::Warning(text) => events(Event::Warning(format!("judge: {text}"))),
            synth::Event::Notice(text) => events(Event::Notice(format!("judge: {text}"))),
            _ => {}
        })?;
        self.sizes.drain(..usize::from(scores.is_some()));
        Ok(scores.map(Verdict::of))
    }
}
