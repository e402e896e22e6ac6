//! Running trials side by side, and keeping their reports on disk.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use super::child::{self, Child};
use super::trial::{Report, Trial};
use crate::device::gpu::Gpu;
use crate::device::suite::Case;
use crate::{Error, Result};

const LIMIT_VARIABLE: &str = "TEMPER_CHECK_SECONDS";
/// A kernel that takes longer, its compiling included, has hung.
const LIMIT_SECONDS: u32 = 120;

pub(super) struct Runner {
    gpu: Gpu,
    limit: Duration,
    /// A place for each child that it may have. One that fails for no kernel's fault loses its place.
    children: Vec<Option<Child>>,
    /// Whether trials run in this process when there is no child.
    pub may_run_here: bool,
    /// Whether a report from an earlier time will do.
    pub recalls: bool,
    /// Why a child lost its place.
    pub trouble: Option<String>,
}

fn recall(path: &Path) -> Option<Report> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

impl Runner {
    pub fn new(gpu: Gpu, children: usize) -> Result<Self> {
        let seconds = match std::env::var(LIMIT_VARIABLE).ok().filter(|text| !text.is_empty()) {
            Some(text) => text.parse().ok().filter(|seconds| *seconds > 0).ok_or_else(|| {
                Error::Setting(format!("{LIMIT_VARIABLE} is {text:?}; it must be a whole number, 1 or more"))
            })?,
            None => LIMIT_SECONDS,
        };
        Ok(Self {
            gpu,
            limit: Duration::from_secs(seconds.into()),
            children: (0..if child::is_hosted() { children } else { 0 }).map(|_| None).collect(),
            may_run_here: false,
            recalls: true,
            trouble: None,
        })
    }

    /// Those of cuBLASLt, in this process and in the children that are left.
    pub fn rejected_algorithms(&self) -> usize {
        let in_children = self.children.iter().flatten().map(|child| child.rejected_algorithms);
        self.gpu.rejected_algorithms() + in_children.sum::<usize>()
    }

    fn folder(&self) -> PathBuf {
        self.gpu.cache_folder().join("checks")
    }

    /// Each report has a file of its own, so that processes which share the folder lose none.
    fn path(&self, trial: &Trial) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        trial.hash(&mut hasher);
        self.folder().join(format!("{:016x}.json", hasher.finish()))
    }

    pub fn forget_failures(&self) {
        let files = self.folder().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        for path in files.filter(|path| recall(path).is_some_and(|report| !report.passed())) {
            drop(std::fs::remove_file(path));
        }
    }

    /// The reports of `cases` in their order, as far as the first fault at least.
    pub fn run(&mut self, cases: &[Case], off: &[String]) -> Result<Vec<(Case, Report)>> {
        let mut off = off.to_vec();
        off.sort();
        let trials: Vec<_> = cases.iter().map(|case| Trial { case: *case, off: off.clone() }).collect();
        let mut reports: Vec<Option<Report>> =
            trials.iter().map(|trial| self.recalls.then(|| recall(&self.path(trial))).flatten()).collect();
        loop {
            let before_fault = reports.iter().take_while(|it| !matches!(it, Some(Report::Faulted { .. })));
            let missing: VecDeque<_> =
                (0..before_fault.count()).filter(|it| reports[*it].is_none()).collect();
            let Some(&first) = missing.front() else { break };
            let found = match self.children.is_empty() {
                true => vec![(first, self.run_here(&trials[first])?)],
                false => self.run_in_children(&trials, missing),
            };
            for (index, report) in found {
                let (path, text) = (self.path(&trials[index]), serde_json::json!(report).to_string());
                // A report that cannot be kept costs only time.
                drop(std::fs::create_dir_all(self.folder()));
                drop(tensor_file::write_atomically(&path, text.as_bytes()));
                reports[index] = Some(report);
            }
        }
        Ok(cases.iter().zip(reports).filter_map(|(case, report)| Some((*case, report?))).collect())
    }

    fn run_here(&self, trial: &Trial) -> Result<Report> {
        if !self.may_run_here {
            return Err(Error::Device("the kernels are not checked yet".into()));
        }
        self.gpu.require_sound().map_err(|fault| {
            let remedy = match child::is_hosted() {
                true => "",
                false => "; one that calls `host_self_checks` first in `main` survives such a fault",
            };
            Error::Device(format!(
                "a kernel failed its check, and this process can no longer use the GPU ({fault}); the failure is \
                 recorded, so start the program again{remedy}"
            ))
        })?;
        let report = trial.run(self.gpu, |_| {});
        match report.lack_of_memory() {
            Some(fault) => Err(self.gpu.describe(fault, "close other programs that use it")),
            None => Ok(report),
        }
    }

    /// A fault ends it early, since the same kernel is likely to be in the cases that are left.
    fn run_in_children(&mut self, trials: &[Trial], queue: VecDeque<usize>) -> Vec<(usize, Report)> {
        let (device, limit, shared) = (self.gpu.choice(), self.limit, Mutex::new((queue, Vec::new())));
        let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        let work = |mut place: Option<Child>| {
            while let Some(index) = { || lock().0.pop_front() }() {
                let mut child = place.take().map_or_else(|| Child::start(device, limit), Ok)?;
                let report = child.run(&trials[index])?;
                match report {
                    Report::Compared(_) => place = Some(child),
                    Report::Faulted { .. } => lock().0.clear(),
                }
                lock().1.push((index, report));
            }
            Ok::<_, String>(place)
        };
        // Those that have started come first, and no more start than there are trials.
        self.children.sort_by_key(Option::is_none);
        let busy = self.children.len().min(lock().0.len());
        let places: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = self.children.drain(..busy).map(|it| scope.spawn(|| work(it))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no child can panic its thread")).collect()
        });
        for place in places {
            match place {
                Ok(place) => self.children.push(place),
                Err(cause) => self.trouble = Some(cause),
            }
        }
        std::mem::take(&mut lock().1)
    }
}
