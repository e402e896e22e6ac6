//! A command's data options, with what is unset taken from its adapter.

use std::path::PathBuf;

use chat_data::{DataError, DataOptions, Task};
use serde_json::{Value, json};

use super::datasets::Reader;
use super::model::ModelSource;
use super::rows::hash_of;
use crate::event::Events;
use crate::text::flag;
use crate::{Event, Result, TrainConfig};

/// What a command will do with its files.
#[derive(Clone, Copy)]
enum Purpose {
    Training { has_held_out_files: bool },
    Evaluation,
    Answering,
}

impl<Config> ModelSource<Config> {
    /// `options` and the split's `seed`, for measuring on `paths`, with what is unset taken from the adapter.
    /// Of the very files that the adapter's run split, only the held-out rows are then read.
    pub fn inherit(
        &self,
        (options, seed): (&DataOptions, Option<u64>),
        task: Task,
        paths: &[PathBuf],
        events: Events<'_>,
    ) -> Result<(DataOptions, Option<u64>)> {
        self.inherit_for(Purpose::Evaluation, (options, seed), task, paths, events)
    }

    /// The same, for answering every prompt of `paths`.
    pub fn inherit_for_answers(
        &self,
        options: &DataOptions,
        paths: &[PathBuf],
        events: Events<'_>,
    ) -> Result<DataOptions> {
        Ok(self.inherit_for(Purpose::Answering, (options, None), Task::Prompts, paths, events)?.0)
    }

    /// The same, for a run. It holds out the rows that the adapter's run did, if it has the same files.
    pub fn inherit_for_training(
        &self,
        config: &mut TrainConfig,
        task: Task,
        events: Events<'_>,
    ) -> Result<()> {
        let has_held_out_files = !config.eval_dataset.is_empty() || config.data.dataset_test_split.is_some();
        let purpose = Purpose::Training { has_held_out_files };
        let given = (&config.data, config.data_seed);
        (config.data, config.data_seed) = self.inherit_for(purpose, given, task, &config.dataset, events)?;
        // So that a run is the same whether or not the default was typed.
        config.data_seed = config.data_seed.filter(|seed| *seed != config.seed);
        Ok(())
    }

    fn inherit_for(
        &self,
        purpose: Purpose,
        (given, given_seed): (&DataOptions, Option<u64>),
        task: Task,
        paths: &[PathBuf],
        events: Events<'_>,
    ) -> Result<(DataOptions, Option<u64>)> {
        let (mut options, mut seed) = (given.clone(), given_seed);
        options.system_prompt = options.system_prompt.or(self.system_prompt.clone());
        if let Some(trained) = &self.rows {
            trained.fill(&mut options, task, |name| self.given.contains(name));
            let may_split =
                matches!(purpose, Purpose::Evaluation | Purpose::Training { has_held_out_files: false });
            let split = trained.split.as_ref().filter(|_| may_split);
            let has_its_columns = options.columns.is_some() && options.columns == trained.columns;
            let mut files = None;
            if !paths.is_empty() && (has_its_columns || split.is_some()) {
                let is_whole = !matches!(purpose, Purpose::Training { .. }) && options.eval_split.is_none();
                let reader = Reader { source: self, options: &options, task, seed: 0 };
                let sources = match is_whole {
                    true => reader.evaluation_sources(paths, events)?,
                    false => reader.training_sources(paths, events)?,
                };
                let first_row = reader.first_row(&sources);
                if has_its_columns && first_row.as_ref().is_err_and(lacks_a_column) {
                    events(Event::Notice(
                        "the data lacks the adapter's --columns, so it is read by its own".into(),
                    ));
                    options.columns = None;
                }
                // Any other fault is reported when the data is read.
                let found = first_row.map_or(paths.to_vec(), |row| row.summary().files.clone());
                files = split.and_then(|_| hash_of(&found).ok());
            }
            if let Some(split) = split {
                let is_same_data = files.is_some() && files == split.files;
                if is_same_data {
                    options.eval_split = options.eval_split.or(Some(split.size));
                    options.legacy_rows |= self.has_legacy_rows;
                    options.skip_invalid |= split.skip_invalid && !self.given.contains("skip-invalid");
                }
                if !is_same_data && options.eval_split.is_none() && matches!(purpose, Purpose::Evaluation) {
                    events(Event::Notice(
                        "these are not the files that the adapter's run split, so every row is measured, even \
                         one that it was trained on"
                            .into(),
                    ));
                }
                seed = seed.or(options.eval_split.and(Some(split.seed)));
                if is_same_data && (options.eval_split, seed) != (Some(split.size), Some(split.seed)) {
                    events(Event::Warning(format!(
                        "the adapter's run held out --eval-split {} with --data-seed {}, so it may have been \
                         trained on rows that this split holds out",
                        split.size, split.seed
                    )));
                }
            }
        }
        if matches!(purpose, Purpose::Evaluation) && options.eval_split.is_some() {
            options.legacy_rows |= self.has_legacy_rows;
        }
        report((given, given_seed), (&options, seed), events);
        Ok((options, seed))
    }
}

fn lacks_a_column(fault: &DataError) -> bool {
    fault.to_string().contains("--columns names")
}

/// Says which options came from the adapter.
fn report(given: (&DataOptions, Option<u64>), taken: (&DataOptions, Option<u64>), events: Events<'_>) {
    let [given, taken] = [given, taken].map(|(options, seed)| {
        let mut fields = json!(options);
        fields["data_seed"] = json!(seed);
        fields
    });
    let (mut flags, mut others) = (Vec::new(), Vec::new());
    let is_inherited = |(name, value): &(&String, &Value)| given[name] != **value && !value.is_null();
    for (name, value) in taken.as_object().into_iter().flatten().filter(is_inherited) {
        match name.as_str() {
            "system_prompt" => others.push("its system prompt".to_owned()),
            "legacy_rows" => others.push("a split row by row".to_owned()),
            _ => flags.push(flag(name, value)),
        }
    }
    // The flags come last and together, so that they can be pasted.
    others.extend((!flags.is_empty()).then(|| flags.join(" ")));
    if !others.is_empty() {
        events(Event::Notice(format!("as the adapter was trained: {}", others.join(", and "))));
    }
}
