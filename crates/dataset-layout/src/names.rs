//! Subsets and splits, from the paths of the files alone.

use std::collections::{BTreeMap, BTreeSet};

use crate::{LayoutError, Result};

/// Where a split comes in several formats, the first of these is taken.
const FORMATS: [&str; 8] = ["parquet", "arrow", "jsonl", "json", "csv", "tsv", "xlsx", "txt"];
const COMPRESSIONS: [&str; 5] = [".gz", ".zst", ".zstd", ".xz", ".bz2"];
const METADATA: [&str; 6] = [
    "config.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "state.json",
    "requirements.txt",
];
const SPLITS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "val", "dev"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The ending of a file's name in lower case, that of a compression aside.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let name = COMPRESSIONS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, ending)| ending).to_owned()
}

struct DataFile<'a> {
    path: &'a str,
    /// An index into `FORMATS`.
    format: usize,
    split: Option<&'a str>,
    in_split_folder: bool,
    /// Its folder, as far as that comes before any folder named after the split.
    subset: String,
    is_shard: bool,
}

impl<'a> DataFile<'a> {
    /// Only what follows `root` in `path` is looked at.
    fn parse(path: &'a str, root: &str) -> Option<Self> {
        let mut folders: Vec<_> = path.strip_prefix(root)?.split('/').collect();
        if folders.iter().any(|part| part.starts_with('.') || part.starts_with("__")) {
            return None;
        }
        let name = folders.pop().filter(|name| !METADATA.contains(name))?;
        let format = FORMATS.iter().position(|format| *format == extension(name))?;
        // `save_to_disk` calls every shard `data`, in a folder for each split, and `map` leaves its caches there.
        let is_saved = FORMATS[format] == "arrow" && name.starts_with("data-");
        if FORMATS[format] == "arrow" && name.starts_with("cache-") {
            return None;
        }

        let sharded = shard_name(name).map(|shard| shard.0).filter(|_| !is_saved);
        let split_folder = match is_saved {
            true => folders.len().checked_sub(1),
            false => folders
                .iter()
                .rposition(|folder| split_named_in(folder).is_some())
                .filter(|_| sharded.is_none()),
        };
        let split = match split_folder {
            Some(index) if is_saved => Some(folders[index]),
            Some(index) => split_named_in(folders[index]),
            None => sharded.or_else(|| split_named_in(name)),
        };
        folders.truncate(split_folder.unwrap_or(folders.len()));
        let (in_split_folder, is_shard) = (split_folder.is_some(), sharded.is_some());
        Some(Self { path, format, split, in_split_folder, subset: folders.join("/"), is_shard })
    }
}

pub(crate) fn is_data(path: &str) -> bool {
    DataFile::parse(path, "").is_some()
}

/// The split and the number of shards in `SPLIT-00000-of-00003`, which a hash may follow.
fn shard_name(name: &str) -> Option<(&str, usize)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let (split, index) = before.rsplit_once('-')?;
    index.parse::<usize>().ok()?;
    Some((split, after.split(['-', '.']).next()?.parse().ok()?))
}

pub(crate) fn lacks_shards(paths: &[&str]) -> bool {
    paths.iter().any(|path| shard_name(path).is_some_and(|(_, shards)| shards > paths.len()))
}

fn split_named_in(name: &str) -> Option<&'static str> {
    name.split(|c: char| !c.is_alphabetic()).find_map(standard_split)
}

fn standard_split(word: &str) -> Option<&'static str> {
    SPLITS.iter().find(|(_, words)| words.contains(&word)).map(|&(split, _)| split)
}

/// What goes with the split `wanted`, under that name or another for the same.
pub(crate) fn find_split<'a, T>(splits: impl Iterator<Item = (&'a str, T)>, wanted: &str) -> Result<T> {
    let mut splits: Vec<_> = splits.collect();
    let is_alike =
        |name: &str| standard_split(wanted).is_some_and(|usual| standard_split(name) == Some(usual));
    let found = splits
        .iter()
        .position(|split| split.0 == wanted)
        .or_else(|| splits.iter().position(|split| is_alike(split.0)));
    let available = splits.iter().map(|split| split.0.to_owned()).collect();
    found
        .map(|at| splits.swap_remove(at).1)
        .ok_or(LayoutError::NoSuchSplit { split: wanted.into(), available })
}

/// The files of a split, among those of `paths` that start with `root`.
pub(crate) fn select<'a>(
    paths: impl Iterator<Item = &'a str>,
    root: &str,
    subset: Option<&str>,
    split: &str,
) -> Result<Vec<&'a str>> {
    let mut files: Vec<_> = paths.filter_map(|path| DataFile::parse(path, root)).collect();
    if let Some(subset) =
        subset.filter(|subset| *subset != "default" || files.iter().any(|file| file.subset == *subset))
    {
        files.retain(|file| file.subset == subset || file.subset.ends_with(&format!("/{subset}")));
    }
    if files.is_empty() {
        return Err(LayoutError::NoDataFiles { subset: subset.map(str::to_owned) });
    }
    // Beside tables, text files are notes.
    prefer(&mut files, |file| FORMATS[file.format] != "txt");
    prefer(&mut files, |file| file.is_shard && file.subset == "data");

    let unnamed = files.iter().all(|file| file.split.is_none()).then_some("train");
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        if let Some(split) = file.split.or(unnamed) {
            splits.entry(split).or_default().push(file);
        }
    }
    let mut files = find_split(splits.into_iter(), split)?;

    // Files at the top level are the default subset, since no folder's name could choose them.
    prefer(&mut files, |file| file.subset.is_empty());
    let subsets: BTreeSet<_> = files.iter().map(|file| file.subset.clone()).collect();
    if subsets.len() > 1 {
        return Err(LayoutError::AmbiguousSubset { subsets: subsets.into_iter().collect() });
    }
    prefer(&mut files, |file| file.in_split_folder);
    let format = files.iter().map(|file| file.format).min();
    Ok(files.iter().filter(|file| Some(file.format) == format).map(|file| file.path).collect())
}

/// Keeps only the `wanted` files, if there are any.
fn prefer(files: &mut Vec<DataFile>, wanted: impl Fn(&DataFile) -> bool) {
    if files.iter().any(&wanted) {
        files.retain(wanted);
    }
}
