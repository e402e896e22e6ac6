//! The upper level: a config in, an adapter out.

mod adapter;
mod earlier;
mod epochs;
pub(crate) mod job;
mod scripts;
mod setup;
mod steps;

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use chat_data::SpecialTokens;
use objectives::rewards::Reward;
use serde::{Deserialize, Serialize};

use crate::budget::Fit;
use crate::device::Device;
use crate::event::Events;
use crate::lineage::RowSettings;
use crate::methods::{self, Learner, OwnRewards};
use crate::output::{Checkpoints, Journal, Logs, RunFolder, Settings};
use crate::publishing::Destination;
use crate::source::Source;
use crate::{Error, Evaluation, Event, ModelOptions, Result, TrainConfig, Trainer, plan, score, synthesis};
use earlier::Earlier;
use job::Job;
use steps::Steps;

/// What a finished run made. It is `run_metrics.json` too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The adapter in PEFT's format, with the tokenizer.
    pub adapter_dir: PathBuf,
    /// The optimiser steps taken.
    pub steps: u64,
    /// The steps that there would have been without early stopping.
    pub planned_steps: u64,
    /// The step that the adapter is from.
    pub adapter_step: u64,
    /// The step that evaluated best.
    pub best_step: Option<u64>,
    /// The mean of all steps' losses.
    pub train_loss: f64,
    /// The tokens read.
    pub num_tokens: u64,
    /// The seconds from the first step to the last, without the time between one part and the next.
    pub elapsed_s: f64,
    /// The adapter's result on held-out data, if there was any.
    pub evaluation: Option<Evaluation>,
}

/// Runs `config`, or resumes it. Its options, model and data are all checked before the first step.
pub fn train(config: &TrainConfig, on_event: impl FnMut(Event)) -> Result<Report> {
    Run::new(config).train(on_event)
}

/// [`train`], with the things that a config cannot hold.
pub struct Run<'a> {
    config: &'a TrainConfig,
    rewards: OwnRewards<'a>,
    stop: Option<&'a AtomicBool>,
    base: Option<&'a mut Base>,
}

/// Keeps a model loaded from one [`Run`] to the next.
#[derive(Default)]
pub struct Base(Option<(ModelOptions, Trainer)>);

impl<'a> Run<'a> {
    /// A run of `config`.
    pub fn new(config: &'a TrainConfig) -> Self {
        Self { config, rewards: Vec::new(), stop: None, base: None }
    }

    /// Adds a reward of your own to GRPO's.
    pub fn with_reward(mut self, reward: impl Reward + 'a, weight: f64) -> Self {
        self.rewards.push((Box::new(reward), weight));
        self
    }

    /// Once `stop` is set, the run finishes its step, saves, and returns [`Error::Stopped`].
    pub fn with_stop(self, stop: &'a AtomicBool) -> Self {
        Self { stop: Some(stop), ..self }
    }

    /// Uses the model in `base` if it is the one that the config names, and leaves it there.
    pub fn with_base(self, base: &'a mut Base) -> Self {
        Self { base: Some(base), ..self }
    }

    /// Trains; before that it makes the data, and afterwards uploads the result, if the config asks.
    pub fn train(self, mut on_event: impl FnMut(Event)) -> Result<Report> {
        self.config.validate_settings()?;
        let destination = Destination::check(self.config, &mut on_event)?;
        let config = synthesis::supply(self.config, self.stop, &mut on_event)?;
        let Self { rewards, stop, base, .. } = self;
        let report = Run { config: &config, rewards, stop, base }.fit(&mut on_event)?;
        if let Some(destination) = destination {
            destination.publish(&config, &report, &mut on_event)?;
        }
        Ok(report)
    }

    fn fit(self, on_event: Events<'_>) -> Result<Report> {
        // What happens before the folder is ours is recorded once it is.
        let mut early = Vec::new();
        let events: Events<'_> = &mut |event| {
            early.extend((!matches!(event, Event::Progress { .. })).then(|| event.clone()));
            on_event(event);
        };
        let mut config = job::settle(self.config, events)?;
        let sizes = (config.seed, config.per_device_train_batch_size);
        let options = score::method_options(config.method, &config.objective, &config.evaluation.score);
        let mut learner = methods::learner(config.method, &options, self.rewards, sizes, events)?;
        check_metric(&config, &*learner)?;
        let device = Device::choose(config.model.device)?;
        config.model.dtype = Some(device.0.precision(config.model.dtype)?);
        let earlier = Earlier::of(&config);
        config.data.legacy_rows |= earlier.has_legacy_rows();
        let mut source = earlier.open(&mut config.model, events)?;
        let job = Job::read(config, &source, events)?.without_invalid(&*learner, events)?;
        source.system_prompt = crate::synthesis::system_prompt(&job.config);
        source.rows = Some(RowSettings::of_run(&job.config, &job.train, &source.tokenizer)?);
        for dataset in job.datasets() {
            learner.check(
                dataset,
                &|tokens| Ok(source.tokenizer.decode(tokens, SpecialTokens::Keep)?),
                events,
            )?;
        }

        let (folder, settings) = (RunFolder::lock(&job.config, &job.data_files())?, job.settings()?);
        let is_same_base = earlier.accepts(&source, &job.config.model, events)?;
        if let Some(report) = folder.admit(
            (&settings, &job.data_files()),
            is_same_base,
            job.config.checkpoints.overwrite,
            events,
        )? {
            let how = if report.steps < report.planned_steps { "by stopping early" } else { "as planned" };
            events(Event::Notice(format!(
                "this run has already finished {how}, after {} steps",
                report.steps
            )));
            if job.scorer.is_some() && report.evaluation.as_ref().is_none_or(|own| own.scores.is_empty()) {
                events(Event::Warning(
                    "--score has no effect on a finished run; give it to `temper eval`".into(),
                ));
            }
            return Ok(report);
        }
        let budget = plan::budget(&job.config, &source.config, Some(device.0))?;
        let load = plan::load(&job.config, Some(&job));
        let fit = budget.fit(load);
        budget.require(&fit)?;
        events(Event::Notice(format!("memory: about {}", fit.parts)));

        let mut journal = Journal::new(&folder.path, device.1.clone());
        if !folder.holds_replaced_run() {
            early.drain(..).try_for_each(|event| journal.observe(&event))?;
        }
        let (mut is_journal_whole, mut has_stepped) = (true, false);
        let events: Events<'_> = &mut |event| {
            has_stepped |= matches!(event, Event::Step(_));
            if folder.holds_replaced_run() {
                early.extend((!matches!(event, Event::Progress { .. })).then(|| event.clone()));
                return on_event(event);
            }
            // The metrics and checkpoints report their own faults; this one need not stop the run.
            if let Err(fault) =
                early.drain(..).chain([event.clone()]).try_for_each(|event| journal.observe(&event))
                && std::mem::take(&mut is_journal_whole)
            {
                on_event(Event::Warning(fault.to_string()));
            }
            on_event(event);
        };

        let mut own_base = Base::default();
        let result =
            self.base.unwrap_or(&mut own_base).load(source, device, &job.config.model, events).and_then(
                |trainer| {
                    Attempts {
                        job,
                        trainer,
                        learner: &mut *learner,
                        folder: &folder,
                        settings,
                        fit,
                        batch_tokens: load.batch,
                        stop: self.stop,
                    }
                    .run(events)
                },
            );
        if folder.holds_replaced_run() {
            return result;
        }
        let closed = journal.close(result.as_ref().err());
        if result.is_err()
            && !has_stepped
            && let Err(fault) = folder.put_back(on_event)
        {
            on_event(Event::Warning(format!("the earlier run could not be put back: {fault}")));
        }
        result.and_then(|report| closed.map(|()| report))
    }
}

fn check_metric(config: &TrainConfig, learner: &dyn Learner) -> Result<()> {
    let metric = config.evaluation.metric();
    let names = [learner.metric_names(), score::metric_names(&config.evaluation.score)?].concat();
    if metric == "loss" || names.iter().any(|name| name == metric) {
        return Ok(());
    }
    Err(Error::option(
        "metric-for-best-model",
        format!("there is no {metric:?}; there are loss, {}", names.join(", ")),
    ))
}

impl Base {
    fn load(
        &mut self,
        source: Source,
        device: (Device, String),
        options: &ModelOptions,
        events: Events<'_>,
    ) -> Result<&mut Trainer> {
        // Each run loads its own adapter, and its template is no part of the weights.
        let mut weights = ModelOptions { adapter: None, inherit: None, ..options.clone() };
        (weights.template, weights.given) = Default::default();
        let found = source.fingerprint(events)?;
        let is_same = |(loaded, trainer): &(ModelOptions, Trainer)| {
            *loaded == weights && trainer.source.base.found() == Some(found)
        };
        let trainer = match self.0.take().filter(is_same) {
            Some((_, mut trainer)) => {
                trainer.source = Source { quantization: trainer.source.quantization, ..source };
                trainer
            }
            None => Trainer::from_source(source, device, &weights, events)?,
        };
        Ok(&mut self.0.insert((weights, trainer)).1)
    }
}

/// A run on a loaded model, from its newest checkpoint, as often as its faults and retries allow.
struct Attempts<'a> {
    job: Job,
    trainer: &'a mut Trainer,
    learner: &'a mut dyn Learner,
    folder: &'a RunFolder,
    settings: Settings,
    fit: Fit,
    /// The tokens of the largest batch.
    batch_tokens: usize,
    stop: Option<&'a AtomicBool>,
}

impl Attempts<'_> {
    fn run(mut self, events: Events<'_>) -> Result<Report> {
        let (allowed, mut retries) = (self.job.config.checkpoints.max_retries, 0);
        loop {
            match self.attempt(events) {
                Err(fault) if fault.may_pass() && retries < allowed => {
                    retries += 1;
                    if matches!(fault, Error::OutOfMemory { .. }) {
                        self.fit.pass_tokens = self.fit.pass_tokens.min(self.batch_tokens).div_ceil(2);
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
        let Self { job, trainer, learner, folder, settings, fit, stop, .. } = self;
        setup::configure(trainer, job, events)?;
        learner.begin(trainer, events)?;
        let pass_tokens = fit.pass_tokens;
        trainer.pass.recomputed_layers = fit.recomputed_layers;
        trainer.engine.keep_optimizer_state(fit.keeping);

        folder.make_way(events)?;
        let checkpoints = Checkpoints(folder);
        let resumed = checkpoints.newest(events)?;
        if let Some(progress) = &resumed {
            checkpoints.restore(trainer, progress)?;
            learner.restore(progress.method.clone()).map_err(|cause| Error::file(&folder.path, cause))?;
            events(Event::Notice(format!("resuming after step {}", progress.step)));
        } else {
            folder.refuse_to_start_over()?;
            adapter::check_start(trainer, job, events)?;
        }
        let progress = resumed.unwrap_or_default();

        let plan = setup::describe(trainer, job, progress.step);
        folder.reopen()?;
        settings.write(&folder.path, setup::facts(trainer, pass_tokens))?;
        let logs = Logs::open(&folder.path, &progress.log_bytes, &job.config.logging)?;
        events(Event::Started(plan));
        Steps {
            job,
            trainer,
            learner: &mut **learner,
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
