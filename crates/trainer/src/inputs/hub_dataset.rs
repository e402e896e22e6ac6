//! Datasets that are named as on the Hub.

use std::path::{Path, PathBuf};

use chat_data::Source;
use hub::{HubError, HubOptions};

use super::download::hub_event;
use crate::Result;
use crate::event::Events;

/// The splits to try, in order, where none is named.
pub(crate) const TRAIN_SPLITS: &[&str] = &["train"];
pub(crate) const EVAL_SPLITS: &[&str] = &["validation", "test"];

/// Gives each of `sources` that is on the Hub its files.
pub(crate) fn fetch(
    mut sources: Vec<Source>,
    splits: &[&str],
    hub: &HubOptions,
    events: Events<'_>,
) -> Result<Vec<Source>> {
    // `--revision` is the model's.
    let mut options = hub.clone();
    options.revision = None;
    for source in &mut sources {
        let path = source.path.clone();
        let Some(dataset) = HubDataset::named_by(&path) else { continue };
        source.config = dataset.subset.map(String::from).or(source.config.take());
        source.split = dataset.split.map(String::from).or(source.split.take());
        source.files = download(dataset.name, source, splits, &options, events)?;
        source.config = None;
    }
    Ok(sources)
}

fn download(
    name: &str,
    source: &Source,
    splits: &[&str],
    options: &HubOptions,
    events: Events<'_>,
) -> Result<Vec<PathBuf>> {
    if !source.data_files.is_empty() {
        return Ok(hub::dataset_files(name, &source.data_files, options, |progress| {
            events(hub_event(progress))
        })?);
    }
    let mut fetch = |split| {
        hub::dataset(name, source.config.as_deref(), split, options, |progress| events(hub_event(progress)))
    };
    let first = fetch(source.split_name().unwrap_or(splits[0]));
    let may_be_another =
        |error: &HubError| matches!(error, HubError::NoSuchSplit { .. }) || options.local_files_only;
    Ok(match (first, splits.get(1)) {
        (Err(error), Some(second)) if source.split.is_none() && may_be_another(&error) => fetch(second)?,
        (files, _) => files?,
    })
}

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
        const FILE_ENDINGS: [&str; 14] = [
            "jsonl", "ndjson", "json", "csv", "tsv", "parquet", "arrow", "xlsx", "gz", "zst", "xz", "bz2",
            "txt", "md",
        ];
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
