//! The run that a model came from.

use std::path::Path;

use serde_json::Value;

use super::file_name;
use super::merged::{self, Merged};
use crate::error::AtPath;
use crate::inputs::run_files::{
    ADAPTER, RESULT, RESULT_VERSION, SETTINGS, SETTINGS_VERSION, checkpoint_step,
};
use crate::stored::read_versioned;
use crate::{Error, Report, Result};

pub(super) fn is_run(folder: &Path) -> bool {
    folder.join(SETTINGS).exists() && !super::bundle::holds_weights(folder)
}

/// What a run wrote about itself.
pub(super) struct RunFiles {
    pub settings: Value,
    pub stage: Stage,
}

/// The point of a run that a model is from.
pub(super) enum Stage {
    Finished(Box<Report>),
    Checkpoint(u64),
}

impl RunFiles {
    pub fn finished(run: &Path) -> Result<Self> {
        if !run.join(SETTINGS).exists() {
            return Err(Error::file(run, format!("it has no {SETTINGS}; name a run's output folder")));
        }
        if !run.join(RESULT).exists() {
            return Err(Error::file(
                run,
                "this run has not finished; resume it, or push one of its checkpoints",
            ));
        }
        Self::read(run, Stage::Finished(read_versioned(&run.join(RESULT), RESULT_VERSION)?))
    }

    /// The run that `folder` is, or is a result of.
    pub fn around(folder: &Path) -> Result<Option<Self>> {
        if is_run(folder) {
            return Self::finished(folder).map(Some);
        }
        let folder = folder.canonicalize().at(folder)?;
        let Some(run) = folder.parent().filter(|run| run.join(SETTINGS).exists()) else { return Ok(None) };
        let name = file_name(&folder);
        if let Some(step) = checkpoint_step(name) {
            return Self::read(run, Stage::Checkpoint(step)).map(Some);
        }
        let is_result = name == ADAPTER || name == merged::FOLDER && Merged::is_current(run);
        (is_result && run.join(RESULT).exists()).then(|| Self::finished(run)).transpose()
    }

    fn read(run: &Path, stage: Stage) -> Result<Self> {
        Ok(Self { settings: read_versioned(&run.join(SETTINGS), SETTINGS_VERSION)?, stage })
    }

    /// The training data that is on the Hub, and whether there was other data. A relative path can look
    /// like a Hub name, so only what `cache` has counts as one.
    pub fn datasets(&self, cache: &Path) -> (Vec<String>, bool) {
        let on_hub = |source: &Value| {
            let path = chat_data::Source::parse(source.as_str()?.as_ref()).ok()?.path;
            let mut parts = path.to_str()?.split(['/', ':']);
            let (owner, set) = (parts.next()?, parts.next()?);
            let name = format!("{owner}/{set}");
            (hub::is_repo_name(&name) && cache.join(format!("datasets--{owner}--{set}")).is_dir())
                .then_some(name)
        };
        let sources: Vec<_> = self.settings["dataset"].as_array().into_iter().flatten().map(on_hub).collect();
        let has_local = sources.contains(&None);
        let mut names: Vec<_> = sources.into_iter().flatten().collect();
        names.sort();
        names.dedup();
        (names, has_local)
    }
}
