//! The output folder: who may write in it, and what becomes of a run that is already there.

mod checkpoint;
mod journal;
mod logs;
mod recorder;
mod settings;
mod tensorboard;

use std::cell::RefCell;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub(crate) use checkpoint::{Best, Checkpoints, Progress};
pub(crate) use journal::record_loss;
pub(crate) use logs::Logs;
pub(crate) use recorder::Recorder;
pub(crate) use settings::{OWN_METHOD, Settings};

use super::report::Report;
use super::trackers;
use crate::error::AtPath;
use crate::inputs::Record;
use crate::inputs::run_files::{ADAPTER, RESULT, RESULT_VERSION, SETTINGS, checkpoint_step, is_adapter};
use crate::stored::{read_versioned, write_versioned};
use crate::{Error, Event, Events, Result, TrainConfig, Trainer};

/// Where a folder is written before it gets its name, and where it goes to be deleted.
const STAGING: &str = ".partial";
const DISCARDED: &str = ".discarded";

/// Seconds since 1970.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Whether a run makes an entry of this name. Anything else in the folder is the user's.
fn is_own(name: &str) -> bool {
    let fixed =
        [ADAPTER, RESULT, SETTINGS, journal::STATUS, journal::EVENTS, tensorboard::FOLDER, trackers::FILE];
    fixed.contains(&name) || logs::FILES.contains(&name) || checkpoint_step(name).is_some()
}

/// The newest checkpoint in `folder` that has a record, or else its adapter, and that record.
pub(crate) fn newest_record(folder: &Path) -> Option<(PathBuf, Record)> {
    let mut names = own_entries(folder).ok()?;
    names.retain(|name| is_adapter(name));
    names.sort_by_key(|name| checkpoint_step(name));
    names
        .iter()
        .rev()
        .map(|name| folder.join(name))
        .find_map(|saved| Some((saved.clone(), Record::read(&saved).ok()??)))
}

fn own_entries(folder: &Path) -> Result<Vec<String>> {
    let names =
        fs::read_dir(folder).at(folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    Ok(names.filter(|name| is_own(name)).collect())
}

/// What has become of a run that `--overwrite` replaces.
#[derive(Default)]
enum Replaced {
    #[default]
    Nothing,
    InPlace,
    MovedTo(PathBuf),
}

/// An output folder that this process has locked.
pub(crate) struct RunFolder {
    pub path: PathBuf,
    replaced: RefCell<Replaced>,
    /// The system releases it however the process ends.
    _lock: File,
}

impl RunFolder {
    pub fn lock(config: &TrainConfig, data_files: &[&Path]) -> Result<Self> {
        let path = &config.output_dir;
        fs::create_dir_all(path).at(path)?;
        refuse_to_replace_inputs(config, data_files)?;
        let lock_path = path.join(".lock");
        let lock = File::options().create(true).append(true).open(&lock_path).at(&lock_path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::file(
                path,
                "another run is using it; wait for that one, or choose another --output-dir",
            )),
            // Some network file systems have no locks, which is no reason to refuse them.
            Ok(()) | Err(TryLockError::Error(_)) => {
                Ok(Self { path: path.clone(), replaced: RefCell::default(), _lock: lock })
            }
        }
    }

    /// Decides whether the run that is here goes on. Returns its report if it has nothing left to do.
    /// One that is overwritten stays until [`make_way`](Self::make_way).
    pub fn admit(
        &self,
        (settings, data_files): (&Settings, &[&Path]),
        is_same_base: Option<bool>,
        overwrite: bool,
        events: Events<'_>,
    ) -> Result<Option<Report>> {
        let entries = self.own_entries()?;
        let has_checkpoint = entries.iter().any(|name| checkpoint_step(name).is_some());
        let mut stored = if overwrite { None } else { Settings::read(&self.path)? };
        let is_read_anew =
            stored.as_mut().is_some_and(|stored| stored.accept_new_reading(settings, &self.path, data_files));
        let differences = stored.as_ref().map(|stored| stored.differences(settings, is_same_base));
        if let Some(stored) = stored.filter(|_| differences.as_ref().is_some_and(Vec::is_empty)) {
            let is_final = |report: &Report| {
                let is_over = report.steps == report.planned_steps || stored.stops_early_as(settings);
                is_over && report.planned_steps == settings.steps() && report.adapter_dir.exists()
            };
            let report =
                self.path.join(RESULT).exists().then(|| self.read_report()).transpose()?.filter(is_final);
            if report.is_none() && !has_checkpoint {
                self.refuse_to_start_over()?;
            } else if report.is_none() && is_read_anew {
                events(Event::Warning(
                    "the release that began this run read its files differently; it goes on with them as \
                     `temper data` shows them now"
                        .into(),
                ));
            }
            return Ok(report);
        }
        if !entries.iter().any(|name| is_adapter(name)) {
            self.move_aside(events)?;
        } else if overwrite {
            self.replaced.replace(Replaced::InPlace);
        } else {
            let unknown = || vec![format!("it has no {SETTINGS}")];
            return Err(Error::OtherRun {
                folder: self.path.clone(),
                differences: differences.unwrap_or_else(unknown),
            });
        }
        Ok(None)
    }

    /// Whether the files here are still those of the run that is overwritten.
    pub fn holds_replaced_run(&self) -> bool {
        matches!(*self.replaced.borrow(), Replaced::InPlace)
    }

    /// Moves that run aside, now that the new one is ready for its first step.
    pub fn make_way(&self, events: Events<'_>) -> Result<()> {
        if self.holds_replaced_run() {
            // Said afterwards, when the notice can go into the new run's files.
            let mut notices = Vec::new();
            let aside = self.move_aside(&mut |event| notices.push(event))?;
            self.replaced.replace(aside.map_or(Replaced::Nothing, Replaced::MovedTo));
            notices.into_iter().for_each(events);
        }
        Ok(())
    }

    /// Puts it back, after the new one failed in its first step and saved nothing.
    pub fn put_back(&self, events: Events<'_>) -> Result<()> {
        let entries = self.own_entries()?;
        let Replaced::MovedTo(aside) = self.replaced.take() else { return Ok(()) };
        if entries.iter().any(|name| is_adapter(name)) {
            return Ok(());
        }
        for path in entries.iter().map(|name| self.path.join(name)) {
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.at(&path)?;
        }
        move_entries(&aside, &self.path)?;
        fs::remove_dir(&aside).at(&aside)?;
        events(Event::Notice("the new run took no step, so the earlier one is back in its place".into()));
        Ok(())
    }

    fn move_aside(&self, events: Events<'_>) -> Result<Option<PathBuf>> {
        if self.own_entries()?.is_empty() {
            return Ok(None);
        }
        let free =
            (1..).map(|number| self.path.join(format!("previous-{number}"))).find(|path| !path.exists());
        let aside = free.expect("the numbers never end");
        fs::create_dir(&aside).at(&aside)?;
        move_entries(&self.path, &aside)?;
        events(Event::Notice(format!("moved the earlier run to {}", aside.display())));
        Ok(Some(aside))
    }

    fn own_entries(&self) -> Result<Vec<String>> {
        own_entries(&self.path)
    }

    fn read_report(&self) -> Result<Report> {
        let report = read_versioned(&self.path.join(RESULT), RESULT_VERSION)?;
        Ok(Report { adapter_dir: self.path.join(ADAPTER), ..report })
    }

    /// Starting from the first step would replace a finished adapter.
    pub fn refuse_to_start_over(&self) -> Result<()> {
        if !self.path.join(ADAPTER).exists() {
            return Ok(());
        }
        let differences = vec!["it has an adapter, but no sound checkpoint to go on from".into()];
        Err(Error::OtherRun { folder: self.path.clone(), differences })
    }

    /// Marks the run as under way.
    pub fn reopen(&self) -> Result<()> {
        let result = self.path.join(RESULT);
        if result.exists() { fs::remove_file(&result).at(&result) } else { Ok(()) }
    }

    pub fn save_adapter(&self, trainer: &Trainer) -> Result<PathBuf> {
        self.publish(ADAPTER, |staging| trainer.save_adapter(staging))
    }

    /// This file is written last, so it marks a finished run.
    pub fn finish(&self, report: &Report) -> Result<()> {
        write_versioned(&self.path.join(RESULT), RESULT_VERSION, report)
    }

    /// Makes the folder `name` appear whole, or not at all.
    fn publish(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let (staging, folder) = (self.path.join(STAGING), self.path.join(name));
        platform::memory::return_freed_memory();
        remove_if_there(&staging)?;
        fs::create_dir(&staging).at(&staging)?;
        // A full disk needs its space back more than it needs half a folder.
        fill(&staging).inspect_err(|_| drop(fs::remove_dir_all(&staging)))?;
        sync_folder(&staging);
        self.discard(name)?;
        fs::rename(&staging, &folder).at(&folder)?;
        sync_folder(&self.path);
        Ok(folder)
    }

    /// Makes the folder `name` vanish at once, if it is there.
    fn discard(&self, name: &str) -> Result<()> {
        let (folder, discarded) = (self.path.join(name), self.path.join(DISCARDED));
        remove_if_there(&discarded)?;
        if folder.exists() {
            fs::rename(&folder, &discarded).at(&folder)?;
        }
        remove_if_there(&discarded)
    }
}

fn move_entries(from: &Path, to: &Path) -> Result<()> {
    own_entries(from)?.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)).at(to))
}

fn remove_if_there(folder: &Path) -> Result<()> {
    if folder.exists() { fs::remove_dir_all(folder).at(folder) } else { Ok(()) }
}

/// Makes a rename outlast a power cut, on the systems that can open a folder.
fn sync_folder(folder: &Path) {
    File::open(folder).and_then(|folder| folder.sync_all()).ok();
}

fn refuse_to_replace_inputs(config: &TrainConfig, data_files: &[&Path]) -> Result<()> {
    let output = config.output_dir.canonicalize().at(&config.output_dir)?;
    let named = [config.model.model.as_deref(), config.model.template.chat_template.as_deref()];
    let inputs = named.into_iter().flatten().map(Path::new).chain(config.model.adapter.as_deref());
    for input in inputs.chain(data_files.iter().copied()) {
        let Ok(real) = input.canonicalize() else { continue };
        let entry = real.strip_prefix(&output).ok().and_then(|inside| inside.iter().next()?.to_str());
        if entry.is_some_and(is_own) {
            return Err(Error::option(
                "output-dir",
                format!("the run would replace its own input {}; choose another", input.display()),
            ));
        }
    }
    Ok(())
}
