//! The files of a Hub dataset.

use std::fs;
use std::path::PathBuf;

use dataset_layout::{CARD, Layout, LayoutError};

use crate::error::{HubError, Result};
use crate::options::HubOptions;
use crate::progress::Progress;
use crate::repo::{Kind, Repo};
use crate::snapshot;

/// The files of one split of a Hub dataset, in order, downloaded into the cache if need be.
///
/// The `configs:` of the dataset's card say which files those are, or else their names do, as in the `datasets`
/// library; [`dataset_layout`] has the rules. `subset` is needed where there are several and none is the default.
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
        let card = match files.contains(CARD).then(|| snapshot.fetch(CARD, on_progress)) {
            // A cache without the card has the files that their names chose.
            None | Some(Err(HubError::NotCached { .. })) => Vec::new(),
            Some(path) => {
                path.and_then(|path| fs::read(&path).map_err(|cause| HubError::Io { path, cause }))?
            }
        };
        let layout = Layout::new(&files, &String::from_utf8_lossy(&card));
        let chosen = layout.and_then(|layout| layout.files(subset, split));
        let chosen =
            chosen.map_err(|error| snapshot.lacks(&format!("the split `{split}`"), refusal(name, error)))?;
        chosen.iter().map(|file| snapshot.fetch(file, on_progress)).collect()
    })
}

/// The files of a Hub dataset that the globs `patterns` match, downloaded into the cache if need be.
pub fn dataset_files(
    name: &str,
    patterns: &[String],
    options: &HubOptions,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<Vec<PathBuf>> {
    let repo = Repo::new(Kind::Dataset, name, options.revision.as_deref())?;
    snapshot::open(&repo, options, &mut on_progress, |snapshot, on_progress| {
        let files = snapshot.files();
        let chosen = Layout::new(&files, "").and_then(|layout| layout.matching(patterns));
        let chosen = chosen.map_err(|error| snapshot.lacks(&patterns.join(", "), refusal(name, error)))?;
        chosen.iter().map(|file| snapshot.fetch(file, on_progress)).collect()
    })
}

fn refusal(name: &str, error: LayoutError) -> HubError {
    let repo = name.to_owned();
    match error {
        LayoutError::NoSuchSplit { split, available } => HubError::NoSuchSplit { repo, split, available },
        LayoutError::NoDataFiles { subset } => HubError::NoDataFiles { repo, subset },
        LayoutError::AmbiguousSubset { subsets } => HubError::AmbiguousSubset { repo, subsets },
        other => HubError::DatasetLayout { repo, cause: other.to_string() },
    }
}
