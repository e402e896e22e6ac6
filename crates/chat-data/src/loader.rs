//! The way in: paths to datasets.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::plan::Purpose;
use crate::prepare::Preparer;
use crate::source::{self, Split};
use crate::store::Store;
use crate::{ChatTokenizer, DataError, DataOptions, Dataset, Order, Result, Task, cache};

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
            Some(split) => self.hold_out(&files, split).map(|(train, eval)| (train, Some(eval)))?,
            None if !eval_files.is_empty() => {
                (self.load(&files, options.train_limit)?, Some(self.load(&eval_files, options.eval_limit)?))
            }
            None if options.eval_limit.is_some() => {
                return usage(
                    "eval-limit",
                    "there is no evaluation data; add --eval-dataset or --eval-split",
                );
            }
            None => (self.load(&files, options.train_limit)?, None),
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
            Some(split) => Ok(self.hold_out(&source::find(paths, Split::Train)?, split)?.1),
            None => self.load(&source::find(paths, Split::Evaluation)?, options.eval_limit),
        }
    }

    fn load(&mut self, files: &[PathBuf], limit: Option<usize>) -> Result<Dataset> {
        let (store, cached) = self.store(files, limit)?;
        let mut dataset = Dataset::new(store, None, files, self.preparer.options).with_file_warnings();
        dataset.summary.cached = cached;
        Ok(dataset)
    }

    /// Splits by row, so that the turns or chunks of one row never fall on both sides.
    fn hold_out(&mut self, files: &[PathBuf], split: f64) -> Result<(Dataset, Dataset)> {
        let options = self.preparer.options;
        let (store, cached) = self.store(files, None)?;
        let rows = store.entry(store.len() - 1).row as usize + 1;
        // Rounded up, but not by the error of the product: 0.07 of 100 rows is 7.
        let count =
            if split < 1.0 { ((split * rows as f64 - 1e-9).ceil() as usize).max(1) } else { split as usize };
        if count >= rows {
            let cause = format!("holding out {count} of {rows} rows leaves none to train on; hold out fewer");
            return Err(DataError::Option { option: "eval-split", cause });
        }
        let mut order = Order::Shuffled { seed: self.seed, epoch: 0 }.arrange(rows, Purpose::HeldOut);
        let (held_out, kept) = order.split_at_mut(count);
        let select = |rows: &mut [usize], limit: Option<usize>| {
            rows.sort_unstable();
            let rows = &rows[..rows.len().min(limit.unwrap_or(usize::MAX))];
            let chosen =
                |example: &u32| rows.binary_search(&(store.entry(*example as usize).row as usize)).is_ok();
            let mut dataset = Dataset::new(
                store.clone(),
                Some((0..store.len() as u32).filter(chosen).collect()),
                files,
                options,
            );
            dataset.summary.cached = cached;
            dataset
        };
        Ok((select(kept, options.train_limit).with_file_warnings(), select(held_out, options.eval_limit)))
    }

    fn store(&mut self, files: &[PathBuf], limit: Option<usize>) -> Result<(Arc<Store>, bool)> {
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
