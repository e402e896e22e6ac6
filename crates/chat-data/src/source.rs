//! One dataset of a mixture: where it is, and what it has of its own.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Deserializer};

use crate::error::excerpt;
use crate::{Columns, DataError, DataOptions, Result};

/// A larger weight is surely a mistake, and the examples' index would not fit in memory.
const MAX_WEIGHT: f64 = 1000.0;

/// A dataset, with the settings that it does not share with the others.
///
/// Wherever a path is taken, a JSON object with these fields may stand for it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Source {
    /// A file, a glob or a folder; `-` is standard input.
    pub path: PathBuf,
    /// The subset, or a workbook's sheet.
    #[serde(alias = "name")]
    pub config: Option<String>,
    /// The split, perhaps with a slice: `train[:10%]`.
    pub split: Option<String>,
    /// Globs inside the folder, in place of its splits.
    #[serde(deserialize_with = "one_or_more")]
    pub data_files: Vec<String>,
    /// In place of [`DataOptions::columns`].
    pub columns: Option<Columns>,
    /// Beside [`DataOptions::ignore_columns`].
    #[serde(deserialize_with = "one_or_more")]
    pub ignore_columns: Vec<String>,
    /// In place of [`DataOptions::system_prompt`].
    pub system_prompt: Option<String>,
    /// In place of [`DataOptions::encoding`].
    pub encoding: Option<String>,
    /// Only its first rows are used.
    pub limit: Option<usize>,
    /// How often an epoch takes its rows: 2 is each twice, and 0.5 the first half.
    pub weight: Option<f64>,
    /// Its share of the mixture's rows, as in TRL. The mixture is the largest in which no row repeats.
    pub fraction: Option<f64>,
    /// Its files, where the caller has found them, as it must for a dataset on the Hub.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Texts {
        One(String),
        More(Vec<String>),
    }
    Ok(match Texts::deserialize(deserializer)? {
        Texts::One(text) => vec![text],
        Texts::More(texts) => texts,
    })
}

fn refusal(cause: impl Into<String>) -> DataError {
    DataError::Option { option: "dataset", cause: cause.into() }
}

impl Source {
    /// Reads a value of `--dataset`: a path, or a JSON object.
    pub fn parse(value: &Path) -> Result<Self> {
        let Some(text) = value.to_str().filter(|text| text.trim_start().starts_with('{') && !value.exists())
        else {
            return Ok(Self { path: value.into(), ..Self::default() });
        };
        let source: Self =
            serde_json::from_str(text).map_err(|error| refusal(format!("{:?}: {error}", excerpt(text))))?;
        let is_bad = |number: Option<f64>, most| number.is_some_and(|number| number <= 0.0 || number > most);
        let cause = match &source {
            Self { path, .. } if path.as_os_str().is_empty() => "give it a `path`",
            Self { limit: Some(0), .. } => "`limit` must be at least 1",
            Self { weight, .. } if is_bad(*weight, MAX_WEIGHT) => "`weight` must be above 0 and at most 1000",
            Self { fraction, .. } if is_bad(*fraction, f64::MAX) => "`fraction` must be above 0",
            Self { weight: Some(_), fraction: Some(_), .. } => "give it a `weight` or a `fraction`, not both",
            _ => return Ok(source),
        };
        Err(refusal(format!("{:?}: {cause}", excerpt(text))))
    }

    /// The datasets of `--dataset` and of `--eval-dataset`, with the subset and the splits that `options` name.
    pub fn for_training<P: AsRef<Path>>(
        train: &[P],
        eval: &[P],
        options: &DataOptions,
    ) -> Result<[Vec<Self>; 2]> {
        let given = [options.eval_split.is_some(), !eval.is_empty(), options.dataset_test_split.is_some()];
        if given.into_iter().filter(|given| *given).count() > 1 {
            let (option, other) = match given {
                [true, true, _] => ("eval-split", "eval-dataset"),
                [true, ..] => ("eval-split", "dataset-test-split"),
                _ => ("dataset-test-split", "eval-dataset"),
            };
            return Err(DataError::Option {
                option,
                cause: format!("cannot go with --{other}; give one of the two"),
            });
        }
        let train = Self::list(train, &options.dataset_config, &options.dataset_train_split)?;
        let tested = |source: &Self| {
            let (split, (limit, weight, fraction)) = (options.dataset_test_split.clone(), Default::default());
            Self { split, limit, weight, fraction, ..source.clone() }
        };
        let eval = match options.dataset_test_split {
            Some(_) => train.iter().map(tested).collect(),
            None if eval.is_empty() => Vec::new(),
            None => Self::list(eval, &None, &None)?,
        };
        Ok([train, eval])
    }

    /// The datasets that are evaluated on their own, with the subset and the split that `options` name.
    pub fn for_evaluation<P: AsRef<Path>>(paths: &[P], options: &DataOptions) -> Result<Vec<Self>> {
        let [train, test] = Self::for_training(paths, &[], options)?;
        Ok(if test.is_empty() { train } else { test })
    }

    fn list<P: AsRef<Path>>(
        paths: &[P],
        config: &Option<String>,
        split: &Option<String>,
    ) -> Result<Vec<Self>> {
        let mut sources = paths.iter().map(|path| Self::parse(path.as_ref())).collect::<Result<Vec<_>>>()?;
        let shares = sources.iter().filter(|source| source.fraction.is_some()).count();
        if sources.is_empty() {
            return Err(refusal("give a file, a folder or a glob"));
        } else if shares > 0 && shares < sources.len() {
            return Err(refusal("give every dataset a `fraction`, or none"));
        }
        for source in &mut sources {
            source.config = source.config.take().or(config.clone());
            source.split = source.split.take().or(split.clone());
        }
        Ok(sources)
    }

    /// The name of its split, without a slice.
    pub fn split_name(&self) -> Option<&str> {
        self.split.as_deref()?.split('[').next().map(str::trim)
    }

    /// Whether its split has a slice.
    pub(crate) fn is_sliced(&self) -> bool {
        self.split.as_deref().is_some_and(|split| split.contains(['[', '+']))
    }

    /// Which of `count` rows its split's slice takes, counted as in `datasets`.
    pub(crate) fn slice(&self, count: usize) -> Result<Range<usize>> {
        static SLICE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^[\w.-]+\[(-?[0-9]{1,15}%?)?:(-?[0-9]{1,15}%?)?\]$").expect("the pattern is valid")
        });
        let split = self.split.as_deref().unwrap_or_default().replace(' ', "");
        let bounds = SLICE.captures(&split).ok_or_else(|| {
            refusal(format!("write the split {split:?} as train[:100] or train[:10%]; for two splits, give the dataset twice"))
        })?;
        let row = |group: usize| {
            let (bound, all) = (bounds.get(group)?.as_str(), count as f64);
            let row = match bound.strip_suffix('%') {
                Some(percent) => (percent.parse::<f64>().ok()? * all / 100.0).round_ties_even(),
                None => bound.parse().ok()?,
            };
            Some(if row < 0.0 { all + row } else { row }.clamp(0.0, all) as usize)
        };
        Ok(row(1).unwrap_or(0)..row(2).unwrap_or(count))
    }

    /// The options with which its rows are read.
    pub(crate) fn options(&self, shared: &DataOptions) -> DataOptions {
        DataOptions {
            columns: self.columns.clone().or(shared.columns.clone()),
            ignore_columns: [&shared.ignore_columns[..], &self.ignore_columns].concat(),
            system_prompt: self.system_prompt.clone().or(shared.system_prompt.clone()),
            encoding: self.encoding.clone().or(shared.encoding.clone()),
            // What is left of it, once the files are found, is a workbook's sheet.
            dataset_config: self.config.clone().filter(|_| !self.path.is_dir()),
            // Cleared by name, so that a new option is part of the cache's key until it is known not to matter.
            dataset_train_split: None,
            dataset_test_split: None,
            packing: false,
            dataloader_drop_last: false,
            train_limit: None,
            eval_limit: None,
            eval_split: None,
            dataset_cache_dir: None,
            ..shared.clone()
        }
    }
}
