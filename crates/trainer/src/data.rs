//! Datasets for a model, from files or from the Hub.

use std::path::{Path, PathBuf};

use chat_data::{ChatTokenizer, DataOptions, Dataset, Loader, Splits, Task, printable};
use hub::{HubError, HubOptions};
use models::ModelConfig;

use crate::event::Events;
use crate::run::job::settle;
use crate::source::{Source, hub_event};
use crate::{Event, Phase, Result, TrainConfig, Trainer};

const UNLIMITED_TOKENS: usize = 1 << 24;

/// The examples that a run would get, and the tokenizer to read them with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// The model's tokenizer and chat template.
    pub tokenizer: ChatTokenizer,
    /// The examples. What happened to their rows is in each set's summary.
    pub splits: Splits,
    /// The settings that the run would have, such as the lower limits of a smoke run.
    pub config: TrainConfig,
}

/// Tokenises data exactly as a run does. No weights are downloaded or read.
///
/// ```
/// use trainer::TrainConfig;
///
/// # let (model, chats) = ("tests/fixtures/qwen3", "tests/fixtures/chats.jsonl");
/// # let cache = tempfile::tempdir()?;
/// let mut config = TrainConfig::sft(model, chats);
/// # config.data.dataset_cache_dir = Some(cache.path().into());
/// config.data.eval_split = Some(4.0);
/// let splits = trainer::prepare(&config, |event| eprintln!("{event}"))?.splits;
/// assert_eq!(splits.eval.map(|eval| eval.len()), Some(4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn prepare(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<Prepared> {
    let events: Events<'_> = &mut on_event;
    let mut config = settle(config, events)?;
    let source = Source::open_with(&config.model, None, events, |_| Ok(()))?;
    source.inherit_for_training(&mut config, events)?;
    let reader = Reader {
        source: &source,
        options: &config.data,
        task: config.method.task(),
        seed: config.data_seed(),
    };
    let splits = reader.splits(&config.dataset, &config.eval_dataset, events)?;
    Ok(Prepared { tokenizer: source.tokenizer, splits, config })
}

impl Trainer {
    /// Whether the loaded adapter was trained on plain text, so that its prompts take no chat template.
    pub fn takes_plain_prompts(&self) -> bool {
        self.source.is_plain()
    }

    /// Every prompt of a file, read with the loaded adapter's system prompt and columns unless others are
    /// given.
    pub fn read_prompts(
        &self,
        path: impl Into<PathBuf>,
        system_prompt: Option<&str>,
        columns: Option<chat_data::Columns>,
        mut on_event: impl FnMut(Event),
    ) -> Result<Dataset> {
        let (source, paths, mut options) = (&self.source, [path.into()], DataOptions::default());
        (options.system_prompt, options.max_length) = (system_prompt.map(String::from), UNLIMITED_TOKENS);
        options.columns = columns;
        let options = source.inherit_for_answers(&options, &paths, &mut on_event)?;
        Reader { source, options: &options, task: Task::Prompts, seed: 0 }
            .for_evaluation(&paths, &mut on_event)
    }
}

/// How to read datasets for one model.
pub(crate) struct Reader<'a, Config = ModelConfig> {
    pub source: &'a Source<Config>,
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
        let splits = if self.options.eval_split.is_some() { TRAIN_SPLITS } else { EVAL_SPLITS };
        let paths = self.fetch(paths, splits, events)?;
        let dataset = self.loader(events).for_evaluation(&paths)?;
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
    fn splits(&self, train: &[PathBuf], eval: &[PathBuf], events: Events<'_>) -> Result<Splits> {
        let (train, eval) =
            (self.fetch(train, TRAIN_SPLITS, events)?, self.fetch(eval, EVAL_SPLITS, events)?);
        let splits = self.loader(events).for_training(&train, &eval)?;
        // A row that lacks a column may pass for one of another shape.
        let shapes = &splits.train.summary().shapes;
        if shapes.len() > 1 {
            let shapes: Vec<_> =
                shapes.iter().map(|(shape, rows)| format!("{rows} {}", printable(shape))).collect();
            events(Event::Warning(format!(
                "the rows are of several shapes: {}; --columns picks one",
                shapes.join(", ")
            )));
        }
        Ok(splits)
    }

    /// The first row of local `paths`, which tells what files they stand for, and whether the columns fit.
    pub fn first_row(&self, paths: &[PathBuf]) -> chat_data::Result<Dataset> {
        let mut options = self.options.clone();
        (options.eval_split, options.eval_limit, options.skip_invalid) = (None, Some(1), false);
        options.max_length = UNLIMITED_TOKENS;
        Loader::new(&self.source.tokenizer, &options).with_task(self.task).for_evaluation(paths)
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

    /// `paths`, with each Hub dataset replaced by its files.
    pub fn fetch(&self, paths: &[PathBuf], splits: &[&str], events: Events<'_>) -> Result<Vec<PathBuf>> {
        // `--revision` is the model's.
        let mut options = self.source.hub.clone();
        options.revision = None;
        let mut files = Vec::new();
        for path in paths {
            match HubDataset::named_by(path) {
                Some(dataset) => files.extend(dataset.fetch(splits, &options, events)?),
                None => files.push(path.clone()),
            }
        }
        Ok(files)
    }
}

/// The splits to try, in order, where a Hub dataset's name has none.
pub(crate) const TRAIN_SPLITS: &[&str] = &["train"];
pub(crate) const EVAL_SPLITS: &[&str] = &["validation", "test"];

/// `OWNER/NAME[/SUBSET][:SPLIT]`.
#[derive(Debug, PartialEq)]
struct HubDataset<'a> {
    name: &'a str,
    subset: Option<&'a str>,
    split: Option<&'a str>,
}

impl<'a> HubDataset<'a> {
    /// A mistyped path must fail as a path, and is not sent to a server.
    fn named_by(path: &'a Path) -> Option<Self> {
        const FILE_ENDINGS: [&str; 8] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "gz", "txt"];
        let text = path.to_str()?;
        let (place, split) = text.split_once(':').map_or((text, None), |(place, split)| (place, Some(split)));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file =
            place.rsplit_once('.').is_some_and(|(_, ending)| FILE_ENDINGS.contains(&&*ending.to_lowercase()));
        let (owner, rest) = place.split_once('/')?;
        let subset = rest.split_once('/').map(|(_, subset)| subset);
        let name = &place[..place.len() - subset.map_or(0, |subset| subset.len() + 1)];
        let is_local = is_file || Path::new(owner).exists();
        (!is_local && place.split('/').all(is_name)).then_some(Self { name, subset, split })
    }

    fn fetch(&self, splits: &[&str], options: &HubOptions, events: Events<'_>) -> Result<Vec<PathBuf>> {
        let mut fetch = |split| {
            hub::dataset(self.name, self.subset, split, options, |progress| events(hub_event(progress)))
        };
        let first = fetch(self.split.unwrap_or(splits[0]));
        let may_be_another =
            |error: &HubError| matches!(error, HubError::NoSuchSplit { .. }) || options.local_files_only;
        Ok(match (first, splits.get(1)) {
            (Err(error), Some(second)) if self.split.is_none() && may_be_another(&error) => fetch(second)?,
            (files, _) => files?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_a_path_is_a_hub_name() {
        let named = |text| HubDataset::named_by(Path::new(text)).map(|hub| (hub.name, hub.subset, hub.split));
        assert_eq!(named("owner/set-1.5"), Some(("owner/set-1.5", None, None)));
        assert_eq!(named("owner/set/data/main:test"), Some(("owner/set", Some("data/main"), Some("test"))));
        for path in
            ["train", "data/Train.JSONL", "src/absent", "./a/b", "/a/b", "a/b/", "a/*", "~/a", r"C:\a/b"]
        {
            assert_eq!(named(path), None, "{path}");
        }
    }
}
