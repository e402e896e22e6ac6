//! A config with its defaults resolved and its data read: all of a run but the weights.

mod epochs;
mod resolve;
mod share;
mod token_rows;

use std::path::Path;

use chat_data::{Dataset, Splits};
use engine::World;

pub(crate) use resolve::{Resolved, with_defaults};

use crate::inputs::{ModelSource, Reader};
use crate::methods::score::Scorer;
use crate::methods::{TrainingMethod, Workload};
use crate::{Event, Events, ReportTo, Result, Strategy};
use epochs::Epochs;
pub(crate) use share::Share;

pub(crate) struct Job {
    pub config: Resolved,
    pub workload: Workload,
    pub train: Dataset,
    pub held_out: Option<Dataset>,
    pub scorer: Option<Scorer>,
    pub epochs: Epochs,
    pub steps: u64,
    pub eval_strategy: Strategy,
}

impl Job {
    pub fn read(
        config: Resolved,
        method: &dyn TrainingMethod,
        source: &ModelSource,
        events: Events<'_>,
    ) -> Result<Self> {
        let reader = Reader { source, options: &config.data, task: method.task(), seed: config.data_seed() };
        let Splits { train, eval: held_out, .. } =
            reader.for_training(&config.dataset, &config.eval_dataset, events)?;
        let eval_strategy = config.evaluation.strategy(held_out.is_some())?;
        let (evaluation, logging) = (&config.evaluation, &config.logging);
        for (option, is_idle, lack) in [
            (
                "eval-steps",
                evaluation.eval_steps.is_some() && eval_strategy != Strategy::Steps,
                "held-out data and the steps strategy",
            ),
            (
                "metric-for-best-model",
                evaluation.metric_for_best_model.is_some() && eval_strategy == Strategy::No,
                "evaluations",
            ),
            (
                "logging-dir",
                logging.logging_dir.is_some() && !logging.report_to.contains(&ReportTo::Tensorboard),
                "--report-to tensorboard",
            ),
            ("run-name", logging.run_name.is_some() && !logging.has_tracker(), "--report-to mlflow or wandb"),
        ] {
            if is_idle {
                events(Event::Warning(format!("--{option} has no effect without {lack}")));
            }
        }
        let paths = if config.eval_dataset.is_empty() { &config.dataset } else { &config.eval_dataset };
        let scorer = held_out.as_ref().map(|held_out| {
            Scorer::read(&evaluation.score, (&reader, paths), held_out, &config.objective, events)
        });
        let scorer = scorer.transpose()?.flatten();
        let workload = method.workload(&config);
        let epochs = Epochs::new(&train, &config, &workload)?;
        Ok(Self {
            steps: config.schedule.total_steps(epochs.steps_per_epoch()),
            config,
            workload,
            train,
            held_out,
            scorer,
            epochs,
            eval_strategy,
        })
    }

    /// With `--skip-invalid`, leaves out the rows that `method` cannot use.
    pub fn without_invalid(mut self, method: &dyn TrainingMethod, events: Events<'_>) -> Result<Self> {
        if self.config.data.skip_invalid {
            self.train = method.usable(&self.train, events)?;
            self.held_out = self.held_out.map(|dataset| method.usable(&dataset, events)).transpose()?;
            self.epochs = Epochs::new(&self.train, &self.config, &self.workload)?;
            self.steps = self.config.schedule.total_steps(self.epochs.steps_per_epoch());
        }
        Ok(self)
    }

    /// The part that this process takes of the step that follows `done` steps.
    pub fn share(&mut self, done: u64, world: &World, has_dropout: bool) -> Share {
        // Noise goes by a token's place in the step as dropout does, and sampled groups are put together again.
        let has_noise = self.config.neftune_noise_alpha.is_some_and(|alpha| alpha > 0.0);
        let keeps_order = has_dropout || has_noise || self.workload.sampling.is_some();
        let rules = share::Rules { splits_batches: self.workload.splits_batches, keeps_order };
        let (train, workload) = (&self.train, &self.workload);
        let tokens = |index: usize| workload.tokens(train.example(index).sequence.tokens().len())[0];
        Share::of(&self.epochs.batches(done), tokens, rules, [world.rank(), world.size()])
    }

    /// How many prompts are answered, as a preview, at each evaluation.
    pub fn sample_answers(&self) -> usize {
        self.config.evaluation.sample_answers.unwrap_or(if self.held_out.is_some() { 3 } else { 0 })
    }

    /// Whether the model generates: for its method, a score or a preview.
    pub fn samples(&self) -> bool {
        self.workload.sampling.is_some() || self.scorer.is_some() || self.sample_answers() > 0
    }

    pub fn datasets(&self) -> impl Iterator<Item = &Dataset> {
        [&self.train].into_iter().chain(&self.held_out)
    }

    pub fn data_files(&self) -> Vec<&Path> {
        self.datasets().flat_map(|dataset| &dataset.summary().files).map(|file| file.as_path()).collect()
    }
}
