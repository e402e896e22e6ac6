//! A reward function that was written for TRL.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use chat_data::{Dataset, Example};
use objectives::rewards::{REFERENCE_COLUMNS, RewardError, reference};
use serde_json::{Map, Value, json};

use super::remote::{Remote, RunState, Verdict};
use crate::Events;
use crate::bridge::Ticket;
use crate::methods::episode::{Episode, all_columns};
use crate::methods::user_code::{Function, UserCode};

/// The arguments that are no columns.
const GIVEN: [&str; 6] =
    ["prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"];

pub(super) struct FunctionReward {
    code: Rc<UserCode>,
    function: Function,
    /// Those of any row. As in a `datasets` table, a row that lacks one has `None` there.
    columns: RefCell<BTreeSet<String>>,
    tickets: VecDeque<Ticket>,
}

impl FunctionReward {
    pub fn new(code: &Rc<UserCode>, function: &Function) -> Self {
        let (code, function) = (Rc::clone(code), function.clone());
        Self { code, function, columns: RefCell::default(), tickets: VecDeque::new() }
    }

    /// The arguments that it needs, and that no column has the name of.
    fn lacking(&self) -> impl Iterator<Item = &str> {
        let has_environment = self.code.options.environment.is_some();
        self.function.needs.iter().map(String::as_str).filter(move |name| {
            !(GIVEN.contains(name)
                || *name == "environments" && has_environment
                || self.columns.borrow().contains(*name))
        })
    }
}

impl Remote for FunctionReward {
    fn survey(&self, dataset: &Dataset) {
        let names = dataset.examples().flat_map(|row| all_columns(&row).into_iter().map(|(name, _)| name));
        self.columns
            .borrow_mut()
            .extend(names.filter(|name| !["prompt", "completion"].contains(&name.as_str())));
    }

    fn check_row(&self, row: &Example) -> Result<(), RewardError> {
        self.lacking().try_for_each(|name| match REFERENCE_COLUMNS.contains(&name) {
            true => reference(&row.columns).map(drop),
            false if ["prompt", "completion"].contains(&name) => {
                Err(format!("it takes `{name}`, and gets a list of them as `{name}s`; rename that parameter")
                    .into())
            }
            false => Err(format!(
                "it takes `{name}`, and the columns are {:?}; name its parameter as one of them",
                self.columns.borrow()
            )
            .into()),
        })
    }

    fn begin(&mut self) -> Result<(), RewardError> {
        self.tickets.clear();
        Ok(())
    }

    fn submit(&mut self, group: &[Episode], state: RunState) {
        let (row, mut arguments) = (&group[0].row, Map::new());
        let (cells, repeated) = (all_columns(row), |value: Value| Value::from(vec![value; group.len()]));
        for name in self.columns.borrow().iter() {
            arguments.insert(name.clone(), repeated(cells.get(name).cloned().unwrap_or_default()));
        }
        // It has its own name for the reference.
        for name in self.lacking() {
            arguments.insert(name.into(), repeated(json!(reference(&row.columns).ok())));
        }
        arguments.insert("prompts".into(), group.iter().map(Episode::prompt_value).collect());
        arguments.insert("completions".into(), group.iter().map(Episode::completion_value).collect());
        arguments
            .insert("completion_ids".into(), group.iter().map(|one| json!(one.written.tokens)).collect());
        let episodes: Vec<_> = group.iter().map(|one| one.number).collect();
        let request = json!({"index": self.function.index, "arguments": arguments, "state": state, "episodes": episodes});
        self.tickets.push_back(self.code.bridge().send("temper_rewards.score", request));
    }

    fn poll(&mut self, _: Events<'_>) -> Result<Option<Verdict>, RewardError> {
        let verdict = self.code.poll::<Verdict>(self.tickets[0])?;
        self.tickets.drain(..usize::from(verdict.is_some()));
        Ok(verdict)
    }
}
