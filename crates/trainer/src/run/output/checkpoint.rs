//! Checkpoints: an adapter's folder with the optimiser's state and the run's progress beside it.
//!
//! The data's order, dropout and sampling all follow from the seed and the step, so a checkpoint
//! has no random state to keep.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use engine::LossScale;
use objectives::Metrics;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RunFolder;
use crate::error::AtPath;
use crate::inputs::run_files::{checkpoint_name, checkpoint_step};
use crate::stored::{checksum, read_versioned, write_versioned};
use crate::{Error, Evaluation, Event, Events, Result, Trainer};

const OPTIMIZER: &str = "optimizer.safetensors";
const PROGRESS: &str = "progress.json";
/// Each other file's XXH3-128.
const CHECKSUMS: &str = "checksums.json";
const VERSION: u64 = 1;

/// How far a run has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub step: u64,
    /// The steps that changed the adapter, which is AdamW's own count.
    pub updates: u64,
    /// The last steps that did not.
    pub skipped_in_a_row: u64,
    pub loss_scale: Option<LossScale>,
    pub num_tokens: u64,
    pub elapsed_s: f64,
    pub loss_sum: f64,
    /// The steps since the last line of metrics.
    pub unlogged: Metrics,
    pub evaluation: Option<Evaluation>,
    /// The evaluation before the first step.
    pub start: Option<Evaluation>,
    /// Whether this step's evaluation is due, and not yet done.
    pub owes_evaluation: bool,
    pub best: Option<Best>,
    /// The evaluations since the last one that was better enough.
    pub stale_evaluations: usize,
    /// Each log's length, to which it is cut back on resuming.
    pub log_bytes: BTreeMap<String, u64>,
    /// The method's own state.
    pub method: Value,
}

impl Progress {
    /// Puts the adapter and the optimiser back as they are in its checkpoint, `folder`.
    pub fn restore(&self, trainer: &mut Trainer, folder: &Path) -> Result<()> {
        trainer.replace_adapter(folder)?;
        Ok(trainer.engine.resume(
            &folder.join(OPTIMIZER),
            self.step,
            self.updates,
            self.loss_scale.clone(),
        )?)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Best {
    pub step: u64,
    pub evaluation: Evaluation,
}

#[derive(Serialize, Deserialize)]
struct Checksums {
    files: BTreeMap<String, String>,
}

fn verify(folder: &Path) -> Result<Progress> {
    let Checksums { files } = read_versioned(&folder.join(CHECKSUMS), VERSION)?;
    if [OPTIMIZER, PROGRESS].iter().any(|name| !files.contains_key(*name)) {
        return Err(Error::file(&folder.join(CHECKSUMS), "it leaves a file out"));
    }
    for (name, expected) in files {
        if checksum(&folder.join(&name))? != expected {
            return Err(Error::file(&folder.join(name), "its checksum is wrong"));
        }
    }
    read_versioned(&folder.join(PROGRESS), VERSION)
}

pub(crate) struct Checkpoints<'a>(pub &'a RunFolder);

impl Checkpoints<'_> {
    /// Newest first.
    fn steps(&self) -> Result<Vec<u64>> {
        let mut steps: Vec<u64> =
            self.0.own_entries()?.iter().filter_map(|name| checkpoint_step(name)).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    pub fn save(&self, trainer: &Trainer, progress: &Progress) -> Result<PathBuf> {
        self.0.publish(&checkpoint_name(progress.step), |folder| {
            trainer.save_adapter(folder)?;
            trainer.engine.save_moments(&folder.join(OPTIMIZER))?;
            write_versioned(&folder.join(PROGRESS), VERSION, progress)?;
            let mut files = BTreeMap::new();
            for entry in fs::read_dir(folder).at(folder)? {
                let path = entry.at(folder)?.path();
                if let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| path.is_file())
                {
                    files.insert(name.to_owned(), checksum(&path)?);
                }
            }
            write_versioned(&folder.join(CHECKSUMS), VERSION, &Checksums { files })
        })
    }

    /// Keeps the `limit` newest, and the best.
    pub fn prune(&self, limit: usize, best: Option<u64>) -> Result<()> {
        let old = self.steps()?.into_iter().skip(if limit == 0 { usize::MAX } else { limit });
        old.filter(|step| Some(*step) != best).try_for_each(|step| self.0.discard(&checkpoint_name(step)))
    }

    /// The newest sound checkpoint. Damaged ones are renamed, so that they never displace sound ones.
    pub fn newest(&self, events: Events<'_>) -> Result<Option<Progress>> {
        for step in self.steps()? {
            let folder = self.path(step);
            match verify(&folder) {
                Ok(progress) => return Ok(Some(progress)),
                Err(newer @ Error::NewerFormat { .. }) => return Err(newer),
                Err(damage) => events(Event::Warning(format!("passing over a damaged checkpoint: {damage}"))),
            }
            let aside = format!("damaged-{}", checkpoint_name(step));
            self.0.discard(&aside)?;
            fs::rename(&folder, self.0.path.join(aside)).at(&folder)?;
        }
        Ok(None)
    }

    pub fn path(&self, step: u64) -> PathBuf {
        self.0.path.join(checkpoint_name(step))
    }

    /// Puts back only the adapter of `step`.
    pub fn load_adapter(&self, trainer: &mut Trainer, step: u64) -> Result<()> {
        let folder = self.path(step);
        verify(&folder)?;
        Ok(trainer.engine.load_adapter(&folder)?)
    }
}
