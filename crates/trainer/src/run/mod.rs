//! The upper level: a config in, an adapter out.

mod adapter;
mod agreement;
mod attempts;
mod base;
mod earlier;
mod names;
pub(crate) mod output;
mod report;
mod setup;
mod steps;
mod trackers;

use std::sync::atomic::AtomicBool;

use engine::{Device, Purpose, World};
use objectives::rewards::Reward;

pub use base::Base;
pub use report::Report;

use crate::config::{changed_options, require_dataset};
use crate::inputs::{ModelSource, ObjectiveSettings, RowSettings};
use crate::job::{Job, Resolved, with_defaults};
use crate::memory::{Budget, Fit, Load};
use crate::methods::{self, Extensions, TrainingMethod};
use crate::processes::{self, Task, in_turns};
use crate::{Environment, Error, Event, Events, Method, Result, TrainConfig};
use attempts::Attempts;
use earlier::EarlierRun;
use output::{Recorder, RunFolder};
use trackers::Trackers;

/// Training, with the things that a config cannot hold.
pub struct Run<'a> {
    pub(crate) config: &'a TrainConfig,
    pub(crate) method: Option<Box<dyn TrainingMethod + 'a>>,
    pub(crate) stop: Option<&'a AtomicBool>,
    extensions: Extensions<'a>,
    base: Option<&'a mut Base>,
}

impl<'a> Run<'a> {
    /// A run of `config`.
    pub fn new(config: &'a TrainConfig) -> Self {
        Self { config, method: None, stop: None, extensions: Extensions::default(), base: None }
    }

    /// Trains by a method of your own, in place of the config's.
    pub fn with_method(self, method: impl TrainingMethod + 'a) -> Self {
        Self { method: Some(Box::new(method)), ..self }
    }

    /// Adds a reward of your own to GRPO's.
    pub fn with_reward(mut self, reward: impl Reward + 'a, weight: f64) -> Self {
        self.extensions.rewards.push((Box::new(reward), weight));
        self
    }

    /// Has GRPO's completions take turns with tools, each in an [`Environment`] that `factory` makes.
    pub fn with_environment<E: Environment + 'a>(mut self, mut factory: impl FnMut() -> E + 'a) -> Self {
        self.extensions.environment = Some(Box::new(move || Box::new(factory())));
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
        require_dataset(&config.dataset)?;
        if !processes::must_launch(&config.parallel)? {
            return processes::together(
                (&config.model, &config.parallel),
                on_event,
                |world, device, events| self.train_among(world, device, (config, system_prompt), events),
            );
        }
        if self.method.is_some() || !self.extensions.is_empty() {
            let cause = "the processes that it starts get only the config; with a method or a reward of your own, \
                         start your program with torchrun or mpiexec";
            return Err(Error::option("nproc-per-node", cause));
        }
        let folder = with_defaults(config, &*config.method.implementation(), &mut drop)?.output_dir;
        let (task, mut has_started) = (Task::Train { config: config.clone(), system_prompt }, false);
        let result = processes::launch(task, self.stop, &mut |event| {
            has_started |= matches!(event, Event::Started(_));
            on_event(event);
        });
        if let Err(lost @ Error::Lost(_)) = &result
            && has_started
            && let Err(unwritten) = output::record_loss(&folder, lost)
        {
            on_event(Event::Warning(unwritten.to_string()));
        }
        result
    }

    /// Trains as one of `world`'s processes.
    fn train_among(
        self,
        world: &'static World,
        device: (Device, String),
        (config, system_prompt): (&TrainConfig, Option<String>),
        on_event: Events<'_>,
    ) -> Result<Report> {
        let is_users_own = self.method.is_some();
        let mut method = match self.method {
            Some(_) if !self.extensions.is_empty() => {
                return Err(Error::Misuse(
                    "`with_reward` and `with_environment` are for GRPO, and not for a method of your own"
                        .into(),
                ));
            }
            Some(own) => own,
            None => methods::built_in(config.method, self.extensions)?,
        };
        let mut recorder = Recorder::new(on_event);
        let events: Events<'_> = &mut |event| recorder.observe(event);
        // It still chooses the kind of synthetic records.
        if is_users_own && config.method != Method::default() && !config.synthetic.use_agentic {
            events(Event::Warning(format!("--method has no effect, since this run's is {}", method.name())));
        }
        let mut config = with_defaults(config, &*method, events)?;
        let trackers =
            in_turns(world, events, |_| world.is_main().then(|| Trackers::new(&config)).transpose())?;
        let earlier = EarlierRun::of(&config, world)?;
        earlier.share_time(&mut config.model, world)?;
        let (job, mut source) =
            in_turns(world, events, |events| read(config, &mut *method, &earlier, device.0, events))?;
        source.system_prompt = system_prompt.or(job.config.data.system_prompt.clone());

        let folder = world.is_main().then(|| RunFolder::lock(&job.config, &job.data_files())).transpose()?;
        let settings = setup::settings(&job, &*method, is_users_own)?;
        let finished = in_turns(world, events, |events| {
            let Some(folder) = &folder else { return Ok(None) };
            let is_same_base = earlier.accepts(&source, &job.config.model, events)?;
            folder.admit(
                (&settings, &job.data_files()),
                is_same_base,
                job.config.checkpoints.overwrite,
                events,
            )
        })?;
        if let Some(report) = world.broadcast(finished)? {
            say_finished(&report, &job, events);
            if let Some(mut trackers) = trackers {
                trackers.start(&job.config.output_dir, events);
                trackers.finish(None, events);
            }
            return Ok(report);
        }
        let fit = in_turns(world, events, |events| {
            let fit = plan(&job, &source, device.0)?;
            let is_unknown = source.config.is_quantized() && source.weights_at_hand().is_none();
            if is_unknown || world.size() > 1 {
                source.weights(events)?;
            }
            // Until its files are here, only its config says which of a quantised checkpoint's layers are packed.
            if is_unknown { plan(&job, &source, device.0) } else { Ok(fit) }
        })?;
        agreement::require_same(world, &settings, &source, events)?;
        let fit = agreement::common_fit(world, fit)?;
        events(Event::Notice(format!("memory: about {}", fit.parts)));

        // A user's method may call any verb, and so may the next run on a base.
        let samples = job.samples() || is_users_own || self.base.is_some();
        let (purpose, mut own_base) = (Purpose { trains: true, samples }, Base::default());
        let (description, folder) = (device.1.clone(), folder.as_ref());
        let work = |events: Events<'_>| {
            let options = job.config.model.spread_by(&job.config.parallel);
            let trainer =
                self.base.unwrap_or(&mut own_base).load(source, device, &options, purpose, events)?;
            trainer.engine.world = world;
            Attempts { job, trainer, method: &mut *method, folder, settings, fit, stop: self.stop }
                .run(events)
        };
        match folder.zip(trackers) {
            Some((folder, trackers)) => recorder.record((folder, trackers), description, work),
            None => work(events),
        }
    }
}

/// Resolves `config`, and reads and checks all that a run needs but the weights.
fn read(
    mut config: TrainConfig,
    method: &mut dyn TrainingMethod,
    earlier: &EarlierRun,
    device: Device,
    events: Events<'_>,
) -> Result<(Job, ModelSource)> {
    config.data.legacy_rows |= earlier.has_legacy_rows();
    let mut source = earlier.open(&mut config.model, events)?;
    config.model.dtype = Some(device.precision_for(&source.config, config.model.dtype)?);
    let config = Resolved::new(config, method.task(), &source, events)?;

    methods::start(method, &config, events)?;
    methods::check_metric(&config, method)?;
    let job = Job::read(config, method, &source, events)?.without_invalid(method, events)?;
    source.rows = Some(RowSettings::of_run(&job.config, method.task(), &job.train, &source.tokenizer)?);
    source.objective =
        ObjectiveSettings::of_run(&job.config.objective, method.name(), |it| method.uses_option(it));
    job.datasets().try_for_each(|dataset| method.check(dataset, &source.tokenizer, events))?;
    Ok((job, source))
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
