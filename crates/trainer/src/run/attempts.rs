//! Starting or resuming on a loaded model, and trying again after a fault.

use std::sync::atomic::{AtomicBool, Ordering};

use engine::FailureKind;

use super::output::{Checkpoints, Logs, Progress, RunFolder, Settings};
use super::report::Report;
use super::steps::Steps;
use super::{adapter, agreement, setup};
use crate::job::Job;
use crate::memory::Fit;
use crate::methods::TrainingMethod;
use crate::processes::share_failure;
use crate::{Error, Event, Events, Result, Trainer};

/// A run on a loaded model, from its newest checkpoint, as often as its faults and retries allow.
pub(super) struct Attempts<'a> {
    pub job: Job,
    pub trainer: &'a mut Trainer,
    pub method: &'a mut dyn TrainingMethod,
    /// Only the main process has it.
    pub folder: Option<&'a RunFolder>,
    pub settings: Settings,
    pub fit: Fit,
    pub stop: Option<&'a AtomicBool>,
}

impl Attempts<'_> {
    pub fn run(mut self, events: Events<'_>) -> Result<Report> {
        let (allowed, mut retries) = (self.job.config.checkpoints.max_retries, 0);
        let world = self.trainer.world();
        loop {
            let fault = match self.attempt(events) {
                Err(fault) => fault,
                done => return done,
            };
            let kind = share_failure(world, &fault)?.kind;
            let must_stop = self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed));
            if kind >= FailureKind::Lasting || retries >= allowed || world.any(must_stop)? {
                return Err(fault);
            }
            retries += 1;
            if kind == FailureKind::OutOfMemory {
                self.fit.pass_tokens = self.fit.pass_tokens.min(self.fit.load.batch).div_ceil(2);
                if self.job.config.recomputes().is_none() {
                    self.fit.recomputed_layers = self.trainer.source.config.layers;
                }
            }
            events(Event::Warning(format!(
                "{fault}\ntrying again from the last checkpoint ({retries} of {allowed})"
            )));
        }
    }

    fn attempt(&mut self, events: Events<'_>) -> Result<Report> {
        let Self { job, trainer, method, folder, settings, fit, stop, .. } = self;
        // No process gathers sharded weights before all have loaded theirs.
        trainer.world().gather(())?;
        setup::configure(trainer, job, events)?;
        method.begin(trainer, &job.config, events)?;
        let pass_tokens = fit.pass_tokens;
        trainer.engine.pass.recomputed_layers = fit.recomputed_layers;
        trainer.engine.set_moment_storage(fit.storage);
        trainer.engine.cache_limit = job.config.memory.map(|_| fit.parts.activations);

        let resumed = resume(trainer, *folder, events)?;
        if let Some(progress) = &resumed {
            method
                .restore(progress.method.clone())
                .map_err(|cause| Error::file(&job.config.output_dir, cause))?;
            events(Event::Notice(format!("resuming after step {}", progress.step)));
        } else {
            folder.map(RunFolder::refuse_to_start_over).transpose()?;
            adapter::check_start(trainer, job, events)?;
        }
        let progress = resumed.unwrap_or_default();

        let plan = setup::describe(trainer, job, method.name(), progress.step);
        let open = |folder: &RunFolder| {
            folder.reopen()?;
            settings.write(&folder.path, setup::facts(trainer, pass_tokens))?;
            Logs::open(&folder.path, &progress.log_bytes, &job.config.logging)
        };
        let logs = folder.map(open).transpose()?;
        events(Event::Started(plan));
        Steps {
            job,
            trainer,
            method: &mut **method,
            folder: *folder,
            logs,
            progress,
            pass_tokens,
            stop: *stop,
            events,
        }
        .run()
    }
}

/// Puts every process back at the newest checkpoint in the main one's `folder`, if there is one.
fn resume(trainer: &mut Trainer, folder: Option<&RunFolder>, events: Events<'_>) -> Result<Option<Progress>> {
    folder.map(|folder| folder.make_way(events)).transpose()?;
    let newest = folder.map(|folder| Checkpoints(folder).newest(events)).transpose()?.flatten();
    let Some(progress) = trainer.world().broadcast(newest)? else { return Ok(None) };
    let own = folder.map(|folder| Checkpoints(folder).path(progress.step));
    let copy = agreement::copy_to_others(trainer.world(), own.as_deref())?;
    let saved = own.as_deref().or(copy.as_ref().map(|copy| copy.path())).expect("there is one or the other");
    progress.restore(trainer, saved)?;
    Ok(Some(progress))
}
