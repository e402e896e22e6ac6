//! The settings of the method that an adapter was trained by, which its evaluation takes too.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::{changed_options, has_judge};
use crate::event::Events;
use crate::text::flag;
use crate::{Event, MethodOptions};

/// These go together, since the weights are by position.
const REWARDS: [&str; 4] = ["reward", "reward-command", "reward-funcs", "reward-weights"];
/// These run a program or call a server, or tune one that does. They are neither stored nor taken.
const OUTSIDE: [&str; 12] = [
    "environment",
    "judge-concurrency",
    "judge-key-env",
    "judge-rubric",
    "judge-url",
    "max-tool-calling-iterations",
    "max-tool-output",
    "python",
    "reward-command",
    "reward-funcs",
    "tool-timeout",
    "tools",
];
/// These belong to a machine, or are kept with the rows' settings.
const LEFT_OUT: &[&str] = &[
    "teacher-model",
    "teacher-model-revision",
    "teacher-adapter",
    "cache-memory",
    "max-prompt-length",
    "reward-timeout",
];

/// Part of an adapter's record. That is uploaded, and may come from a stranger, so it holds no command.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ObjectiveSettings {
    method: String,
    /// Those that did not have their defaults, by their flags' names.
    options: Map<String, Value>,
    /// Whether a reward was worked out by another program.
    #[serde(default)]
    has_reward_command: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_tools: bool,
}

fn field(option: &str) -> String {
    option.replace('-', "_")
}

impl ObjectiveSettings {
    /// Those of `options` that the `method` of this name `uses`, if there are any.
    pub fn of_run(options: &MethodOptions, method: &str, uses: impl Fn(&str) -> bool) -> Option<Self> {
        let (mut names, fields) = (changed_options(options), json!(options));
        names.retain(|name| uses(name) && !LEFT_OUT.contains(&name.as_str()));
        let has = |wanted: &[&str]| names.iter().any(|name| wanted.contains(&name.as_str()));
        let has_reward_command =
            has(&["reward-command", "reward-funcs"]) || has(&["reward"]) && has_judge(&options.grpo.reward);
        let has_tools = has(&["tools", "environment"]);
        let kept = names.iter().filter(|name| {
            !(OUTSIDE.contains(&name.as_str()) || has_reward_command && REWARDS.contains(&name.as_str()))
        });
        let options = kept.map(|name| (name.clone(), fields[field(name)].clone())).collect();
        (!names.is_empty()).then(|| Self { method: method.into(), options, has_reward_command, has_tools })
    }

    /// `options` for `method`, with what is unset filled in. `is_given` knows those that were given their default.
    pub fn fill(
        &self,
        options: &MethodOptions,
        method: &str,
        is_given: impl Fn(&str) -> bool,
        events: Events<'_>,
    ) -> serde_json::Result<MethodOptions> {
        let (changed, mut fields, mut taken) = (changed_options(options), json!(options), Vec::new());
        if method != self.method {
            if !is_given("method") {
                let own = &self.method;
                events(Event::Notice(format!(
                    "this measures {method}; for the adapter's own method, add --method {own}"
                )));
            }
            return Ok(options.clone());
        }
        let is_set = |name: &str| is_given(name) || changed.iter().any(|other| other == name);
        let has_rewards = is_set("reward") || is_set("reward-command") || is_set("reward-funcs");
        for (name, value) in self.options.iter().map(|(name, value)| (name.as_str(), value)) {
            // Only the exact spelling of a flag, so that no other can stand for a command.
            let is_allowed =
                !OUTSIDE.contains(&name) && !name.contains('_') && fields.get(field(name)).is_some();
            if is_allowed && !is_set(name) && !(has_rewards && REWARDS.contains(&name)) {
                fields[field(name)] = value.clone();
                taken.push(flag(name, value));
            }
        }
        if !taken.is_empty() {
            events(Event::Notice(format!("the adapter's settings for {method}: {}", taken.join(" "))));
        }
        if self.has_reward_command && !has_rewards {
            let cause = "the adapter was trained with a program or a judge for a reward, which is never taken from its \
                         folder, so this is another reward; give the run's rewards again";
            events(Event::Warning(cause.into()));
        }
        if self.has_tools && !options.grpo.has_tools() {
            let cause = "the adapter was trained with tools, which are never taken from its folder; give --tools or \
                         --environment again";
            events(Event::Warning(cause.into()));
        }
        let mut filled: MethodOptions = serde_json::from_value(fields)?;
        // Its login is not serialised.
        filled.grpo.judge_url.clone_from(&options.grpo.judge_url);
        Ok(filled)
    }
}
