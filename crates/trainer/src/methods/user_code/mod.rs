//! A run's reward functions, tools and environment, loaded in one Python so that they can share their state.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::bridge::{Bridge, Fault, START_TIME, Script, Ticket};
use crate::{Error, GrpoOptions, Result};

const SCRIPTS: [Script; 4] = [
    ("temper_sources", include_str!("temper_sources.py")),
    ("temper_schemas", include_str!("temper_schemas.py")),
    ("temper_tools", include_str!("temper_tools.py")),
    ("temper_rewards", include_str!("temper_rewards.py")),
];

/// A reward function that has been loaded.
#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Function {
    pub index: usize,
    pub name: String,
    /// Its parameters that have no default.
    pub needs: Vec<String>,
}

/// What the options turned out to name.
#[derive(Default, PartialEq)]
pub(super) struct Loaded {
    pub rewards: Vec<Function>,
    /// The environment's `get_reward`, if it has that.
    pub environment_rewards: Vec<Function>,
    /// The tools' schemas, and then those of the environment's methods.
    pub tools: Vec<Value>,
}

pub(super) struct UserCode {
    pub options: GrpoOptions,
    pub loaded: Loaded,
    bridge: RefCell<Bridge>,
}

fn load(options: &GrpoOptions) -> Result<(Bridge, Loaded)> {
    let mut bridge = Bridge::start(options.python.as_deref(), &SCRIPTS)?;
    let patience = START_TIME.max(Duration::from_secs_f64(options.reward_timeout));
    let refuse = |option| move |cause: Fault| Error::option(option, cause.to_string());
    let mut loaded = Loaded {
        rewards: (bridge.call("temper_rewards.load", json!({"sources": options.reward_funcs}), patience))
            .map_err(refuse("reward-funcs"))?,
        tools: (bridge.call("temper_tools.load", json!({"sources": options.tools}), patience))
            .map_err(refuse("tools"))?,
        environment_rewards: Vec::new(),
    };
    if let Some(source) = &options.environment {
        let methods =
            bridge.call::<Vec<_>>("temper_tools.load_environment", json!({"source": source}), patience);
        loaded.tools.extend(methods.map_err(refuse("environment"))?);
        loaded.environment_rewards = bridge
            .call("temper_rewards.load_environment", json!({}), patience)
            .map_err(refuse("environment"))?;
    }
    Ok((bridge, loaded))
}

impl UserCode {
    /// Starts Python only if `options` name something in it.
    pub fn start(options: &GrpoOptions) -> Result<Option<Rc<Self>>> {
        if !options.needs_python() {
            return Ok(None);
        }
        let (bridge, loaded) = load(options)?;
        Ok(Some(Rc::new(Self { options: options.clone(), loaded, bridge: bridge.into() })))
    }

    /// Starts afresh if the last rollout was broken off.
    pub fn recover(&self) -> Result<()> {
        if !self.bridge().is_settled() {
            let (bridge, loaded) = load(&self.options)?;
            if loaded != self.loaded {
                return Err(Error::Setting(
                    "the run's Python files have changed under it; start it again".into(),
                ));
            }
            *self.bridge() = bridge;
        }
        Ok(())
    }

    pub fn bridge(&self) -> RefMut<'_, Bridge> {
        self.bridge.borrow_mut()
    }

    /// What a call returned, if it has.
    pub fn poll<T: DeserializeOwned>(&self, ticket: Ticket) -> Result<Option<T>, String> {
        // A reward may have to wait its turn behind a tool.
        let for_tools = if self.loaded.tools.is_empty() { 0.0 } else { self.options.tool_timeout };
        let patience = Duration::from_secs_f64(self.options.reward_timeout + for_tools);
        self.bridge().poll(ticket, patience).map_err(|fault| match fault {
            Fault::Stalled(_) => format!("{fault}; raise --reward-timeout if it needs longer"),
            _ => fault.to_string(),
        })
    }
}
