//! Paths, globs and folders to files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use dataset_layout::{CARD, Layout, LayoutError};

use crate::format::{DATA_EXTENSIONS, TEXT_EXTENSIONS, extension, is_pipe};
use crate::{DataError, Result, Source};

const TRAIN_WORDS: [&str; 2] = ["train", "training"];
const VALIDATION_WORDS: [&str; 5] = ["val", "valid", "validation", "eval", "dev"];
const SETTINGS_WORDS: [&str; 5] = ["config", "args", "stats", "metrics", "results"];
const TABLE_EXTENSIONS: [&str; 6] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet"];
/// JSON that a folder of source code has, and that is no dataset.
const PROJECT_FILES: [&str; 6] =
    ["package.json", "package-lock.json", "tsconfig.json", "jsconfig.json", "composer.json", "deno.json"];
/// Folders of what a build makes or fetches.
const BUILT_FOLDERS: [&str; 4] = ["node_modules", "target", "__pycache__", "venv"];

/// Which of a folder's files are wanted, where no split is named.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Train,
    /// The validation files, or the training files if there are none.
    Evaluation,
}

/// The files of `source`: at least one.
pub(crate) fn files(source: &Source, role: Role) -> Result<Vec<PathBuf>> {
    let path = source.path.as_path();
    let files = match fs::metadata(path) {
        _ if !source.files.is_empty() => return Ok(source.files.clone()),
        _ if is_pipe(path) => vec![path.to_owned()],
        Ok(found) if found.is_dir() => return in_folder(source, role),
        Ok(found) if found.is_file() => vec![path.to_owned()],
        Ok(_) => return Err(DataError::file(path, "this is a device; give a file, or pipe the data in")),
        Err(_) if path.to_string_lossy().contains(['*', '?', '[']) => matching(path)?,
        Err(error) => return Err(DataError::io(path)(error)),
    };
    let has_subsets = files.iter().all(|file| extension(file) == "xlsx");
    let lacked = match (source.split_name(), &source.config) {
        _ if !source.data_files.is_empty() => "`data_files`".into(),
        (Some(split), _) if split != "train" => format!("split `{split}`"),
        (_, Some(config)) if config != "default" && !has_subsets => format!("subset `{config}`"),
        _ => return Ok(files),
    };
    Err(DataError::file(
        path,
        format!("a file has no {lacked}; give the dataset's folder, or leave that out"),
    ))
}

/// The validation files of `source`, if it is a folder that has any.
pub(crate) fn validation(source: &Source) -> Result<Vec<PathBuf>> {
    if !source.files.is_empty() || !source.data_files.is_empty() || !source.path.is_dir() {
        return Ok(Vec::new());
    }
    match Tree::if_laid_out(source)? {
        Some(tree) => Ok(tree.split_like(&VALIDATION_WORDS)?.unwrap_or_default()),
        None => in_one_format(&source.path, Folder::list(&source.path)?.validation()),
    }
}

fn matching(pattern: &Path) -> Result<Vec<PathBuf>> {
    let found = glob::glob(&pattern.to_string_lossy())
        .map_err(|error| DataError::file(pattern, format!("a bad glob: {error}")))?;
    let found: Vec<_> = found.collect::<Result<_, _>>().map_err(|error| DataError::file(pattern, error))?;
    let files: Vec<_> = found.into_iter().filter(|path| path.is_file()).collect();
    if files.is_empty() { Err(DataError::file(pattern, "no file matches this glob")) } else { Ok(files) }
}

fn in_folder(source: &Source, role: Role) -> Result<Vec<PathBuf>> {
    if role == Role::Evaluation && source.split.is_none() {
        let files = validation(source)?;
        if !files.is_empty() {
            return Ok(files);
        }
    }
    match Tree::if_laid_out(source)? {
        Some(tree) => tree.files(role),
        None => Folder::list(&source.path)?.train(),
    }
}

/// `train.csv` beside `train.jsonl` is likely the same rows twice.
fn in_one_format(folder: &Path, files: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    match files.iter().find(|file| file.extension() != files[0].extension()) {
        Some(other) => {
            let (a, b) = (files[0].display(), other.display());
            Err(DataError::file(folder, format!("both {a} and {b} could be meant; name the files to use")))
        }
        None => Ok(files),
    }
}

fn has_word(name: &str, words: &[&str]) -> bool {
    name.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
}

/// The paths of the files below `root`, from there. Hidden ones are passed over, and so are links to folders
/// above them.
fn walk(root: &Path) -> Result<BTreeSet<String>> {
    let (mut files, mut folders, mut entered) = (BTreeSet::new(), vec![String::new()], BTreeSet::new());
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        if !entered.insert(path.canonicalize().map_err(DataError::io(&path))?) {
            continue;
        }
        for entry in fs::read_dir(&path).map_err(DataError::io(&path))? {
            let entry = entry.map_err(DataError::io(&path))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.path().is_dir() {
                _ if name.starts_with('.') => {}
                true if BUILT_FOLDERS.contains(&name.as_str()) => {}
                true => folders.push(format!("{folder}{name}/")),
                false => _ = files.insert(format!("{folder}{name}")),
            }
        }
    }
    Ok(files)
}

/// A folder that is laid out as for the `datasets` library.
struct Tree<'a> {
    source: &'a Source,
    paths: BTreeSet<String>,
    card: String,
}

impl<'a> Tree<'a> {
    /// It is one if it has a card with `configs`, shards in `data/` or the files of `save_to_disk`, or if
    /// `source` asks for a part that only such a folder has.
    fn if_laid_out(source: &'a Source) -> Result<Option<Self>> {
        let root = &source.path;
        let card = String::from_utf8_lossy(&fs::read(root.join(CARD)).unwrap_or_default()).into_owned();
        let has_configs =
            Layout::new(&BTreeSet::new(), &card).map_err(|error| DataError::file(root, error))?.has_configs();
        let mut in_data = fs::read_dir(root.join("data")).into_iter().flatten().flatten();
        let is_laid_out = has_configs
            || source.config.is_some()
            || source.split_name().is_some_and(|split| split != "train")
            || !source.data_files.is_empty()
            || is_saved(root)
            || in_data.any(|entry| entry.file_name().to_string_lossy().contains("-00000-of-"));
        is_laid_out.then(|| Ok(Self { source, paths: walk(root)?, card })).transpose()
    }

    fn choose<'b>(
        &'b self,
        choose: impl FnOnce(Layout<'b>) -> Result<Vec<&'b str>, LayoutError>,
    ) -> Result<Vec<PathBuf>, LayoutError> {
        Ok(choose(Layout::new(&self.paths, &self.card)?)?
            .iter()
            .map(|path| self.source.path.join(path))
            .collect())
    }

    fn split(&self, split: &str) -> Result<Vec<PathBuf>, LayoutError> {
        self.choose(|layout| layout.files(self.source.config.as_deref(), split))
    }

    /// The split that has the first of `words` for its name, or else the only one with any of them in it.
    fn split_like(&self, words: &[&str]) -> Result<Option<Vec<PathBuf>>> {
        let files = match self.split(words[0]) {
            Err(LayoutError::NoSuchSplit { mut available, .. }) => {
                available.retain(|split| has_word(split, words));
                let [only] = &available[..] else { return Ok(None) };
                self.split(only)
            }
            files => files,
        };
        files.map(Some).map_err(|error| DataError::file(&self.source.path, error))
    }

    fn files(&self, role: Role) -> Result<Vec<PathBuf>> {
        let files = match self.source.split_name() {
            _ if !self.source.data_files.is_empty() => {
                self.choose(|layout| layout.matching(&self.source.data_files))
            }
            Some(split) => self.split(split),
            None => {
                let test = if role == Role::Evaluation { self.split_like(&["test"])? } else { None };
                let found = if test.is_some() { test } else { self.split_like(&TRAIN_WORDS)? };
                found.map_or_else(|| self.split("train"), Ok)
            }
        };
        files.map_err(|error| DataError::file(&self.source.path, error))
    }
}

/// Whether `save_to_disk` wrote the folder.
fn is_saved(folder: &Path) -> bool {
    folder.join("dataset_dict.json").exists()
        || folder.join("state.json").exists() && folder.join("dataset_info.json").exists()
}

/// The data files of a folder, and of its subfolders `data`, `train` and `validation`, sorted.
struct Folder<'a> {
    path: &'a Path,
    files: Vec<PathBuf>,
}

impl<'a> Folder<'a> {
    fn list(path: &'a Path) -> Result<Self> {
        // Spark writes a folder where others write a file.
        let named = || TRAIN_WORDS.iter().chain(&VALIDATION_WORDS);
        let parts = named()
            .flat_map(|name| ["parquet", "json", "csv"].map(|ending| path.join(format!("{name}.{ending}"))));
        let subfolders = ["data"].iter().chain(named()).map(|name| path.join(name)).chain(parts);
        let mut all = Vec::new();
        for folder in subfolders.filter(|folder| folder.is_dir()).chain([path.to_owned()]) {
            for entry in fs::read_dir(&folder).map_err(DataError::io(&folder))? {
                let entry = entry.map_err(DataError::io(&folder))?;
                let name = entry.file_name().to_string_lossy().into_owned();
                // The second is Excel's lock.
                let is_hidden = name.starts_with(['.', '~']) || PROJECT_FILES.contains(&name.as_str());
                all.extend(Some(entry.path()).filter(|file| !is_hidden && file.is_file()));
            }
        }
        all.sort();
        let of = |endings: &[&str]| {
            let files =
                all.iter().filter(|file| endings.contains(&extension(file).as_str())).cloned().collect();
            Self { path, files }
        };
        // A workbook beside tables is what they were saved from, and text files are notes.
        let (tables, texts) = (of(&TABLE_EXTENSIONS), of(&["txt"]));
        let tables = if tables.files.is_empty() { of(&DATA_EXTENSIONS) } else { tables };
        let is_corpus =
            tables.files.is_empty() && texts.files.iter().any(|file| texts.says(file, &TRAIN_WORDS));
        Ok(if is_corpus { texts } else { tables })
    }

    fn name(&self, file: &Path) -> String {
        file.strip_prefix(self.path).unwrap_or(file).to_string_lossy().into_owned()
    }

    /// Whether one of `words` is a word of the file's name, and the name is not that of a settings file.
    fn says(&self, file: &Path, words: &[&str]) -> bool {
        let name = self.name(file);
        has_word(&name, words) && !has_word(&name, &SETTINGS_WORDS)
    }

    fn validation(&self) -> Vec<PathBuf> {
        let wanted = |file: &&PathBuf| self.says(file, &VALIDATION_WORDS) && !self.says(file, &["train"]);
        self.files.iter().filter(wanted).cloned().collect()
    }

    fn train(&self) -> Result<Vec<PathBuf>> {
        let validation = self.validation();
        let others: Vec<_> = self.files.iter().filter(|file| !validation.contains(file)).cloned().collect();
        let train: Vec<_> = others.iter().filter(|file| self.says(file, &TRAIN_WORDS)).cloned().collect();
        let starts = |file: &Path, start| {
            file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
        };
        let dated = others.iter().filter(|file| extension(file) == "jsonl" && starts(file, "sft-"));
        let newest =
            dated.max_by_key(|file| (file.metadata().and_then(|found| found.modified()).ok(), *file));
        let files = match newest {
            _ if !train.is_empty() => return in_one_format(self.path, train),
            Some(newest) => vec![newest.clone()],
            None if self.files.is_empty() => self.texts()?,
            None if others.len() == 1 || others.iter().all(|file| starts(file, "part-")) => {
                in_one_format(self.path, others)?
            }
            None => Vec::new(),
        };
        if !files.is_empty() {
            return Ok(files);
        }
        let names: Vec<_> = self.files.iter().take(10).map(|file| self.name(file)).collect();
        let found = if names.is_empty() { "no data files".into() } else { names.join(", ") };
        let cause = format!(
            "no `train` file and no `sft-*.jsonl` here (found {found}); name the files to use, or a glob"
        );
        Err(DataError::file(self.path, cause))
    }

    /// Every text and source file below it, unless it is a dataset whose tables lie further down.
    fn texts(&self) -> Result<Vec<PathBuf>> {
        let files: Vec<_> = walk(self.path)?.iter().map(|path| self.path.join(path)).collect();
        let of = |endings: &[&str]| {
            files
                .iter()
                .filter(|file| endings.contains(&extension(file).as_str()))
                .cloned()
                .collect::<Vec<_>>()
        };
        let (texts, tables) = (of(&[&TEXT_EXTENSIONS[..], &["txt"]].concat()), of(&DATA_EXTENSIONS));
        match tables.first() {
            Some(table) if texts.iter().filter(|file| !file.ends_with(CARD)).count() <= tables.len() => {
                let cause = format!(
                    "its data, such as {}, is in subfolders; name one with --dataset-config",
                    self.name(table)
                );
                Err(DataError::file(self.path, cause))
            }
            _ => Ok(texts),
        }
    }
}
