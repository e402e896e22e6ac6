//! One repository's part of `huggingface_hub`'s cache.
//!
//! ```text
//! models--owner--name/blobs/<hash>               contents
//! models--owner--name/snapshots/<commit>/<file>  relative links to the blobs
//! models--owner--name/refs/<revision>            the commit that a branch or tag last named
//! models--owner--name/trees/<commit>.json        all the commit's files, downloaded or not
//! .locks/models--owner--name/<hash>.lock
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::error::{At, Result};
use crate::listing::Listing;
use crate::repo::{Repo, is_hex};

pub(crate) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache_dir: &Path, repo: &Repo) -> Self {
        let folder = format!("{}--{}", repo.kind.plural(), repo.name.replace('/', "--"));
        Self { root: cache_dir.join(&folder), locks: cache_dir.join(".locks").join(folder) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    pub fn lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn read_ref(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        is_hex(text.trim(), 40).then(|| text.trim().to_owned())
    }

    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit || self.read_ref(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        write_record(&self.root.join("refs").join(revision), |file| {
            io::Write::write_all(file, commit.as_bytes())
        })
    }

    /// A damaged listing counts as absent, since the Hub can give it again.
    pub fn read_listing(&self, commit: &str) -> Option<Listing> {
        let bytes = fs::read(self.listing(commit)).ok()?;
        serde_json::from_slice(&bytes).ok().filter(Listing::is_valid)
    }

    pub fn write_listing(&self, commit: &str, listing: &Listing) -> Result<()> {
        write_record(&self.listing(commit), |file| io::Write::write_all(file, &serde_json::to_vec(listing)?))
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.root.join("trees").join(format!("{commit}.json"))
    }

    /// The files that a snapshot holds, for caches written without a listing.
    pub fn downloaded_files(&self, commit: &str) -> BTreeSet<String> {
        let mut files = BTreeSet::new();
        let mut folders = vec![(self.snapshot(commit), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push((entry.path(), name + "/"));
                } else {
                    files.insert(name);
                }
            }
        }
        files
    }

    /// Makes a blob appear as `file` in a snapshot, in place of whatever is there.
    pub fn link(&self, hash: &str, commit: &str, file: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        let folder = create_parent(&path)?;
        let levels = 2 + file.matches('/').count();
        let target: PathBuf = std::iter::repeat_n("..", levels).chain(["blobs", hash]).collect();
        let blob = self.blob(hash);
        let staged = tempfile::Builder::new().make_in(folder, |staged| {
            // Windows and some file systems have no links.
            platform::files::symlink(&target, staged)
                .or_else(|_| fs::hard_link(&blob, staged))
                .or_else(|_| io::copy(&mut File::open(&blob)?, &mut File::create_new(staged)?).map(drop))
        });
        staged.and_then(|staged| Ok(staged.persist(&path)?)).at(&path)
    }
}

pub(crate) fn create_parent(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).at(folder)?;
    Ok(folder)
}

/// Writes a small file atomically. A read-only cache can serve its files without these records.
fn write_record(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let written = fs::create_dir_all(folder).and_then(|()| {
        // Unlike a temporary file's, these permissions let other users share the cache.
        let mut staged = tempfile::Builder::new().make_in(folder, |staged| File::create_new(staged))?;
        write(staged.as_file_mut())?;
        staged.persist(path)?;
        Ok(())
    });
    match written {
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            Ok(())
        }
        other => other.at(path),
    }
}
