//! Datasets for a model.

use std::path::PathBuf;

use chat_data::{DataOptions, Dataset, Loader, Splits, Task};

use crate::event::Events;
use crate::source::Source;
use crate::{Event, Phase, Result};

/// How to read datasets for one model.
pub(crate) struct Reader<'a> {
    pub source: &'a Source,
    pub options: &'a DataOptions,
    pub task: Task,
    pub seed: u64,
}

impl Reader<'_> {
    pub fn for_training(&self, train: &[PathBuf], eval: &[PathBuf], events: Events<'_>) -> Result<Splits> {
        let splits = self.loader(events).for_training(train, eval)?;
        [&splits.train]
            .into_iter()
            .chain(&splits.eval)
            .try_for_each(|dataset| self.check(dataset, events))?;
        Ok(splits)
    }

    pub fn for_evaluation(&self, paths: &[PathBuf], events: Events<'_>) -> Result<Dataset> {
        let dataset = self.loader(events).for_evaluation(paths)?;
        self.check(&dataset, events)?;
        Ok(dataset)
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
