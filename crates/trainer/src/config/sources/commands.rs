//! Config files for the commands that use a run's result: `eval`, `generate` and `export`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

use super::{Layers, all_together, command, flag, words};
use crate::{Event, Result};

/// A run's adapter knows these, and better than its config file, which flags may have overridden.
const IN_THE_ADAPTER: [&str; 6] =
    ["model", "revision", "quantization", "chat-template", "enable-thinking", "chat-template-kwargs"];
/// A run's file has these for training, and an export would take them for its own.
const OF_TRAINING: [&str; 7] =
    ["output-dir", "device", "dtype", "dataset", "eval-dataset", "columns", "ignore-columns"];
/// These choose rows of the file's own dataset.
const OF_THE_DATASET: [&str; 6] = [
    "dataset-config",
    "dataset-train-split",
    "dataset-test-split",
    "eval-split",
    "train-limit",
    "eval-limit",
];

/// No shell expands a `~` in a file, or after `--option=`.
pub(super) fn from_home(path: PathBuf) -> PathBuf {
    let expanded = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    expanded.unwrap_or(path)
}

/// The adapter in a finished run's folder.
pub(super) fn adapter_of(run: &Path) -> Option<PathBuf> {
    let is_adapter = |folder: &Path| folder.join("adapter_config.json").is_file();
    Some(run.join("adapter")).filter(|inner| is_adapter(inner) && !is_adapter(run))
}

impl Layers {
    /// The words that `files` add to the command line of `other`, which is no training command. `typed` is that
    /// line, whose flags override them.
    ///
    /// A file that describes a run stands for that run's adapter and its held-out data.
    pub fn words_for(
        other: &Command,
        files: &[PathBuf],
        typed: &ArgMatches,
        mut on_event: impl FnMut(Event),
    ) -> Result<Vec<OsString>> {
        let start = Self { other: Some(other.clone()), ..Self::default() };
        let layers = files.iter().try_fold(start, |layers, file| layers.file(file, &mut on_event))?;
        let is_typed = |name: &str| {
            flag(other, name).is_some_and(|arg| {
                typed.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
            })
        };
        let is_wanted =
            |name: &str| flag(other, name).is_some_and(|arg| arg.get_long() == Some(name)) && !is_typed(name);
        let faults = layers.faults.iter().filter(|fault| fault.option.as_deref().is_none_or(is_wanted));
        all_together(&faults.map(|fault| fault.message.clone()).collect::<Vec<_>>())?;

        let (mut values, training) = (layers.merged(), command());
        let folder = values.get("output-dir").map(|words| from_home(PathBuf::from(&words[0])));
        let has_own_options = values.keys().any(|name| flag(&training, name).is_none());
        let is_export = flag(other, "output-dir").is_some();
        let adapter = folder.as_deref().and_then(adapter_of);
        // A file for training has data, and its folder is no place for an export.
        let [has_adapter, has_data] = ["adapter", "dataset"].map(|name| values.contains_key(name));
        let names_an_export =
            if has_data { has_adapter && has_own_options } else { has_adapter || has_own_options };
        let is_for_export = is_export && adapter.is_none() && names_an_export;
        if is_export && !is_for_export {
            values.retain(|name, _| !OF_TRAINING.contains(&&**name));
        }
        match (adapter, folder) {
            (Some(adapter), _) => {
                values.retain(|name, _| !IN_THE_ADAPTER.contains(&&**name));
                values.insert("adapter".into(), vec![adapter.into()]);
            }
            (None, Some(folder)) if !is_for_export && !is_typed("adapter") => {
                on_event(Event::Warning(format!(
                    "{} holds no finished run, so this is the model before that training; --adapter names a checkpoint",
                    folder.display()
                )))
            }
            _ => {}
        }
        let (held_out, split) = (values.remove("eval-dataset"), values.remove("dataset-test-split"));
        if is_typed("dataset") {
            values.retain(|name, _| !OF_THE_DATASET.contains(&&**name));
        } else if let Some(held_out) = held_out {
            values.retain(|name, _| !["dataset-train-split", "eval-split", "train-limit"].contains(&&**name));
            values.insert("dataset".into(), held_out);
        } else if let Some(split) = split {
            values.insert("dataset-test-split".into(), split);
        }
        Ok(words(values.iter().filter(|(name, _)| is_wanted(name))))
    }
}
