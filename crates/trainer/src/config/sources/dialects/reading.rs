//! One source's keys, on their way to temper's options.

use serde_json::{Map, Value};

use super::super::normalised;
use super::{Dialect, Rule, rule};

/// Of two settings of one option in one source, the stronger counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::config::sources) enum Strength {
    /// A tool's default, which gives way to every other source too.
    Default,
    /// The same, but it counts only once another source has replaced the recipe's data.
    ForOtherData,
    /// What a switch implies by being off.
    Off,
    /// What a key suggests, as the weights' type suggests that of the activations.
    Implied,
    Given,
}

pub(in crate::config::sources) struct Setting {
    /// As the source spells it.
    pub key: String,
    /// As a flag spells it, though temper may have no such option.
    pub option: String,
    pub values: Vec<String>,
    pub strength: Strength,
}

#[derive(Debug, Clone)]
pub(in crate::config::sources) struct Fault {
    pub message: String,
    /// A later source that sets this option mends it.
    pub option: Option<String>,
    /// Whether it is only that temper has no use for the key.
    pub is_lack: bool,
}

#[derive(Default)]
pub(in crate::config::sources) struct Reading {
    dialect: Option<&'static Dialect>,
    /// The whole recipe, for rules that depend on other keys.
    fields: Map<String, Value>,
    /// The key being read.
    pub key: String,
    pub settings: Vec<Setting>,
    pub faults: Vec<Fault>,
    /// The keys that change no result.
    pub idle: Vec<String>,
    /// Where temper does not do quite what the tool would.
    pub warnings: Vec<String>,
}

pub(in crate::config::sources) fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A value as a flag would have it. A table becomes JSON.
pub(in crate::config::sources) fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        // So that 1e3 will do for a count.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

/// A list's items, or a single value.
pub(super) fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        single => std::slice::from_ref(single),
    }
}

pub(super) fn words(value: &Value) -> Vec<String> {
    items(value).iter().map(word).collect()
}

pub(super) fn number(value: &Value) -> Option<f64> {
    word(value).parse().ok()
}

/// Whether it asks for anything.
pub(super) fn is_on(value: &Value) -> bool {
    let is_off =
        |word: &String| boolean(word) == Some(false) || ["", "none", "{}"].contains(&&*word.to_lowercase());
    !words(value).iter().all(is_off)
}

/// A table, which on a command line is JSON.
pub(super) fn table(value: &Value) -> Option<Map<String, Value>> {
    serde_json::from_str(&word(value)).ok()
}

impl Reading {
    /// Reads keys that are temper's, transformers' or TRL's.
    pub fn of_entries(entries: impl IntoIterator<Item = (String, Value)>) -> Self {
        let mut reading = Self::default();
        entries.into_iter().for_each(|(key, value)| reading.read(&key, &value));
        reading
    }

    pub fn of_recipe(dialect: &'static Dialect, fields: Map<String, Value>) -> Self {
        let mut reading = Self { dialect: Some(dialect), fields: fields.clone(), ..Self::default() };
        // These tools' recipes list many keys with no value.
        fields
            .iter()
            .filter(|(_, value)| !items(value).is_empty())
            .for_each(|(key, value)| reading.read(key, value));
        reading.key = format!("{}'s defaults", dialect.name);
        for (option, value) in dialect.defaults.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            reading.default_to(option, value);
        }
        (dialect.finish)(&mut reading);
        reading
    }

    pub(super) fn read(&mut self, key: &str, value: &Value) {
        self.read_as(key, key.strip_prefix("TEMPER_").unwrap_or(key), value);
    }

    /// Reads each key of a table as if it stood alone.
    pub(super) fn read_inside(&mut self, value: &Value) {
        let (outer, Some(fields)) = (self.key.clone(), table(value)) else {
            return self.refuse("it must be a table");
        };
        for (inner, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            self.read_as(&format!("{outer}.{inner}"), inner, value);
        }
    }

    fn read_as(&mut self, key: &str, name: &str, value: &Value) {
        self.key = key.into();
        match rule(self.dialect, name) {
            None => self.pass(&normalised(name), value),
            Some(Rule::Is(option)) => self.pass(option, value),
            Some(Rule::Switch(option, on, off)) => match (boolean(&word(value)), off) {
                (Some(true), _) => self.set(option, on),
                (Some(false), Some(off)) => self.push(option, vec![off.into()], Strength::Off),
                (Some(false), None) => {}
                (None, _) => self.refuse("it must be true or false"),
            },
            Some(Rule::Idle | Rule::IdleSwitch) => self.ignore(),
            Some(Rule::Only(accepted, lack)) => self.only(value, accepted, lack),
            Some(Rule::Lacks(lack)) if is_on(value) => self.lack(lack),
            Some(Rule::Lacks(_)) => {}
            Some(Rule::With(read)) => read(self, value),
        }
    }

    /// Another key's value, or null.
    pub(super) fn get(&self, key: &str) -> Value {
        self.fields.get(key).cloned().unwrap_or_default()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub(super) fn push(&mut self, option: &str, values: Vec<String>, strength: Strength) {
        self.settings.push(Setting { key: self.key.clone(), option: option.into(), values, strength });
    }

    pub(super) fn pass(&mut self, option: &str, value: &Value) {
        self.push(option, words(value), Strength::Given);
    }

    pub(super) fn set(&mut self, option: &str, value: impl ToString) {
        self.push(option, vec![value.to_string()], Strength::Given);
    }

    pub(super) fn imply(&mut self, option: &str, value: impl ToString) {
        self.push(option, vec![value.to_string()], Strength::Implied);
    }

    pub(super) fn default_to(&mut self, option: &str, value: impl ToString) {
        self.push(option, vec![value.to_string()], Strength::Default);
    }

    pub(super) fn ignore(&mut self) {
        self.idle.push(self.key.clone());
    }

    pub(super) fn warn(&mut self, difference: &str) {
        self.warnings.push(format!("`{}`: {difference}", self.key));
    }

    /// No message shows a value unless it is known to be no secret.
    pub(super) fn refuse(&mut self, cause: &str) {
        self.faults.push(Fault { message: format!("`{}`: {cause}", self.key), option: None, is_lack: false });
    }

    /// A fault that stands only until a later source sets `option`.
    pub(super) fn refuse_unless_set(&mut self, option: &str, cause: &str) {
        self.faults.push(Fault {
            message: format!("`{}`: {cause}", self.key),
            option: Some(option.into()),
            is_lack: false,
        });
    }

    pub(super) fn lack(&mut self, lack: &str) {
        let message = format!("`{}`: temper does not have {lack}", self.key);
        self.faults.push(Fault { message, option: None, is_lack: true });
    }

    pub(super) fn only(&mut self, value: &Value, accepted: &str, lack: &str) {
        let value = words(value).join(",");
        let is_same = |own: &str| {
            own.eq_ignore_ascii_case(&value) || boolean(own).is_some_and(|own| boolean(&value) == Some(own))
        };
        if !accepted.split(' ').any(is_same) {
            let first = accepted.split(' ').next().unwrap_or_default();
            self.lack(&format!("{lack}; it can only be {first}"));
        }
    }

    /// Sets `option` to a list of datasets, or refuses it with every fault of theirs.
    pub(super) fn set_datasets(
        &mut self,
        option: &str,
        sources: impl IntoIterator<Item = Result<Value, String>>,
    ) {
        let (mut found, mut faults) = (Vec::new(), Vec::new());
        for source in sources {
            match source {
                Ok(Value::Object(mut keys)) => {
                    keys.retain(|_, value| !value.is_null());
                    found.push(Value::Object(keys).to_string());
                }
                Ok(path) => found.push(word(&path)),
                Err(cause) if faults.contains(&cause) => {}
                Err(cause) => faults.push(cause),
            }
        }
        faults.iter().for_each(|cause| self.refuse_unless_set(option, cause));
        if faults.is_empty() && !found.is_empty() {
            self.push(option, found, Strength::Given);
        }
    }
}

/// Refuses the first key of a dataset's entry that asks for something and is not among the `known`.
pub(super) fn require_known(entry: &Value, known: &str) -> Result<(), String> {
    let keys = entry.as_object().ok_or("each dataset must be a table")?;
    let unknown =
        keys.iter().find(|(key, value)| is_on(value) && !known.split_whitespace().any(|name| name == *key));
    unknown.map_or(Ok(()), |(key, _)| Err(format!("temper does not have a dataset's `{key}`")))
}
