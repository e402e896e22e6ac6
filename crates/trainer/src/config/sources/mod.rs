//! A config from files, the environment and flags. Each source overrides those added before it.
//!
//! A value's text goes through its option's own parser, so all sources have the same names, values and checks.
//! A fault names the source, and the key as it was spelt there.

mod commands;
mod dialects;
mod dotenv;
mod environment;
mod files;
mod flags;
mod read;
mod suggestion;
pub(crate) mod yaml;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

pub use files::is_config_file;
pub use flags::{lenient, respell_flags};
pub use suggestion::suggestion;

use crate::event::Events;
use crate::{Error, Event, Result, TrainConfig};
use dialects::{Fault, Reading, Setting, Strength};
use files::Contents;

/// Values by each flag's long name.
type Values = BTreeMap<String, Vec<OsString>>;

/// Headings that say nothing about the keys under them.
const HEADINGS: &str = "adapter checkpoint checkpoints data dpo generation grpo logging lora model optimizer output \
                        peft run sampling schedule scheduler sft train trainer training";

/// A recipe's default for the first option does not count once one of the others is set.
const GIVES_WAY: [(&str, &[&str]); 5] = [
    ("eval-split", &["eval-dataset", "dataset-test-split"]),
    ("dataset-test-split", &["eval-dataset", "eval-split"]),
    ("lora-r", &["adapter"]),
    ("lora-alpha", &["adapter"]),
    ("lora-target-modules", &["adapter"]),
];

/// Settings gathered from several sources.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let file = folder.path().join("run.toml");
/// std::fs::write(&file, "learning_rate = 1e-4\n[lora]\nr = 8\n")?;
/// let config = trainer::Layers::default().file(&file, |_| {})?.set("lr", "3e-4")?.config()?;
/// assert_eq!((config.lora.lora_r, config.schedule.learning_rate), (Some(8), Some(3e-4)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct Layers {
    values: Values,
    /// Where each of those was set, as a message names the place. A flag has no entry.
    origins: BTreeMap<String, String>,
    /// Those of a recipe's tool. A name such as `dpo:learning-rate` holds for one method.
    defaults: Values,
    /// They join the defaults if a later source replaces the recipe's data.
    for_other_data: Values,
    /// They wait for [`config`](Self::config), so that all come together, and a later source can mend one.
    faults: Vec<Fault>,
    /// A command other than training, whose own options a file may set too.
    other: Option<Command>,
}

/// Who reads a source.
#[derive(Clone, Copy, PartialEq)]
enum Readers {
    OnlyTemper,
    /// So a key that temper has no use for is no fault.
    OthersToo,
}

fn command() -> Command {
    TrainConfig::augment_args(Command::new("temper")).mut_args(lenient).no_binary_name(true)
}

fn flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| {
        arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name))
    })
}

/// As a flag spells it.
fn normalised(key: &str) -> String {
    key.trim().trim_start_matches('-').to_lowercase().replace(['_', ' '], "-")
}

fn words<'a>(values: impl IntoIterator<Item = (&'a String, &'a Vec<OsString>)>) -> Vec<OsString> {
    let word =
        |name: &str, value: &OsString| OsString::from_iter([format!("--{name}=").into(), value.clone()]);
    values.into_iter().flat_map(|(name, values)| values.iter().map(move |value| word(name, value))).collect()
}

fn parse<'a>(
    values: impl IntoIterator<Item = (&'a String, &'a Vec<OsString>)>,
) -> Result<TrainConfig, String> {
    let matches = command().try_get_matches_from(words(values));
    matches.and_then(|matches| TrainConfig::from_arg_matches(&matches)).map_err(|error| {
        let message = error.to_string();
        let mut cause =
            message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned();
        // The caller knows the key.
        if let Some(flag) = error.get(ContextKind::InvalidArg) {
            cause =
                cause.replace(&format!(" for '{flag}'"), "").replace(&format!("the argument '{flag}'"), "it");
        }
        cause.split_whitespace().collect::<Vec<_>>().join(" ")
    })
}

/// One notice for all that changes no result.
fn idle_notice(names: &[String]) -> Option<String> {
    (!names.is_empty())
        .then(|| format!("these change no result, and have no effect here: {}", names.join(", ")))
}

fn all_together(faults: &[String]) -> Result<()> {
    const MOST_SHOWN: usize = 100;
    match faults {
        [] => Ok(()),
        [only] => Err(Error::Setting(only.clone())),
        _ => {
            let shown = faults[..faults.len().min(MOST_SHOWN)].join("\n  ");
            Err(Error::Setting(format!("the settings have {} faults:\n  {shown}", faults.len())))
        }
    }
}

impl Layers {
    /// Adds a TOML, YAML, JSON or `.env` file, known by its name. Paths in it start from the working folder.
    ///
    /// A YAML recipe of TRL, Axolotl or LLaMA-Factory is read as that tool reads it. The faults of a file's
    /// keys come from [`config`](Self::config), all in one error.
    pub fn file(self, path: impl AsRef<Path>, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let (path, command) = (path.as_ref(), command());
        let source = path.display().to_string();
        let (reading, readers) = match files::read(path, &|key| {
            self.option(&command, &normalised(key)).is_some()
        })? {
            Contents::Entries(entries) => (Reading::of_entries(entries), Readers::OnlyTemper),
            Contents::Variables(variables) => (environment::read(variables), Readers::OthersToo),
            Contents::Recipe(dialect, fields) => {
                let tool = dialect.name;
                on_event(Event::Notice(format!("{source}: read as {tool} reads it, with {tool}'s defaults")));
                (Reading::of_recipe(dialect, fields), Readers::OnlyTemper)
            }
        };
        Ok(self.add(reading, readers, &source, &mut on_event))
    }

    /// Adds the variables that start with `TEMPER_`, and those that fine-tuning scripts commonly
    /// read, such as `BASE_MODEL` and `LORA_R`.
    pub fn environment(self, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let reading = environment::read(environment::variables());
        Ok(self.add(reading, Readers::OthersToo, "the environment", &mut on_event))
    }

    /// Adds the flags of [`TrainConfig`] that were typed on a command line.
    pub fn flags(mut self, matches: &ArgMatches) -> Self {
        for arg in command().get_arguments() {
            let (id, name) = (arg.get_id().as_str(), arg.get_long().unwrap_or_default());
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                self.replace(name, matches.get_raw(id).into_iter().flatten().map(OsString::from).collect());
            }
        }
        self
    }

    /// Adds one setting, under any of its spellings.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        let reading = || Reading::of_entries([(key.to_owned(), value.into())]);
        let mut faults = Vec::new();
        let mut note = |event: Event| faults.push(event.to_string());
        let alone = Self::default().add(reading(), Readers::OnlyTemper, "the options", &mut note);
        faults.extend(alone.faults.into_iter().map(|fault| fault.message));
        all_together(&faults).map(|()| self.add(reading(), Readers::OnlyTemper, "the options", &mut |_| {}))
    }

    /// The defaults, with every source over them. The faults that `validate` finds come with the sources' own.
    pub(crate) fn checked_by(&self, validate: fn(&TrainConfig) -> Result<()>) -> Result<TrainConfig> {
        let (values, mut faults) =
            (self.merged(), Vec::from_iter(self.faults.iter().map(|fault| fault.message.clone())));
        let mut checked = values.clone();
        if self.faults.iter().any(|fault| fault.option.as_deref() == Some("reward")) {
            // Their count is wrong only because a reward was refused.
            checked.remove("reward-weights");
        }
        faults.extend(self.range_faults(checked, validate));
        // One value out of its range is left to the command, which may have no use for it.
        if faults.len() > 1 || !self.faults.is_empty() {
            all_together(&faults)?;
        }
        let mut config = parse(&values).map_err(Error::Setting)?;
        config.model.given = values.into_keys().collect();
        Ok(config)
    }

    /// What `validate` would say, one run after another. Each option that it refuses is left out.
    fn range_faults(&self, mut values: Values, validate: fn(&TrainConfig) -> Result<()>) -> Vec<String> {
        let next = || {
            let Error::Option { option, cause } = validate(&parse(&values).ok()?).err()? else { return None };
            let origin = self.origins.get(option).cloned().unwrap_or(format!("--{option}"));
            values.remove(option).map(|_| format!("{origin}: {cause}"))
        };
        std::iter::from_fn(next).collect()
    }

    fn merged(&self) -> Values {
        let mut all = self.values.clone();
        let method = all.get("method").or(self.defaults.get("method")).and_then(|words| words[0].to_str());
        let own = format!("{}:", method.unwrap_or("sft").to_lowercase());
        for (name, values) in &self.defaults {
            let name = name.strip_prefix(&own).unwrap_or(name);
            let rivals =
                GIVES_WAY.iter().find(|(option, _)| *option == name).map_or(&[][..], |(_, rivals)| rivals);
            if !name.contains(':') && !rivals.iter().any(|rival| self.values.contains_key(*rival)) {
                all.entry(name.into()).or_insert_with(|| values.clone());
            }
        }
        // As in transformers.
        if all.get("eval-strategy").is_some_and(|words| words[0].eq_ignore_ascii_case("steps"))
            && let Some(steps) = all.get("logging-steps").cloned()
        {
            all.entry("eval-steps".into()).or_insert(steps);
        }
        all
    }

    /// Sets an option over what earlier sources said, whether or not they were at fault.
    fn replace(&mut self, option: &str, values: Vec<OsString>) {
        self.faults.retain(|fault| fault.option.as_deref() != Some(option));
        if option == "dataset" {
            self.defaults.append(&mut self.for_other_data);
            // The subset and splits of the data that is replaced cannot be those of plain files.
            if values.iter().all(|path| Path::new(path).is_file()) {
                self.values.remove("dataset-config");
                self.defaults.remove("dataset-test-split");
                let is_slice = |words: &Vec<OsString>| words[0].as_encoded_bytes().starts_with(b"train[");
                self.values.retain(|name, words| name != "dataset-train-split" || is_slice(words));
            }
        }
        self.values.insert(option.into(), values);
        self.origins.remove(option);
    }

    /// The long name of the option that `name` is a name of.
    fn option<'a>(&'a self, command: &'a Command, name: &str) -> Option<&'a str> {
        flag(command, name).or_else(|| flag(self.other.as_ref()?, name))?.get_long()
    }

    fn add(mut self, reading: Reading, readers: Readers, source: &str, events: Events<'_>) -> Self {
        let Reading { settings, mut faults, idle, mut warnings, .. } = reading;
        let (command, mut output_name, mut for_other_data) = (command(), None, Values::new());
        let mut defaults = Values::new();
        let mut layer = BTreeMap::<String, (Setting, Option<TrainConfig>)>::new();
        for setting in settings.into_iter().filter(|setting| !setting.values.is_empty()) {
            let Setting { key, option, strength, .. } = &setting;
            let values: Vec<_> = setting.values.iter().map(OsString::from).collect();
            let mut refuse = |cause: String, option: Option<&str>, is_lack| {
                faults.push(Fault {
                    message: format!("`{key}`: {cause}"),
                    option: option.map(String::from),
                    is_lack,
                });
            };
            if option == "output-name" {
                output_name = values.into_iter().next();
                continue;
            } else if *strength == Strength::Default && option.contains(':') {
                defaults.insert(option.clone(), values);
                continue;
            }
            let Some(name) = self.option(&command, option).map(String::from) else {
                let advice = suggestion(&command, option)
                    .map(|meant| format!("did you mean `{}`?", meant.replace('-', "_")));
                refuse(
                    format!(
                        "there is no such setting; {}",
                        advice.as_deref().unwrap_or("`temper train --help` lists them")
                    ),
                    None,
                    true,
                );
                continue;
            };
            // Another command checks its own options.
            let meaning = match flag(&command, &name).map(|_| parse([(&name, &values)])).transpose() {
                Ok(meaning) => meaning,
                Err(cause) => {
                    refuse(cause, Some(&name), false);
                    continue;
                }
            };
            match (strength, layer.get(&name)) {
                (Strength::Default, _) => drop(defaults.insert(name, values)),
                (Strength::ForOtherData, _) => drop(for_other_data.insert(name, values)),
                (_, Some((earlier, _))) if earlier.strength > *strength => {}
                (_, Some((Setting { key: earlier, strength: Strength::Given, .. }, meant)))
                    if *meant != meaning =>
                {
                    if readers == Readers::OnlyTemper {
                        refuse(
                            format!("`{earlier}` is the same setting, with another value; keep one"),
                            None,
                            false,
                        );
                    } else {
                        warnings.push(format!("`{key}` overrides `{earlier}`"));
                        layer.insert(name, (setting, meaning));
                    }
                }
                _ => drop(layer.insert(name, (setting, meaning))),
            }
        }
        for (name, (setting, _)) in layer {
            self.replace(&name, setting.values.into_iter().map(OsString::from).collect());
            self.origins.insert(name, format!("{source}: `{}`", setting.key));
        }
        self.defaults.extend(defaults);
        self.for_other_data.extend(for_other_data);
        if let Some(name) = output_name {
            let folder = self.values.entry("output-dir".into()).or_insert(vec!["runs".into()]);
            *folder = vec![folder.iter().chain([&name]).collect::<PathBuf>().into()];
        }

        let is_anothers = |fault: &mut Fault| fault.is_lack && readers == Readers::OthersToo;
        warnings.extend(faults.extract_if(.., is_anothers).map(|fault| fault.message));
        warnings.iter().for_each(|warning| events(Event::Warning(format!("{source}: {warning}"))));
        idle_notice(&idle)
            .into_iter()
            .for_each(|notice| events(Event::Notice(format!("{source}: {notice}"))));
        let placed = |fault: Fault| Fault { message: format!("{source}: {}", fault.message), ..fault };
        self.faults.extend(faults.into_iter().map(placed));
        self
    }
}
