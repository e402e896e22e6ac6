//! How an adapter's rows became tokens, which later commands take as their defaults.

use std::path::{Path, PathBuf};

use chat_data::{ChatTokenizer, Columns, DataError, DataOptions, Dataset, LossOn, Message};
use chat_data::{SpecialTokens, Task, Truncation};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use crate::data::Reader;
use crate::event::Events;
use crate::output::{checksum, run_config};
use crate::source::Source;
use crate::{Event, Result, TrainConfig};

/// The examples that are looked at to tell plain text from chats.
const SAMPLED_EXAMPLES: usize = 256;

/// Part of an adapter's record, which is uploaded with it. So it holds no row, and no path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowSettings {
    method: Task,
    /// Whether the examples were plain text, with no chat template.
    pub plain: bool,
    /// Whether they had a prompt before what was learnt, as raw text has not.
    #[serde(default)]
    pub prompted: bool,
    columns: Option<Columns>,
    #[serde(default)]
    ignore_columns: Vec<String>,
    max_length: usize,
    truncation: Truncation,
    loss_on: LossOn,
    split_turns: bool,
    default_rejected: Option<String>,
    #[serde(default)]
    pub legacy_rows: bool,
    pub split: Option<Split>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Split {
    size: f64,
    pub seed: u64,
    skip_invalid: bool,
    /// A hash of the files that were split.
    files: Option<String>,
}

fn hash_of(files: &[PathBuf]) -> Result<String> {
    let checksums = files.iter().map(|file| checksum(file)).collect::<Result<String>>()?;
    Ok(format!("{:032x}", xxh3_128(checksums.as_bytes())))
}

/// Goes by the tokens, since a `text` column may hold chats that were templated beforehand.
fn is_plain(train: &Dataset, tokenizer: &ChatTokenizer) -> Result<bool> {
    const QUESTION: &str = "A-QUESTION";
    let prompt = tokenizer.prompt(&[Message::user(QUESTION)]).unwrap_or_default();
    let prompt = tokenizer.decode(&prompt, SpecialTokens::Keep)?;
    let after_question = prompt.rsplit_once(QUESTION).and_then(|(_, after)| after.split_whitespace().next());
    let Some(marker) = after_question else { return Ok(false) };
    for index in (0..train.len()).step_by(train.len().div_ceil(SAMPLED_EXAMPLES)) {
        let sequence = train.example(index).sequence;
        // Plain text ends with EOS, which may be that marker too.
        let tokens = match sequence.tokens() {
            [before @ .., last] if tokenizer.stop_tokens().contains(last) => before,
            all => all,
        };
        if tokenizer.decode(tokens, SpecialTokens::Keep)?.contains(marker) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl RowSettings {
    fn of_config(config: &TrainConfig) -> Self {
        let (data, seed) = (&config.data, config.data_seed());
        Self {
            method: config.method.task(),
            plain: false,
            prompted: false,
            columns: data.columns.clone(),
            ignore_columns: data.ignore_columns.clone(),
            max_length: data.max_length,
            truncation: data.truncation,
            loss_on: data.loss_on,
            split_turns: data.split_turns,
            default_rejected: data.default_rejected.clone(),
            legacy_rows: data.legacy_rows,
            split: data.eval_split.map(|size| Split {
                size,
                seed,
                skip_invalid: data.skip_invalid,
                files: None,
            }),
        }
    }

    pub fn of_run(config: &TrainConfig, train: &Dataset, tokenizer: &ChatTokenizer) -> Result<Self> {
        let mut settings = Self { plain: is_plain(train, tokenizer)?, ..Self::of_config(config) };
        settings.prompted = train.example(0).sequence.prompt_len() > 1;
        if let Some(split) = &mut settings.split {
            split.files = Some(hash_of(&train.summary().files)?);
        }
        Ok(settings)
    }

    /// For an earlier adapter, whose record has none: those of the run that it lies in.
    pub fn of_run_around(adapter: &Path) -> Option<Self> {
        run_config(adapter).map(|config| Self::of_config(&config))
    }

    /// Fills in what does not depend on the files. `is_given` knows the options that were given their default.
    fn fill(&self, options: &mut DataOptions, task: Task, is_given: impl Fn(&str) -> bool) {
        let (usual, is_same_task) = (DataOptions::default(), task == self.method);
        options.columns = options.columns.take().or(self.columns.clone());
        if options.ignore_columns.is_empty() {
            options.ignore_columns.clone_from(&self.ignore_columns);
        }
        let has_length = options.max_length != usual.max_length
            || is_given("max-length")
            || task == Task::Prompts && is_given("max-prompt-length");
        // A limit on prompts alone would cut the answers of another method.
        if !has_length && (is_same_task || self.max_length > usual.max_length) {
            options.max_length = self.max_length;
        }
        if !is_same_task {
            return;
        }
        if options.truncation == usual.truncation && !is_given("truncation") {
            options.truncation = self.truncation;
        }
        // Either of these two limits the other.
        let has_mask = (options.loss_on, options.split_turns) != (usual.loss_on, usual.split_turns);
        if !has_mask && !is_given("loss-on") {
            options.loss_on = self.loss_on;
        }
        if !has_mask && !is_given("split-turns") && options.loss_on == self.loss_on {
            options.split_turns = self.split_turns;
        }
        options.default_rejected = options.default_rejected.take().or(self.default_rejected.clone());
    }
}

/// What a command will do with its files.
#[derive(Clone, Copy)]
enum Purpose {
    Training { has_held_out_files: bool },
    Evaluation,
    Answering,
}

impl<Config> Source<Config> {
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
    pub fn inherit_for_training(&self, config: &mut TrainConfig, events: Events<'_>) -> Result<()> {
        let has_held_out_files = !config.eval_dataset.is_empty() || config.data.dataset_test_split.is_some();
        let purpose = Purpose::Training { has_held_out_files };
        let given = (&config.data, config.data_seed);
        (config.data, config.data_seed) =
            self.inherit_for(purpose, given, config.method.task(), &config.dataset, events)?;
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
    let describe = |(name, value): (&String, &Value)| match name.as_str() {
        "system_prompt" => "its system prompt".to_owned(),
        "legacy_rows" => "a split row by row".to_owned(),
        _ => format!("--{} {value}", name.replace('_', "-")),
    };
    let is_inherited = |(name, value): &(&String, &Value)| given[name] != **value && !value.is_null();
    let inherited: Vec<_> =
        taken.as_object().into_iter().flatten().filter(is_inherited).map(describe).collect();
    if !inherited.is_empty() {
        events(Event::Notice(format!("as the adapter was trained: {}", inherited.join(", "))));
    }
}
