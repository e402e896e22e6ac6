//! The way in: paths to datasets.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::prepare::Preparer;
use crate::source::{self, Split};
use crate::store::Store;
use crate::{ChatTokenizer, DataError, DataOptions, Dataset, Result, Task, cache, hold_out, truncate};

/// How far the tokenising of one dataset has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The rows that are done.
    pub rows: u64,
    /// The bytes read from the files.
    pub bytes: u64,
    /// The size of the files.
    pub total_bytes: u64,
}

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
/// A path is a file, a glob, or a folder with `train` and `validation` files.
pub struct Loader<'a> {
    preparer: Preparer<'a>,
    seed: u64,
    progress: Box<dyn FnMut(Progress) + 'a>,
}

impl<'a> Loader<'a> {
    /// A loader for supervised fine-tuning.
    pub fn new(tokenizer: &'a ChatTokenizer, options: &'a DataOptions) -> Self {
        Self {
            preparer: Preparer { tokenizer, options, task: Task::default() },
            seed: 0,
            progress: Box::new(|_| {}),
        }
    }

    /// Sets what the examples are for.
    #[must_use]
    pub fn with_task(mut self, task: Task) -> Self {
        self.preparer.task = task;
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

    /// Loads a training set. Its evaluation set comes from `eval`; or, if that is empty, from
    /// [`DataOptions::eval_split`]; or else from the validation files of a folder in `train`.
    pub fn for_training<P: AsRef<Path>>(&mut self, train: &[P], eval: &[P]) -> Result<Splits> {
        let options = self.preparer.options;
        options.validate(self.preparer.task)?;
        let usage = |option, cause: &str| Err(DataError::Option { option, cause: cause.into() });
        let files = source::find(train, Split::Train)?;
        let eval_files = match (options.eval_split, eval.is_empty()) {
            (Some(_), false) => {
                return usage("eval-split", "cannot go with --eval-dataset; give one of the two");
            }
            (Some(_), true) => Vec::new(),
            (None, false) => source::find(eval, Split::Evaluation)?,
            (None, true) => source::find_validation(train)?,
        };

        let (mut train, mut eval) = match options.eval_split {
            Some(split) => {
                self.hold_out(&files, split, Split::Train).map(|(train, eval)| (train, Some(eval)))?
            }
            None if !eval_files.is_empty() => {
                (self.load(&files, Split::Train)?, Some(self.load(&eval_files, Split::Evaluation)?))
            }
            None if options.eval_limit.is_some() => {
                return usage(
                    "eval-limit",
                    "there is no evaluation data; add --eval-dataset or --eval-split",
                );
            }
            None => (self.load(&files, Split::Train)?, None),
        };
        train.drop_last = options.dataloader_drop_last;
        eval.iter_mut().for_each(|eval| eval.check_overlap(&train));
        Ok(Splits { train, eval })
    }

    /// Loads an evaluation set alone: the rows that [`DataOptions::eval_split`] holds out of `paths`, or
    /// else all of them. A folder gives its validation files, if it has any.
    pub fn for_evaluation<P: AsRef<Path>>(&mut self, paths: &[P]) -> Result<Dataset> {
        let options = self.preparer.options;
        options.validate(self.preparer.task)?;
        match options.eval_split {
            Some(split) => {
                Ok(self.hold_out(&source::find(paths, Split::Train)?, split, Split::Evaluation)?.1)
            }
            None => self.load(&source::find(paths, Split::Evaluation)?, Split::Evaluation),
        }
    }

    fn load(&mut self, files: &[PathBuf], role: Split) -> Result<Dataset> {
        let options = self.preparer.options;
        let limit = if role == Split::Train { options.train_limit } else { options.eval_limit };
        let (store, cached) = self.store(files, limit, role)?;
        let mut dataset = Dataset::new(store, None, files, self.preparer.options).with_file_warnings();
        dataset.summary.cached = cached;
        Ok(dataset)
    }

    /// Splits by prompt, so that neither the turns or chunks of one row nor the answers to one prompt fall on
    /// both sides.
    fn hold_out(&mut self, files: &[PathBuf], split: f64, role: Split) -> Result<(Dataset, Dataset)> {
        let options = self.preparer.options;
        let (store, cached) = self.store(files, None, role)?;
        let held_out = hold_out::rows(&store, split, self.seed, options.legacy_rows)?;
        let select = |side: bool, limit: Option<usize>| {
            let row = |example: &u32| store.entry(*example as usize).row as usize;
            let examples: Vec<_> =
                (0..store.len() as u32).filter(|example| held_out[row(example)] == side).collect();
            let rows = examples.chunk_by(|a, b| row(a) == row(b)).take(limit.unwrap_or(usize::MAX));
            let examples: Vec<_> = rows.flatten().copied().collect();
            if examples.is_empty() {
                let cause =
                    "every row on one side of the split is left out; `temper data` without it says why";
                return Err(hold_out::refusal(cause));
            }
            let mut dataset = Dataset::new(store.clone(), Some(examples), files, options);
            dataset.summary.cached = cached;
            Ok(dataset)
        };
        Ok((select(false, options.train_limit)?.with_file_warnings(), select(true, options.eval_limit)?))
    }

    fn store(&mut self, files: &[PathBuf], limit: Option<usize>, role: Split) -> Result<(Arc<Store>, bool)> {
        let Preparer { tokenizer, options, task } = self.preparer;
        // Cleared by name, so that a new option is part of the key until it is known not to matter.
        let relevant = DataOptions {
            packing: false,
            dataloader_drop_last: false,
            train_limit: limit,
            eval_limit: None,
            eval_split: None,
            dataset_cache_dir: None,
            ..options.clone()
        };
        let key = cache::key(files, &serde_json::json!([tokenizer.fingerprint.to_string(), task, relevant]))?;
        let (store, cached) =
            cache::get_or_fill(options.dataset_cache_dir.as_deref(), key, |writer, place| {
                self.preparer.run(files, limit, (writer, place), &mut self.progress)
            })?;
        if role == Split::Train {
            truncate::check_ends(&store.tally, options)?;
        }
        let store = Arc::new(store);
        if store.len() > 0 {
            return Ok((store, cached));
        }
        let warnings = Dataset::new(store, None, files, options).with_file_warnings().summary.warnings;
        let cause = match warnings.is_empty() {
            true => "it has no rows".into(),
            false => {
                warnings.iter().fold("no row is left".into(), |cause, warning| format!("{cause}\n{warning}"))
            }
        };
        Err(DataError::Empty { path: files[0].clone(), cause })
    }
}
