//! A run's merged model, made for an upload and kept for the next attempt.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::bundle::names_in;
use crate::commands::export::export;
use crate::error::AtPath;
use crate::event::Events;
use crate::inputs::run_files::ADAPTER;
use crate::run::output::RunFolder;
use crate::stored::{checksum, read_versioned, write_versioned};
use crate::{Error, Event, ExportConfig, ModelOptions, Result, TrainConfig};

pub(super) const FOLDER: &str = "merged-for-hub";
const STAGING: &str = ".merging";
/// Says that the folder is ours to replace, and which adapter it was made from.
const STAMP: &str = ".adapter.json";
const VERSION: u64 = 1;

#[derive(PartialEq, Serialize, Deserialize)]
struct Stamp {
    /// Those of the adapter's files, in the order of their names.
    checksums: Vec<String>,
}

/// A stamp, with the files that the merge made.
#[derive(Serialize, Deserialize)]
struct Made {
    #[serde(flatten)]
    stamp: Stamp,
    files: Vec<String>,
}

impl Stamp {
    fn of(run: &Path) -> Result<Self> {
        let adapter = run.join(ADAPTER);
        let paths = fs::read_dir(&adapter).at(&adapter)?.map(|entry| Ok(entry.at(&adapter)?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.is_file());
        paths.sort();
        Ok(Self { checksums: paths.iter().map(|path| checksum(path)).collect::<Result<_>>()? })
    }
}

pub(super) struct Merged {
    pub folder: PathBuf,
    /// No run or other upload may replace the files while they are sent.
    _lock: RunFolder,
}

impl Merged {
    /// Refuses to go on if the user has something where the model would go.
    pub fn check_place(run: &Path) -> Result<()> {
        let folder = run.join(FOLDER);
        if !folder.exists() || Self::is_current(run) {
            return Ok(());
        }
        let Ok(Made { files, .. }) = read_versioned(&folder.join(STAMP), VERSION) else {
            return Err(Error::file(&folder, "the merged model would replace it; move it away"));
        };
        match names_in(&folder)?.into_iter().find(|name| name != STAMP && !files.contains(name)) {
            Some(name) => Err(Error::file(
                &folder.join(name),
                "a new merged model would replace its folder; move it away, or into the run's own folder",
            )),
            None => Ok(()),
        }
    }

    /// Whether the run's merged model is that of the adapter which the run has now.
    pub fn is_current(run: &Path) -> bool {
        let stamp = read_versioned::<Stamp>(&run.join(FOLDER).join(STAMP), VERSION);
        stamp.is_ok_and(|stamp| Stamp::of(run).is_ok_and(|now| now == stamp))
    }

    pub fn of(run: &Path, events: Events<'_>) -> Result<Self> {
        let lock = RunFolder::lock(&TrainConfig::default().with_output_dir(run), &[])?;
        let (folder, staging) = (run.join(FOLDER), run.join(STAGING));
        Self::check_place(run)?;
        if !Self::is_current(run) {
            // Renamed first, so that no half of a model is left under the model's name.
            if folder.exists() && !staging.exists() {
                fs::rename(&folder, &staging).at(&folder)?;
            }
            for old in [&staging, &folder].into_iter().filter(|old| old.exists()) {
                fs::remove_dir_all(old).at(old)?;
            }
            let model = ModelOptions { adapter: Some(run.join(ADAPTER)), ..ModelOptions::default() };
            let mut exported = export(&ExportConfig::new(model, &staging), &mut *events)?;
            let made = Made { stamp: Stamp::of(run)?, files: names_in(&staging)? };
            write_versioned(&staging.join(STAMP), VERSION, &made)?;
            fs::rename(&staging, &folder).at(&folder)?;
            exported.output_dir.clone_from(&folder);
            events(Event::Notice(exported.to_string()));
        }
        Ok(Self { folder, _lock: lock })
    }
}
