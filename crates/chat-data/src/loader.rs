//! The way in: paths to datasets.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::find::{self, Role};
use crate::prepare::{self, Input, Progress};
use crate::store::Store;
use crate::{ChatTokenizer, DataError, DataOptions, Dataset, Result, Source, Task};
use crate::{cache, hold_out, mix, truncate};

/// A training set, and the evaluation set if there is one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Splits {
    /// What to train on.
    pub train: Dataset,
    /// What to evaluate on.
    pub eval: Option<Dataset>,
}

/// Turns files into datasets.
///
/// A path is a file, a glob, a folder, or the JSON of a [`Source`].
pub struct Loader<'a> {
    tokenizer: &'a ChatTokenizer,
    options: &'a DataOptions,
    task: Task,
    seed: u64,
    progress: Box<dyn FnMut(Progress) + 'a>,
}

impl<'a> Loader<'a> {
    /// A loader for supervised fine-tuning.
    pub fn new(tokenizer: &'a ChatTokenizer, options: &'a DataOptions) -> Self {
        Self { tokenizer, options, task: Task::default(), seed: 0, progress: Box::new(|_| {}) }
    }

    /// Sets what the examples are for.
    #[must_use]
    pub fn with_task(mut self, task: Task) -> Self {
        self.task = task;
        self
    }

    /// Sets the seed that chooses the rows of [`DataOptions::eval_split`].
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Calls `progress`, on this thread, every few thousand rows.
    #[must_use]
    pub fn with_progress(mut self, progress: impl FnMut(Progress) + 'a) -> Self {
        self.progress = Box::new(progress);
        self
    }

    /// Loads a training set. Its evaluation set comes from `eval`, [`DataOptions::eval_split`] or
    /// [`DataOptions::dataset_test_split`]; or else from the validation files of a folder in `train`.
    pub fn for_training<P: AsRef<Path>>(&mut self, train: &[P], eval: &[P]) -> Result<Splits> {
        let [train, eval] = Source::for_training(train, eval, self.options)?;
        self.splits_of(&train, &eval)
    }

    /// Loads an evaluation set alone: the rows that [`DataOptions::eval_split`] holds out of `paths`, or
    /// else all of them. A folder gives its validation files, if it has any.
    pub fn for_evaluation<P: AsRef<Path>>(&mut self, paths: &[P]) -> Result<Dataset> {
        self.evaluation_of(&Source::for_evaluation(paths, self.options)?)
    }

    /// [`for_training`](Self::for_training), with what [`Source::for_training`] gave.
    pub fn splits_of(&mut self, train: &[Source], eval: &[Source]) -> Result<Splits> {
        let options = self.options;
        options.validate(self.task)?;
        let mut eval = eval.to_vec();
        if eval.is_empty() && options.eval_split.is_none() {
            for source in train {
                let (files, (split, limit, weight, fraction)) =
                    (find::validation(source)?, Default::default());
                let own = Source { files, split, limit, weight, fraction, ..source.clone() };
                eval.extend((!own.files.is_empty()).then_some(own));
            }
            if eval.is_empty() && options.eval_limit.is_some() {
                let cause = "there is no evaluation data; add --eval-dataset or --eval-split".into();
                return Err(DataError::Option { option: "eval-limit", cause });
            }
        }
        // A mistyped name must not wait for the training set to be tokenised.
        eval.iter().try_for_each(|source| find::files(source, Role::Evaluation).map(drop))?;

        let (mut train, mut eval) = match options.eval_split {
            Some(split) => {
                self.hold_out(train, split, Role::Train).map(|(train, eval)| (train, Some(eval)))?
            }
            None => {
                let train = self.load(train, Role::Train)?;
                (train, (!eval.is_empty()).then(|| self.load(&eval, Role::Evaluation)).transpose()?)
            }
        };
        train.drop_last = options.dataloader_drop_last;
        eval.iter_mut().for_each(|eval| eval.check_overlap(&train));
        Ok(Splits { train, eval })
    }

    /// [`for_evaluation`](Self::for_evaluation), with what [`Source::for_evaluation`] gave.
    pub fn evaluation_of(&mut self, sources: &[Source]) -> Result<Dataset> {
        self.options.validate(self.task)?;
        match self.options.eval_split {
            Some(split) => Ok(self.hold_out(sources, split, Role::Evaluation)?.1),
            None => self.load(sources, Role::Evaluation),
        }
    }

    fn inputs(&self, sources: &[Source], role: Role) -> Result<Vec<Input>> {
        let input = |source: &Source| {
            let (files, options) = (find::files(source, role)?, source.options(self.options));
            let mut input = Input { files, options, rows: 0..usize::MAX };
            if source.is_sliced() {
                input.rows = source.slice(input.count()?)?;
            }
            input.take(source.limit);
            Ok(input)
        };
        sources.iter().map(input).collect()
    }

    fn load(&mut self, sources: &[Source], role: Role) -> Result<Dataset> {
        let limit = if role == Role::Train { self.options.train_limit } else { self.options.eval_limit };
        let mut inputs = self.inputs(sources, role)?;
        // How often each dataset's rows are taken. Only rows that will be used are tokenised.
        let mut repeats = vec![1.0; sources.len()];
        let is_weighted = sources.iter().any(|source| source.weight.or(source.fraction).is_some());
        if is_weighted || limit.is_some() && sources.len() > 1 {
            let sizes = inputs.iter().map(Input::count).collect::<Result<Vec<_>>>()?;
            for (at, quota) in
                mix::quotas(sources, &sizes, limit, self.options.legacy_rows).into_iter().enumerate()
            {
                inputs[at].take(Some(quota));
                repeats[at] = (quota as f64 / sizes[at] as f64).max(1.0);
            }
        } else {
            inputs.iter_mut().for_each(|input| input.take(limit));
        }
        let loaded = self.store(&inputs, role)?;
        let selection = repeats.iter().any(|times| *times > 1.0).then(|| {
            let parts = loaded.parts(|_| true);
            let quotas = parts
                .iter()
                .zip(repeats)
                .map(|(part, times)| (loaded.rows(part).count() as f64 * times).round() as usize);
            loaded.take(&parts, quotas)
        });
        Ok(loaded.dataset(selection, self.options).with_file_warnings())
    }

    /// Splits by prompt, so that neither the turns or chunks of one row nor the answers to one prompt fall on
    /// both sides. Rows are repeated only afterwards, and only for training.
    fn hold_out(&mut self, sources: &[Source], split: f64, role: Role) -> Result<(Dataset, Dataset)> {
        let options = self.options;
        let loaded = self.store(&self.inputs(sources, Role::Train)?, role)?;
        let held_out = hold_out::rows(&loaded.store, split, self.seed, options.legacy_rows)?;
        let select = |side: bool, sources: &[Source], limit: Option<usize>| {
            let parts = loaded.parts(|row| held_out[row] == side);
            let sizes: Vec<_> = parts.iter().map(|part| loaded.rows(part).count()).collect();
            let examples =
                loaded.take(&parts, mix::quotas(sources, &sizes, limit, options.legacy_rows).into_iter());
            if examples.is_empty() {
                let cause =
                    "every row on one side of the split is left out; `temper data` without it says why";
                return Err(hold_out::refusal(cause));
            }
            Ok(loaded.dataset(Some(examples), options))
        };
        let train = select(false, sources, options.train_limit)?.with_file_warnings();
        Ok((train, select(true, &vec![Source::default(); sources.len()], options.eval_limit)?))
    }

    fn store(&mut self, inputs: &[Input], role: Role) -> Result<Loaded> {
        let (tokenizer, task) = (self.tokenizer, self.task);
        let files: Vec<_> = inputs.iter().flat_map(|input| input.files.iter().cloned()).collect();
        let settings: Vec<_> =
            inputs.iter().map(|input| (input.files.len(), &input.options, &input.rows)).collect();
        let key =
            cache::key(&files, &serde_json::json!([tokenizer.fingerprint.to_string(), task, settings]))?;
        let (store, cached) =
            cache::get_or_fill(self.options.dataset_cache_dir.as_deref(), key, |writer, place| {
                prepare::run(inputs, (tokenizer, task), (writer, place), &mut self.progress)
            })?;
        if role == Role::Train {
            truncate::check_end_tokens(&store.tally, self.options)?;
        }
        let owners = inputs.iter().enumerate().flat_map(|(at, input)| vec![at; input.files.len()]).collect();
        let loaded = Loaded { store: Arc::new(store), cached, files, owners };
        if loaded.store.len() > 0 {
            return Ok(loaded);
        }
        let warnings = loaded.dataset(None, self.options).with_file_warnings().summary.warnings;
        let cause = match warnings.is_empty() {
            true => "it has no rows".into(),
            false => {
                warnings.iter().fold("no row is left".into(), |cause, warning| format!("{cause}\n{warning}"))
            }
        };
        Err(DataError::Empty { path: loaded.files.first().cloned().unwrap_or_default(), cause })
    }
}

/// The examples of one or more datasets.
struct Loaded {
    store: Arc<Store>,
    cached: bool,
    files: Vec<PathBuf>,
    /// The dataset of each file.
    owners: Vec<usize>,
}

impl Loaded {
    fn dataset(&self, selection: Option<Vec<u32>>, options: &DataOptions) -> Dataset {
        let mut dataset = Dataset::new(self.store.clone(), selection, &self.files, options);
        dataset.summary.cached = self.cached;
        dataset
    }

    /// Each dataset's examples, of the rows that are `wanted`.
    fn parts(&self, wanted: impl Fn(usize) -> bool) -> Vec<Vec<u32>> {
        let mut parts = vec![Vec::new(); self.owners.last().map_or(0, |last| last + 1)];
        for example in 0..self.store.len() {
            let entry = self.store.entry(example);
            parts[self.owners[entry.file as usize]]
                .extend(wanted(entry.row as usize).then_some(example as u32));
        }
        parts
    }

    fn rows<'a>(&'a self, examples: &'a [u32]) -> impl Iterator<Item = &'a [u32]> + Clone {
        let row = |example: u32| self.store.entry(example as usize).row;
        examples.chunk_by(move |a, b| row(*a) == row(*b))
    }

    /// The examples of so many rows of each part, which starts again if it has too few.
    fn take(&self, parts: &[Vec<u32>], quotas: impl Iterator<Item = usize>) -> Vec<u32> {
        let rows = parts.iter().zip(quotas).flat_map(|(part, quota)| self.rows(part).cycle().take(quota));
        rows.flatten().copied().collect()
    }
}
