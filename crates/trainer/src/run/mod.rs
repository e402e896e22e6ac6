//! The upper level: a config in, an adapter out.

mod adapter;
mod attempts;
mod base;
mod earlier;
pub(crate) mod output;
mod report;
mod setup;
mod steps;

use std::sync::atomic::AtomicBool;

use engine::{Device, Purpose};
use objectives::rewards::Reward;

pub use base::Base;
pub use report::Report;

use crate::config::{changed_options, require_dataset};
use crate::inputs::{ModelSource, ObjectiveSettings, RowSettings};
use crate::job::{Job, Resolved, with_defaults};
use crate::memory::{Budget, Fit, Load};
use crate::methods::{self, OwnRewards, TrainingMethod};
use crate::{Error, Event, Events, Method, Result, TrainConfig};
use attempts::Attempts;
use earlier::EarlierRun;
use output::{Recorder, RunFolder};

/// Training, with the things that a config cannot hold.
pub struct Run<'a> {
    pub(crate) config: &'a TrainConfig,
    pub(crate) method: Option<Box<dyn TrainingMethod + 'a>>,
    pub(crate) stop: Option<&'a AtomicBool>,
    rewards: OwnRewards<'a>,
    base: Option<&'a mut Base>,
}

impl<'a> Run<'a> {
    /// A run of `config`.
    pub fn new(config: &'a TrainConfig) -> Self {
        Self { config, method: None, stop: None, rewards: Vec::new(), base: None }
    }

    /// Trains by a method of your own, in place of the config's.
    pub fn with_method(self, method: impl TrainingMethod + 'a) -> Self {
        Self { method: Some(Box::new(method)), ..self }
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

    /// Trains, or resumes. Making the data first and uploading the result are [`train_with`](crate::train_with)'s.
    pub fn train(self, mut on_event: impl FnMut(Event)) -> Result<Report> {
        let config = self.config;
        for (option, is_asked) in
            [("use-agentic", config.synthetic.use_agentic), ("push", config.publishing.push)]
        {
            if is_asked {
                return Err(Error::option(
                    option,
                    "`Run::train` only trains; give the run to `trainer::train_with`",
                ));
            }
        }
        for option in [changed_options(&config.synthetic), changed_options(&config.publishing)].concat() {
            on_event(Event::Warning(format!("--{option} has no effect on a run that only trains")));
        }
        self.train_on(config, None, &mut on_event)
    }

    /// Trains on `config` in place of its own. `system_prompt` is the one that its rows hold, if they bring one.
    pub(crate) fn train_on(
        self,
        config: &TrainConfig,
        system_prompt: Option<String>,
        on_event: Events<'_>,
    ) -> Result<Report> {
        let is_users_own = self.method.is_some();
        let mut method = match self.method {
            Some(_) if !self.rewards.is_empty() => {
                return Err(Error::Misuse(
                    "`with_reward` is for GRPO; a method of your own holds its rewards".into(),
                ));
            }
            Some(own) => own,
            None => methods::built_in(config.method, self.rewards)?,
        };
        let mut recorder = Recorder::new(on_event);
        let events: Events<'_> = &mut |event| recorder.observe(event);
        // It still chooses the kind of synthetic records.
        if is_users_own && config.method != Method::default() && !config.synthetic.use_agentic {
            events(Event::Warning(format!("--method has no effect, since this run's is {}", method.name())));
        }
        let config = with_defaults(config, &*method, events)?;
        let earlier = EarlierRun::of(&config);
        let (job, mut source, device) = read(config, &mut *method, &earlier, events)?;
        source.system_prompt = system_prompt.or(job.config.data.system_prompt.clone());

        let folder = RunFolder::lock(&job.config, &job.data_files())?;
        let settings = setup::settings(&job, &*method, is_users_own)?;
        let is_same_base = earlier.accepts(&source, &job.config.model, events)?;
        let overwrite = job.config.checkpoints.overwrite;
        if let Some(report) = folder.admit((&settings, &job.data_files()), is_same_base, overwrite, events)? {
            say_finished(&report, &job, events);
            return Ok(report);
        }
        let mut fit = plan(&job, &source, device.0)?;
        // Until its files are here, only its config says which of a quantised checkpoint's layers are packed.
        if source.config.is_quantized() && source.weights_at_hand().is_none() {
            source.weights(events)?;
            fit = plan(&job, &source, device.0)?;
        }
        events(Event::Notice(format!("memory: about {}", fit.parts)));

        // A user's method may call any verb, and so may the next run on a base.
        let samples = job.samples() || is_users_own || self.base.is_some();
        let (purpose, mut own_base) = (Purpose { trains: true, samples }, Base::default());
        recorder.record(&folder, device.1.clone(), |events| {
            let trainer = self.base.unwrap_or(&mut own_base).load(
                source,
                device,
                &job.config.model,
                purpose,
                events,
            )?;
            Attempts { job, trainer, method: &mut *method, folder: &folder, settings, fit, stop: self.stop }
                .run(events)
        })
    }
}

/// Resolves `config`, and reads and checks all that a run needs but the weights.
fn read(
    mut config: TrainConfig,
    method: &mut dyn TrainingMethod,
    earlier: &EarlierRun,
    events: Events<'_>,
) -> Result<(Job, ModelSource, (Device, String))> {
    require_dataset(&config.dataset)?;
    let device = Device::choose(config.model.device)?;
    config.model.dtype = Some(device.0.precision(config.model.dtype)?);
    config.data.legacy_rows |= earlier.has_legacy_rows();
    let mut source = earlier.open(&mut config.model, events)?;
    let config = Resolved::new(config, method.task(), &source, events)?;

    methods::start(method, &config, events)?;
    methods::check_metric(&config, method)?;
    let job = Job::read(config, method, &source, events)?.without_invalid(method, events)?;
    source.rows = Some(RowSettings::of_run(&job.config, method.task(), &job.train, &source.tokenizer)?);
    source.objective =
        ObjectiveSettings::of_run(&job.config.objective, method.name(), |it| method.uses_option(it));
    job.datasets().try_for_each(|dataset| method.check(dataset, &source.tokenizer, events))?;
    Ok((job, source, device))
}

fn plan(job: &Job, source: &ModelSource, device: Device) -> Result<Fit> {
    let budget = Budget::of_job(job, source, Some(device))?;
    let fit = budget.fit(Load::of(&job.config, &job.workload, Some(&job.train)));
    budget.require(&fit).map(|()| fit)
}

fn say_finished(report: &Report, job: &Job, events: Events<'_>) {
    let how = if report.steps < report.planned_steps { "by stopping early" } else { "as planned" };
    events(Event::Notice(format!("this run has already finished {how}, after {} steps", report.steps)));
    if job.scorer.is_some() && report.evaluation.as_ref().is_none_or(|own| own.scores.is_empty()) {
        events(Event::Warning("--score has no effect on a finished run; give it to `temper eval`".into()));
    }
}
