//! A config from files, the environment and flags. Each source overrides those added before it.
//!
//! Every source is turned into the words of a command line, so that all of them have the same
//! names, the same values and the same checks.

mod dotenv;
mod files;
mod spellings;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

pub use spellings::{lenient, respell_flags};

use crate::{Error, Event, Result, TrainConfig};
use spellings::{ENVIRONMENT_NAMES, Meaning};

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
    /// By each flag's long name.
    values: BTreeMap<String, Vec<OsString>>,
}

/// One setting as a source spells it.
struct Entry {
    key: String,
    values: Vec<String>,
}

/// What becomes of a key that temper does not know.
#[derive(Clone, Copy, PartialEq)]
enum Unknown {
    Refuse,
    /// Other programs read this source too.
    Warn,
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

fn parse<'a>(
    values: impl IntoIterator<Item = (&'a String, &'a Vec<OsString>)>,
) -> Result<TrainConfig, String> {
    let word =
        |name: &str, value: &OsString| OsString::from_iter([format!("--{name}=").into(), value.clone()]);
    let words =
        values.into_iter().flat_map(|(name, values)| values.iter().map(move |value| word(name, value)));
    command().try_get_matches_from(words).and_then(|matches| TrainConfig::from_arg_matches(&matches)).map_err(
        |error| {
            let message = error.to_string();
            let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            cause.split_whitespace().collect::<Vec<_>>().join(" ")
        },
    )
}

fn suggestion(command: &Command, name: &str) -> String {
    let scored = command
        .get_arguments()
        .filter_map(Arg::get_long)
        .map(|known| (strsim::jaro_winkler(name, known), known));
    let nearest = scored.filter(|(likeness, _)| *likeness > 0.85).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or_else(
        || "`temper train --help` lists them".into(),
        |(_, known)| format!("did you mean `{}`?", known.replace('-', "_")),
    )
}

impl Layers {
    /// Adds a TOML, YAML, JSON or `.env` file, known by its name. Paths in it start from the
    /// working folder.
    pub fn file(self, path: impl AsRef<Path>, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let (path, command) = (path.as_ref(), command());
        let (entries, unknown) = files::read(path, &|key| flag(&command, &normalised(key)).is_some())?;
        self.add(entries, unknown, &path.display().to_string(), &mut on_event)
    }

    /// Adds the variables that start with `TEMPER_`, and those that fine-tuning scripts commonly
    /// read, such as `BASE_MODEL` and `LORA_R`.
    pub fn environment(self, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let text =
            |(key, value): (OsString, OsString)| Some((key.into_string().ok()?, value.into_string().ok()?));
        let variables: BTreeMap<_, _> = std::env::vars_os().filter_map(text).collect();
        // These two are no options: the GPU backends read them for themselves.
        let is_option = |key: &str| !["TEMPER_GPU_DISABLE", "TEMPER_KERNEL_CACHE"].contains(&key);
        let is_ours =
            |key: &str| key.starts_with("TEMPER_") && is_option(key) || ENVIRONMENT_NAMES.contains(&key);
        let ours = variables.into_iter().filter(|(key, value)| is_ours(key) && !value.is_empty());
        self.add(
            ours.map(|(key, value)| Entry { key, values: vec![value] }).collect(),
            Unknown::Warn,
            "the environment",
            &mut on_event,
        )
    }

    /// Adds the flags of [`TrainConfig`] that were typed on a command line.
    #[doc(hidden)]
    pub fn flags(mut self, matches: &ArgMatches) -> Self {
        for arg in command().get_arguments() {
            let (id, name) = (arg.get_id().as_str(), arg.get_long().unwrap_or_default());
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                self.values.insert(
                    name.into(),
                    matches.get_raw(id).into_iter().flatten().map(OsString::from).collect(),
                );
            }
        }
        self
    }

    /// Adds one setting, under any of its spellings.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        let mut idle = None;
        let layers = self.add(
            vec![Entry { key: key.into(), values: vec![value.into()] }],
            Unknown::Refuse,
            "the options",
            &mut |event| idle = Some(event),
        )?;
        idle.map_or(Ok(layers), |event| Err(Error::Setting(event.to_string())))
    }

    /// The defaults, with every source over them.
    pub fn config(&self) -> Result<TrainConfig> {
        let mut config = parse(&self.values).map_err(Error::Setting)?;
        config.model.given = self.values.keys().cloned().collect();
        Ok(config)
    }

    fn add(
        mut self,
        entries: Vec<Entry>,
        unknown: Unknown,
        source: &str,
        events: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let (command, mut output_name) = (command(), None);
        // With the key that set each; what a switch implies by being off has none.
        let mut layer = BTreeMap::<String, (Option<String>, Vec<OsString>)>::new();
        let entries =
            if unknown == Unknown::Warn { spellings::with_other_half_type(entries) } else { entries };
        for Entry { key, values } in entries {
            let refuse = |cause: &str| Error::Setting(format!("{source}: `{key}`: {cause}"));
            let name = normalised(key.strip_prefix("TEMPER_").unwrap_or(&key));
            let (name, values, is_implied) =
                match spellings::meaning(&name, values.first().map_or("", String::as_str)).map_err(refuse)? {
                    Meaning::Itself(name) => (name.to_owned(), values, false),
                    Meaning::Choice { option, value, is_implied } => {
                        (option.to_owned(), vec![value.to_owned()], is_implied)
                    }
                    Meaning::OutputName => {
                        output_name = values.into_iter().next();
                        continue;
                    }
                    Meaning::Nothing { is_worth_saying } => {
                        is_worth_saying.then(|| {
                            events(Event::Notice(format!(
                                "{source}: `{key}` means nothing to temper, and has no effect"
                            )))
                        });
                        continue;
                    }
                };
            let Some(name) = flag(&command, &name).and_then(Arg::get_long) else {
                let cause = format!("there is no such setting; {}", suggestion(&command, &name));
                match unknown {
                    Unknown::Refuse => return Err(refuse(&cause)),
                    Unknown::Warn => events(Event::Warning(refuse(&cause).to_string())),
                }
                continue;
            };
            // In the environment, scripts write 0 for "off".
            let (name, values) = match name {
                "train-limit" | "eval-limit" | "eval-steps"
                    if unknown == Unknown::Warn && values == ["0"] =>
                {
                    continue;
                }
                "save-steps" if unknown == Unknown::Warn && values == ["0"] => {
                    ("save-strategy", vec!["no".into()])
                }
                _ => (name, values),
            };
            let (name, values) = (name.to_owned(), values.into_iter().map(OsString::from).collect());
            parse([(&name, &values)]).map_err(|cause| refuse(&cause))?;
            match layer.get(&name) {
                Some(_) if is_implied => continue,
                Some((Some(earlier), old)) if *old != values && unknown == Unknown::Refuse => {
                    return Err(refuse(&format!(
                        "`{earlier}` is the same setting, with another value; keep one"
                    )));
                }
                Some((Some(earlier), old)) if *old != values => {
                    events(Event::Warning(format!("{source}: `{key}` overrides `{earlier}`")))
                }
                _ => {}
            }
            layer.insert(name, ((!is_implied).then_some(key), values));
        }
        self.values.extend(layer.into_iter().map(|(name, (_, values))| (name, values)));
        if let Some(name) = output_name {
            let folder = self.values.entry("output-dir".into()).or_insert(vec!["runs".into()]);
            *folder = vec![folder.iter().chain([&name.into()]).collect::<PathBuf>().into()];
        }
        Ok(self)
    }
}
