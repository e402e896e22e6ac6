//! Datasets for a model, from files or from the Hub.

use std::path::PathBuf;

use chat_data::{DataOptions, Dataset, Loader, Source as DataSource, Splits, Task, printable};
use models::ModelConfig;

use super::hub_dataset::{EVAL_SPLITS, TRAIN_SPLITS, fetch};
use super::model::ModelSource;
use crate::event::Events;
use crate::{Event, Phase, Result};

pub(crate) const UNLIMITED_TOKENS: usize = 1 << 24;

/// How to read datasets for one model.
pub(crate) struct Reader<'a, Config = ModelConfig> {
    pub source: &'a ModelSource<Config>,
    pub options: &'a DataOptions,
    pub task: Task,
    pub seed: u64,
}

impl Reader<'_> {
    pub fn for_training(&self, train: &[PathBuf], eval: &[PathBuf], events: Events<'_>) -> Result<Splits> {
        let splits = self.splits(train, eval, events)?;
        [&splits.train]
            .into_iter()
            .chain(&splits.eval)
            .try_for_each(|dataset| self.check(dataset, events))?;
        Ok(splits)
    }

    pub fn for_evaluation(&self, paths: &[PathBuf], events: Events<'_>) -> Result<Dataset> {
        let sources = self.evaluation_sources(paths, events)?;
        let dataset = self.loader(events).evaluation_of(&sources)?;
        dataset.summary().notices.iter().for_each(|notice| events(Event::Notice(notice.clone())));
        self.check(&dataset, events)?;
        Ok(dataset)
    }

    fn check(&self, dataset: &Dataset, events: Events<'_>) -> Result<()> {
        let summary = dataset.summary();
        summary.warnings.iter().for_each(|warning| events(Event::Warning(warning.to_string())));
        if let Some(context) = self.source.config.context.filter(|context| summary.longest > *context) {
            let longest = summary.longest;
            events(Event::Warning(format!(
                "the longest example has {longest} tokens, and the model states a context of {context}"
            )));
        }
        self.source.check_token(dataset.max_token())
    }
}

impl<Config> Reader<'_, Config> {
    pub fn splits(&self, train: &[PathBuf], eval: &[PathBuf], events: Events<'_>) -> Result<Splits> {
        let ([train, eval], hub) = (DataSource::for_training(train, eval, self.options)?, &self.source.hub);
        let (train, eval) =
            (fetch(train, TRAIN_SPLITS, hub, events)?, fetch(eval, EVAL_SPLITS, hub, events)?);
        let splits = self.loader(events).splits_of(&train, &eval)?;
        let said = &splits.train.summary().notices;
        let more = splits
            .eval
            .iter()
            .flat_map(|eval| &eval.summary().notices)
            .filter(|notice| !said.contains(notice));
        said.iter().chain(more).for_each(|notice| events(Event::Notice(notice.clone())));
        // A row that lacks a column may pass for one of another shape.
        let shapes = &splits.train.summary().shapes;
        if shapes.len() > 1 && train.iter().all(|source| source.columns.is_none()) {
            let shapes: Vec<_> =
                shapes.iter().map(|(shape, rows)| format!("{rows} {}", printable(shape))).collect();
            events(Event::Warning(format!(
                "the rows are of several shapes: {}; --columns picks one",
                shapes.join(", ")
            )));
        }
        Ok(splits)
    }

    /// The first row of `sources`, which tells what files they stand for, and whether the columns fit.
    pub fn first_row(&self, sources: &[DataSource]) -> chat_data::Result<Dataset> {
        let mut options = self.options.clone();
        (options.eval_split, options.eval_limit, options.skip_invalid) = (None, Some(1), false);
        options.max_length = UNLIMITED_TOKENS;
        Loader::new(&self.source.tokenizer, &options).with_task(self.task).evaluation_of(sources)
    }

    fn loader<'a>(&'a self, events: Events<'a>) -> Loader<'a> {
        Loader::new(&self.source.tokenizer, self.options)
            .with_task(self.task)
            .with_seed(self.seed)
            .with_progress(|progress| {
                events(Event::Progress {
                    phase: Phase::Tokenizing,
                    done: progress.bytes,
                    total: progress.total_bytes,
                });
            })
    }

    /// The datasets of `paths` to evaluate on, or to hold rows out of. Those on the Hub are downloaded.
    pub fn evaluation_sources(&self, paths: &[PathBuf], events: Events<'_>) -> Result<Vec<DataSource>> {
        let splits = if self.options.eval_split.is_some() { TRAIN_SPLITS } else { EVAL_SPLITS };
        fetch(DataSource::for_evaluation(paths, self.options)?, splits, &self.source.hub, events)
    }

    /// The same, to train on.
    pub fn training_sources(&self, paths: &[PathBuf], events: Events<'_>) -> Result<Vec<DataSource>> {
        let [train, _] = DataSource::for_training(paths, &[], self.options)?;
        fetch(train, TRAIN_SPLITS, &self.source.hub, events)
    }
}
