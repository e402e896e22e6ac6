//! Starting or resuming on a loaded model, and trying again after a fault.

use std::sync::atomic::AtomicBool;

use super::output::{Checkpoints, Logs, RunFolder, Settings};
use super::report::Report;
use super::steps::Steps;
use super::{adapter, setup};
use crate::job::Job;
use crate::memory::Fit;
use crate::methods::TrainingMethod;
use crate::{Error, Event, Events, Result, Trainer};

/// A run on a loaded model, from its newest checkpoint, as often as its faults and retries allow.
pub(super) struct Attempts<'a> {
    pub job: Job,
    pub trainer: &'a mut Trainer,
    pub method: &'a mut dyn TrainingMethod,
    pub folder: &'a RunFolder,
    pub settings: Settings,
    pub fit: Fit,
    pub stop: Option<&'a AtomicBool>,
}

impl Attempts<'_> {
    pub fn run(mut self, events: Events<'_>) -> Result<Report> {
        let (allowed, mut retries) = (self.job.config.checkpoints.max_retries, 0);
        loop {
            match self.attempt(events) {
                Err(fault) if fault.may_pass() && retries < allowed => {
                    retries += 1;
                    if matches!(fault, Error::OutOfMemory { .. }) {
                        self.fit.pass_tokens = self.fit.pass_tokens.min(self.fit.load.batch).div_ceil(2);
                        if self.job.config.recomputes().is_none() {
                            self.fit.recomputed_layers = self.trainer.source.config.layers;
                        }
                    }
                    events(Event::Warning(format!(
                        "{fault}\ntrying again from the last checkpoint ({retries} of {allowed})"
                    )));
                }
                result => return result,
            }
        }
    }

    fn attempt(&mut self, events: Events<'_>) -> Result<Report> {
        let Self { job, trainer, method, folder, settings, fit, stop, .. } = self;
        setup::configure(trainer, job, events)?;
        method.begin(trainer, &job.config, events)?;
        let pass_tokens = fit.pass_tokens;
        trainer.engine.pass.recomputed_layers = fit.recomputed_layers;
        trainer.engine.set_moment_storage(fit.storage);
        trainer.engine.cache_limit = job.config.memory.map(|_| fit.parts.activations);

        folder.make_way(events)?;
        let checkpoints = Checkpoints(folder);
        let resumed = checkpoints.newest(events)?;
        if let Some(progress) = &resumed {
            checkpoints.restore(trainer, progress)?;
            method.restore(progress.method.clone()).map_err(|cause| Error::file(&folder.path, cause))?;
            events(Event::Notice(format!("resuming after step {}", progress.step)));
        } else {
            folder.refuse_to_start_over()?;
            adapter::check_start(trainer, job, events)?;
        }
        let progress = resumed.unwrap_or_default();

        let plan = setup::describe(trainer, job, method.name(), progress.step);
        folder.reopen()?;
        settings.write(&folder.path, setup::facts(trainer, pass_tokens))?;
        let logs = Logs::open(&folder.path, &progress.log_bytes, &job.config.logging)?;
        events(Event::Started(plan));
        Steps {
            job,
            trainer,
            method: &mut **method,
            folder,
            logs,
            progress,
            pass_tokens,
            stop: *stop,
            events,
        }
        .run()
    }
}
