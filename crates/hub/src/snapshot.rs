//! Decides whether the Hub or the cache answers for a revision, and hands out that commit's files.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::cache::Cache;
use crate::client::Client;
use crate::download::{Download, has_size};
use crate::error::{HubError, Result};
use crate::listing::Listing;
use crate::options::HubOptions;
use crate::progress::{OnProgress, Progress};
use crate::repo::{Repo, is_contained};
use crate::retry::Retries;

/// Calls `choose` to fetch the files that it needs from one commit: the Hub's current one if the Hub
/// answers, else the one in the cache.
pub(crate) fn open<T>(
    repo: &Repo,
    options: &HubOptions,
    on_progress: OnProgress,
    choose: impl Fn(&Snapshot, OnProgress) -> Result<T>,
) -> Result<T> {
    let cache = Cache::new(&options.cache_dir, repo);
    let from_cache = || choose(&Snapshot::cached(repo, options, &cache)?, &mut |_| {});
    if options.local_files_only {
        return from_cache();
    }

    let client = Client::new(repo, options)?;
    let mut retries = Retries::new(options.retries);
    let snapshot = loop {
        match Snapshot::current(&client, &cache) {
            Ok(snapshot) => break snapshot,
            Err(error) => match from_cache() {
                Ok(chosen) => {
                    on_progress(Progress::UsingCache { reason: &error });
                    return Ok(chosen);
                }
                Err(_) => retries.wait(error, on_progress)?,
            },
        }
    };
    let chosen = choose(&snapshot, on_progress)?;
    // Last, so that an interrupted update leaves the previous commit usable offline.
    cache.write_ref(repo.revision, &snapshot.commit)?;
    Ok(chosen)
}

pub(crate) struct Snapshot<'a> {
    pub repo: &'a Repo<'a>,
    options: &'a HubOptions,
    cache: &'a Cache,
    commit: String,
    /// None where another program filled the cache and kept no listing.
    listing: Option<Listing>,
    /// None offline.
    client: Option<&'a Client<'a>>,
}

impl<'a> Snapshot<'a> {
    fn current(client: &'a Client<'a>, cache: &'a Cache) -> Result<Self> {
        let commit = client.commit()?;
        let listing = match cache.read_listing(&commit) {
            Some(listing) => listing,
            None => {
                let listing = client.listing(&commit)?;
                cache.write_listing(&commit, &listing)?;
                listing
            }
        };
        let Client { repo, options, .. } = *client;
        Ok(Self { repo, options, cache, commit, listing: Some(listing), client: Some(client) })
    }

    fn cached(repo: &'a Repo<'a>, options: &'a HubOptions, cache: &'a Cache) -> Result<Self> {
        let commit = repo.pinned_commit().map(str::to_owned).or_else(|| cache.read_ref(repo.revision));
        let commit =
            commit.ok_or_else(|| not_cached(repo, options, &format!("revision `{}`", repo.revision)))?;
        Ok(Self { repo, options, cache, listing: cache.read_listing(&commit), commit, client: None })
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The commit's files, as far as they are known.
    pub fn files(&self) -> BTreeSet<String> {
        match &self.listing {
            Some(listing) => listing.files.keys().cloned().collect(),
            None => self.cache.downloaded_files(&self.commit),
        }
    }

    /// `error` if the repository is known to lack what is `wanted`; without a listing, only the cache is.
    pub fn lacks(&self, wanted: &str, error: HubError) -> HubError {
        if self.listing.is_some() { error } else { not_cached(self.repo, self.options, wanted) }
    }

    pub fn missing(&self, file: &str) -> HubError {
        self.lacks(file, HubError::MissingFile { repo: self.repo.name.to_owned(), file: file.to_owned() })
    }

    /// The local path of `file`, which is downloaded if need be.
    pub fn fetch(&self, file: &str, on_progress: OnProgress) -> Result<PathBuf> {
        if !is_contained(file) {
            return Err(HubError::UnsafeFileName { repo: self.repo.name.to_owned(), file: file.to_owned() });
        }
        let path = self.folder().join(file);
        let Some(listing) = &self.listing else {
            return if path.is_file() { Ok(path) } else { Err(self.missing(file)) };
        };
        let entry = listing.files.get(file).ok_or_else(|| self.missing(file))?;
        if !has_size(&path, entry.size) {
            let client = self.client.ok_or_else(|| not_cached(self.repo, self.options, file))?;
            Download { client, commit: &self.commit, file, entry }.run(self.cache, on_progress)?;
            self.cache.link(entry.hash(), &self.commit, file)?;
        }
        Ok(path)
    }
}

fn not_cached(repo: &Repo, options: &HubOptions, missing: &str) -> HubError {
    HubError::NotCached {
        repo: repo.name.to_owned(),
        missing: missing.to_owned(),
        cache: options.cache_dir.clone(),
    }
}
