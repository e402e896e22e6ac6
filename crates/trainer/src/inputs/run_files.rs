//! The names in a run's folder that later commands read.

use std::path::Path;

use crate::TrainConfig;
use crate::stored::read_versioned;

pub(crate) const ADAPTER: &str = "adapter";
pub(crate) const SETTINGS: &str = "training_config.json";
pub(crate) const SETTINGS_VERSION: u64 = 1;
pub(crate) const RESULT: &str = "run_metrics.json";
pub(crate) const RESULT_VERSION: u64 = 1;

pub(crate) fn checkpoint_name(step: u64) -> String {
    format!("checkpoint-{step}")
}

pub(crate) fn checkpoint_step(name: &str) -> Option<u64> {
    name.strip_prefix("checkpoint-")?.parse().ok().filter(|step| checkpoint_name(*step) == name)
}

pub(crate) fn is_adapter(name: &str) -> bool {
    name == ADAPTER || checkpoint_step(name).is_some()
}

/// The settings of the run that `adapter` is the result or a checkpoint of, if it still lies there.
pub(crate) fn run_config(adapter: &Path) -> Option<TrainConfig> {
    let adapter = adapter.canonicalize().ok()?;
    let run = adapter
        .parent()
        .filter(|_| adapter.file_name().is_some_and(|name| is_adapter(&name.to_string_lossy())))?;
    read_versioned(&run.join(SETTINGS), SETTINGS_VERSION).ok()
}
