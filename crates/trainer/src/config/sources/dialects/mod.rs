//! What the keys of other tools' recipes mean. Each tool has a table, in a file of its own.

mod axolotl;
mod llama_factory;
mod reading;
mod transformers;
mod trl;

use serde_json::{Map, Value};

use reading::word;
pub(super) use reading::{Fault, Reading, Setting, Strength, boolean};

use super::normalised;

/// What one key asks for.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// One of temper's options, under another name.
    Is(&'static str),
    /// A boolean that stands for a choice: the option, and its values when on and when off.
    Switch(&'static str, &'static str, Option<&'static str>),
    /// Something that changes no result.
    Idle,
    /// The same, for a boolean, which as a flag needs no value.
    IdleSwitch,
    /// What temper does anyway if it has one of these values, and otherwise something that it lacks.
    Only(&'static str, &'static str),
    /// Something that temper lacks, unless it is off or empty.
    Lacks(&'static str),
    /// Something that takes more than a table to say.
    With(fn(&mut Reading, &Value)),
}

/// Each rule with its keys, between spaces. A `*` at the end of a key stands for any ending.
type Table = &'static [(&'static str, Rule)];

/// Whether a recipe has a key.
type HasKey<'a> = &'a dyn Fn(&str) -> bool;

/// One tool's way of writing a recipe.
pub(super) struct Dialect {
    pub name: &'static str,
    /// Whether a YAML file with these keys is the tool's.
    is_used_by: fn(HasKey) -> bool,
    /// It goes before the tables that all dialects share.
    table: Table,
    /// The tool's defaults, where temper's are others, as `option=value` between spaces.
    defaults: &'static str,
    /// Sees to what depends on several keys, or on the absence of one.
    finish: fn(&mut Reading),
}

/// transformers' and TRL's names, which the other tools pass on, and which temper takes from any source.
const SHARED: [Table; 2] = [transformers::TABLE, trl::TABLE];
const DIALECTS: [&Dialect; 3] = [&axolotl::DIALECT, &llama_factory::DIALECT, &trl::DIALECT];

impl Dialect {
    pub fn of(fields: &Map<String, Value>) -> Option<&'static Self> {
        DIALECTS.into_iter().find(|dialect| (dialect.is_used_by)(&|key| fields.contains_key(key)))
    }
}

fn look_up(table: Table, key: &str) -> Option<Rule> {
    let matches = |name: &str| name.strip_suffix('*').map_or(name == key, |start| key.starts_with(start));
    table.iter().find(|(names, _)| names.split_whitespace().any(matches)).map(|(_, rule)| *rule)
}

/// The rule for `key`, however it is spelt.
pub(super) fn rule(dialect: Option<&Dialect>, key: &str) -> Option<Rule> {
    let key = normalised(key).replace('-', "_");
    dialect.map(|dialect| dialect.table).into_iter().chain(SHARED).find_map(|table| look_up(table, &key))
}

/// The option that `key` names in some other tool.
pub(super) fn elsewhere(key: &str) -> Option<&'static str> {
    DIALECTS.into_iter().find_map(|dialect| match rule(Some(dialect), key)? {
        Rule::Is(option) => Some(option),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::super::{command, flag};
    use super::*;

    #[test]
    fn every_rule_leads_to_an_option_and_no_shared_rule_hides_one() {
        let command = command();
        for (_, rule) in DIALECTS.map(|dialect| dialect.table).into_iter().chain(SHARED).flatten() {
            if let Rule::Is(option) | Rule::Switch(option, ..) = rule {
                assert!(flag(&command, option).is_some(), "{option}");
            }
        }
        for option in command.get_arguments().filter_map(|arg| arg.get_long()) {
            assert!(matches!(rule(None, option), None | Some(Rule::With(_))), "{option}");
        }
    }
}
