//! Which of a dataset's files make each subset and split, as the `datasets` library decides it.
//!
//! ```
//! use dataset_layout::Layout;
//!
//! let files = ["all.jsonl", "held.jsonl"].map(String::from).into();
//! let card = "---\nconfigs:\n- config_name: default\n  data_files: all.jsonl\n---\n";
//! assert_eq!(Layout::new(&files, card)?.files(None, "train")?, ["all.jsonl"]);
//! # Ok::<(), dataset_layout::LayoutError>(())
//! ```
//!
//! The `configs:` of the dataset's card decide. Without them, a file's split is read from its path:
//!
//! - `data/train_sft-00000-of-00003.parquet` is in `train_sft`, and such files hide all others;
//! - `my_train.jsonl` and `train/part1.csv.gz` are in `train`; `val`, `valid` and `dev` mean `validation`,
//!   and `eval` means `test`;
//! - if no path names a split, every data file is in `train`.
//!
//! A subset is then a folder, such as `main` in `openai/gsm8k`; it is needed where several folders hold the split.

#![forbid(unsafe_code)]

mod card;
mod names;

use std::collections::BTreeSet;

use card::Config;

pub use names::extension;

/// The name of a dataset's card.
pub const CARD: &str = "README.md";

type Result<T> = std::result::Result<T, LayoutError>;

/// Why no files can be chosen.
#[derive(Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum LayoutError {
    /// The subset lacks the split.
    #[error("there is no split `{split}`; name one with --dataset-train-split or --dataset-test-split. It has: {}", .available.join(", "))]
    NoSuchSplit { split: String, available: Vec<String> },

    /// No file is of a known format.
    #[error("there are no data files{}", .subset.as_ref().map(|subset| format!(" in a folder `{subset}`")).unwrap_or_default())]
    NoDataFiles { subset: Option<String> },

    /// No subset was named, or none of the card's.
    #[error("a subset must be named with --dataset-config; choose one of: {}", .subsets.join(", "))]
    AmbiguousSubset { subsets: Vec<String> },

    /// The names of the files count more shards than there are.
    #[error("some shards of `{split}` are missing; fetch the dataset again")]
    MissingShards { split: String },

    /// A pattern is not valid, or matches no file.
    #[error("the pattern `{pattern}` {cause}")]
    Pattern { pattern: String, cause: String },

    /// The card cannot be read.
    #[error("the `configs` in README.md cannot be read: {0}")]
    Card(String),
}

/// A dataset's files, and what its card says of them.
#[derive(Debug)]
pub struct Layout<'a> {
    paths: &'a BTreeSet<String>,
    configs: Vec<Config>,
}

impl<'a> Layout<'a> {
    /// `paths` start at the dataset's root and have `/` between folders. `card` is empty if there is none.
    pub fn new(paths: &'a BTreeSet<String>, card: &str) -> Result<Self> {
        Ok(Self { paths, configs: card::configs(card).map_err(LayoutError::Card)? })
    }

    /// Whether the card names any subset.
    pub fn has_configs(&self) -> bool {
        !self.configs.is_empty()
    }

    /// The files of one split, in order.
    pub fn files(&self, subset: Option<&str>, split: &str) -> Result<Vec<&'a str>> {
        let all = self.paths.iter().map(String::as_str);
        let files = match self.config(subset)? {
            None => names::select(all, "", subset, split)?,
            Some(config) => {
                let (folder, splits) = (config.folder(), config.splits());
                let patterns =
                    names::find_split(splits.iter().map(|(name, patterns)| (*name, patterns)), split);
                match patterns {
                    _ if splits.is_empty() => names::select(all, &folder, None, split)?,
                    Ok(patterns) => {
                        self.matching(patterns.iter().map(|pattern| format!("{folder}{pattern}")))?
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        match names::lacks_shards(&files) && !self.has_configs() {
            true => Err(LayoutError::MissingShards { split: split.into() }),
            false => Ok(files),
        }
    }

    /// The files that `patterns` match, in their order. Each must match one.
    pub fn matching(&self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<&'a str>> {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            case_sensitive: true,
        };
        let mut files = Vec::new();
        for pattern in patterns {
            let pattern = pattern.as_ref().trim_start_matches("./");
            let refuse = |cause: String| LayoutError::Pattern { pattern: pattern.into(), cause };
            let glob =
                glob::Pattern::new(pattern).map_err(|error| refuse(format!("is not valid: {error}")))?;
            let mut found: Vec<_> = self
                .paths
                .iter()
                .map(String::as_str)
                .filter(|path| glob.matches_with(path, options))
                .collect();
            // A wide pattern takes in the card and other notes too.
            if found.iter().any(|path| names::is_data(path)) {
                found.retain(|path| names::is_data(path));
            }
            if found.is_empty() {
                return Err(refuse("matches no file".into()));
            }
            if glob.as_str().ends_with("-*") && names::lacks_shards(&found) {
                return Err(LayoutError::MissingShards { split: pattern.into() });
            }
            files.extend(found);
        }
        Ok(files)
    }

    /// The card's subset of this name, or its default. None if the names of the files must decide.
    fn config(&self, subset: Option<&str>) -> Result<Option<&Config>> {
        let found = match (subset, &self.configs[..]) {
            (_, []) => return Ok(None),
            (None, [only]) => Some(only),
            (None, all) => all.iter().find(|config| config.default || config.config_name == "default"),
            (Some(name), all) => all.iter().find(|config| config.config_name == name),
        };
        let is_folder =
            |name: &str| self.paths.iter().any(|path| format!("/{path}").contains(&format!("/{name}/")));
        match found {
            None if !subset.is_some_and(is_folder) => Err(LayoutError::AmbiguousSubset {
                subsets: self.configs.iter().map(|config| config.config_name.clone()).collect(),
            }),
            found => Ok(found),
        }
    }
}
