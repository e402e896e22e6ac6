use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::error::{HubError, Result};
use crate::options::HubOptions;
use crate::progress::Progress;
use crate::repo::{Kind, Repo};
use crate::snapshot;

/// Where a split comes in several formats, the first of these is taken.
const FORMATS: [&str; 5] = ["parquet", "jsonl", "json", "csv", "tsv"];
const METADATA: [&str; 4] = ["config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"];
const SPLITS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "val", "dev"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The files of one split of a Hub dataset, in order, downloaded into the cache if need be.
///
/// A file's split is read from its path, by the conventions of the `datasets` library:
///
/// - `data/train_sft-00000-of-00003.parquet` is in `train_sft`;
/// - `my_train.jsonl` and `train/part1.csv.gz` are in `train`; `val`, `valid` and `dev` mean `validation`,
///   and `eval` means `test`;
/// - if no path names a split, every data file is in `train`.
///
/// A `subset` is a folder, such as `main` in `openai/gsm8k`; it is needed where several folders hold the
/// split. A mapping of files to splits in the dataset's card is not read.
pub fn dataset(
    name: &str,
    subset: Option<&str>,
    split: &str,
    options: &HubOptions,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<Vec<PathBuf>> {
    let repo = Repo::new(Kind::Dataset, name, options.revision.as_deref())?;
    snapshot::open(&repo, options, &mut on_progress, |snapshot, on_progress| {
        let files = snapshot.files();
        let chosen = select(name, &files, subset, split)
            .map_err(|error| snapshot.lacks(&format!("the split `{split}`"), error))?;
        if chosen.iter().any(|file| file.shards.is_some_and(|shards| shards > chosen.len())) {
            return Err(snapshot.missing(&format!("full set of shards for `{split}`")));
        }
        chosen.iter().map(|file| snapshot.fetch(file.path, on_progress)).collect()
    })
}

struct DataFile<'a> {
    path: &'a str,
    /// An index into `FORMATS`.
    format: usize,
    split: Option<&'a str>,
    /// Its folder, as far as that comes before any folder named after the split.
    subset: String,
    /// How many files its name says that the split has.
    shards: Option<usize>,
}

impl<'a> DataFile<'a> {
    fn parse(path: &'a str) -> Option<Self> {
        let mut folders: Vec<_> = path.split('/').collect();
        if folders.iter().any(|part| part.starts_with('.') || part.starts_with("__")) {
            return None;
        }
        let name = folders.pop().filter(|name| !METADATA.contains(name))?;
        let (stem, extension) = name.strip_suffix(".gz").unwrap_or(name).rsplit_once('.')?;
        let format = FORMATS.iter().position(|format| extension.eq_ignore_ascii_case(format))?;

        let (sharded, shards) = shard_name(stem).unzip();
        let split_folder = folders.iter().rposition(|folder| split_named_in(folder).is_some());
        let split_folder = split_folder.filter(|_| sharded.is_none());
        let split = match split_folder {
            Some(index) => split_named_in(folders[index]),
            None => sharded.or_else(|| split_named_in(stem)),
        };
        folders.truncate(split_folder.unwrap_or(folders.len()));
        Some(Self { path, format, split, subset: folders.join("/"), shards })
    }
}

/// The split and the number of shards in `SPLIT-00000-of-00003`, which a hash may follow.
fn shard_name(stem: &str) -> Option<(&str, usize)> {
    let (before, after) = stem.rsplit_once("-of-")?;
    let (split, index) = before.rsplit_once('-')?;
    index.parse::<usize>().ok()?;
    Some((split, after.split('-').next()?.parse().ok()?))
}

fn split_named_in(name: &str) -> Option<&'static str> {
    name.split(|c: char| !c.is_alphabetic()).find_map(standard_split)
}

fn standard_split(word: &str) -> Option<&'static str> {
    SPLITS.iter().find(|(_, words)| words.contains(&word)).map(|&(split, _)| split)
}

fn select<'a>(
    repo: &str,
    paths: &'a BTreeSet<String>,
    subset: Option<&str>,
    split: &str,
) -> Result<Vec<DataFile<'a>>> {
    let repo = repo.to_owned();
    let mut files: Vec<_> = paths.iter().filter_map(|path| DataFile::parse(path)).collect();
    if let Some(subset) = subset {
        files.retain(|file| file.subset == subset || file.subset.ends_with(&format!("/{subset}")));
    }
    if files.is_empty() {
        return Err(HubError::NoDataFiles { repo, subset: subset.map(str::to_owned) });
    }

    let unnamed = files.iter().all(|file| file.split.is_none()).then_some("train");
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        if let Some(split) = file.split.or(unnamed) {
            splits.entry(split).or_default().push(file);
        }
    }
    let Some(mut files) = splits.remove(split).or_else(|| splits.remove(standard_split(split)?)) else {
        let available = splits.into_keys().map(str::to_owned).collect();
        return Err(HubError::NoSuchSplit { repo, split: split.to_owned(), available });
    };

    // Files at the top level are the default subset, since no folder's name could choose them.
    if files.iter().any(|file| file.subset.is_empty()) {
        files.retain(|file| file.subset.is_empty());
    }
    let subsets: BTreeSet<_> = files.iter().map(|file| file.subset.clone()).collect();
    if subsets.len() > 1 {
        return Err(HubError::AmbiguousSubset { repo, subsets: subsets.into_iter().collect() });
    }
    let format = files.iter().map(|file| file.format).min();
    files.retain(|file| Some(file.format) == format);
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chosen paths, or the error's message.
    fn choose(paths: &str, subset: Option<&str>, split: &str) -> String {
        let paths = paths.split_whitespace().map(str::to_owned).collect();
        match select("a/b", &paths, subset, split) {
            Ok(files) => files.iter().map(|file| file.path).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn shards_name_their_split_exactly() {
        let paths = "data/train_sft-00000-of-00001-a3ec.parquet data/train_gen-00000-of-00001.parquet";
        assert_eq!(choose(paths, None, "train_sft"), "data/train_sft-00000-of-00001-a3ec.parquet");
        assert!(choose(paths, None, "train").ends_with("it has: train_gen, train_sft"));
    }

    #[test]
    fn words_in_names_and_folders_give_the_split() {
        let paths = "my_train1.jsonl constraints.jsonl dev.jsonl test/a.csv.gz test/b.csv.gz README.md";
        assert_eq!(choose(paths, None, "train"), "my_train1.jsonl");
        assert_eq!(choose(paths, None, "validation"), "dev.jsonl");
        assert_eq!(choose(paths, None, "val"), "dev.jsonl");
        assert_eq!(choose(paths, None, "test"), "test/a.csv.gz test/b.csv.gz");
    }

    #[test]
    fn files_that_name_no_split_are_for_training() {
        let paths = "a.json b.json dataset_infos.json .hidden/c.json";
        assert_eq!(choose(paths, None, "train"), "a.json b.json");
        assert!(choose(paths, None, "test").ends_with("it has: train"));
    }

    #[test]
    fn subsets_and_formats_are_never_mixed() {
        let paths = "main/train.jsonl main/train.csv socratic/train.jsonl";
        assert!(choose(paths, None, "train").ends_with("choose one of: main, socratic"));
        assert_eq!(choose(paths, Some("main"), "train"), "main/train.jsonl");
        assert!(choose(paths, Some("other"), "train").contains("no data files in a folder `other`"));
        assert_eq!(choose("train.csv extra/train.csv", None, "train"), "train.csv");
    }
}
