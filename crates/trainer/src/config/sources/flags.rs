//! Flags as users of the Python stack type them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::{Arg, Command};

use super::commands::{adapter_of, from_home};
use super::dialects::{self, Reading, Rule, Strength, boolean};
use super::{all_together, flag, idle_notice, is_config_file};
use crate::{Event, Result};

/// Lets a flag be spelt with underscores, its value be negative, its boolean be `True` or `1`, its path start
/// with `~`, and its adapter be a run's folder.
pub fn lenient(arg: Arg) -> Arg {
    let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let spellings: Vec<String> =
        names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
    if !arg.get_action().takes_values() {
        return arg.aliases(spellings);
    }
    let arg = arg.aliases(spellings).allow_negative_numbers(true).ignore_case(true);
    let path = PathBufValueParser::new().map(from_home);
    if is_boolean(&arg) {
        arg.value_parser(BoolishValueParser::new()).hide_possible_values(true)
    } else if matches!(arg.get_long(), Some("adapter" | "teacher-adapter")) {
        arg.value_parser(path.map(|folder: PathBuf| adapter_of(&folder).unwrap_or(folder)))
    } else if arg.get_value_parser().type_id() == clap::value_parser!(PathBuf).type_id() {
        arg.value_parser(path)
    } else {
        arg
    }
}

fn is_boolean(arg: &Arg) -> bool {
    arg.get_action().takes_values() && arg.get_value_parser().type_id() == clap::value_parser!(bool).type_id()
}

/// Rewrites the Python stack's flags, such as `--no_4bit` and `--max_seq_len`, as those of `command`. A boolean
/// flag keeps the word after it only if that is a boolean.
pub fn respell_flags(
    command: &Command,
    words: impl IntoIterator<Item = OsString>,
    mut on_event: impl FnMut(Event),
) -> Result<Vec<OsString>> {
    let (mut words, mut respelt) = (words.into_iter().peekable(), Vec::<OsString>::new());
    let (mut idle, mut faults) = (Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        if word == "--" {
            respelt.extend([word].into_iter().chain(words));
            break;
        }
        let typed = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (typed, attached) =
            typed.split_once('=').map_or((typed, None), |(name, value)| (name, Some(value)));
        let is_truth = |next: &OsString| BoolishValueParser::new().parse_ref(command, None, next).is_ok();
        let own = flag(command, typed);
        // A tracker that temper lacks is no more a fault here than in a file.
        let rule =
            dialects::rule(None, typed).filter(|_| own.is_none_or(|arg| arg.get_long() == Some("report-to")));
        let value = match rule {
            None if own.is_some_and(is_boolean)
                && attached.is_none()
                && !words.peek().is_some_and(is_truth) =>
            {
                respelt.push(format!("--{typed}=true").into());
                continue;
            }
            None => {
                respelt.push(word);
                continue;
            }
            // Its values follow as they are.
            Some(Rule::Is(option)) => {
                respelt.push(
                    attached.map_or(format!("--{option}"), |value| format!("--{option}={value}")).into(),
                );
                continue;
            }
            Some(_) if attached.is_some() => attached.into_iter().map(OsString::from).collect(),
            Some(Rule::Switch(..) | Rule::IdleSwitch) => {
                Vec::from_iter(words.next_if(|next| next.to_str().and_then(boolean).is_some()))
            }
            Some(Rule::Idle) => {
                Vec::from_iter(words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")))
            }
            Some(_) => {
                let is_value = |next: &OsString| {
                    !next.as_encoded_bytes().starts_with(b"--") && !is_config_file(Path::new(next))
                };
                std::iter::from_fn(|| words.next_if(is_value)).collect()
            }
        };
        let value = match &value[..] {
            [] => true.into(),
            [only] => only.to_string_lossy().into(),
            several => several.iter().map(|word| word.to_string_lossy()).collect(),
        };
        let reading = Reading::of_entries([(format!("--{typed}"), value)]);
        for setting in reading.settings {
            let name = format!("--{}", setting.option);
            let is_chosen = respelt.iter().any(|word| word.as_encoded_bytes().starts_with(name.as_bytes()));
            if setting.strength == Strength::Given || !is_chosen {
                respelt.extend(setting.values.iter().map(|value| format!("{name}={value}").into()));
            }
        }
        reading.warnings.into_iter().for_each(|warning| on_event(Event::Warning(warning)));
        faults.extend(reading.faults.into_iter().map(|fault| fault.message));
        idle.extend(reading.idle);
    }
    idle_notice(&idle).into_iter().for_each(|notice| on_event(Event::Notice(notice)));
    all_together(&faults).map(|()| respelt)
}
