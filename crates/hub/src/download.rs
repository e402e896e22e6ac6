//! One file from the Hub into `blobs/`: locked, resumed, verified, and then renamed into place.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Instant;

use crate::cache::{Cache, create_parent};
use crate::client::Client;
use crate::error::{At, HubError, Result};
use crate::listing::Entry;
use crate::progress::{OnProgress, Progress, REPORT_INTERVAL};
use crate::retry::Retries;

/// The largest file that the Hub serves without Xet.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;

pub(crate) struct Download<'a> {
    pub client: &'a Client<'a>,
    pub commit: &'a str,
    pub file: &'a str,
    pub entry: &'a Entry,
}

impl Download<'_> {
    /// Returns once the blob is in the cache, whoever put it there.
    pub fn run(&self, cache: &Cache, on_progress: OnProgress) -> Result<()> {
        let blob = cache.blob(self.entry.hash());
        if has_size(&blob, self.entry.size) {
            return Ok(());
        }
        let lock = self.lock(&cache.lock(self.entry.hash()), on_progress)?;
        if has_size(&blob, self.entry.size) {
            return Ok(());
        }

        let folder = create_parent(&blob)?;
        // Without a lock the partial file cannot be shared, so it is private and is not resumed later.
        let private = lock.is_none().then(|| tempfile::tempdir_in(folder)).transpose().at(folder)?;
        let folder = private.as_ref().map_or(folder, |private| private.path());
        let path = folder.join(format!("{}.incomplete", self.entry.hash()));
        let partial = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let mut partial = Partial { file: partial.at(&path)?, path: &path };

        let inherited = partial.len()? > 0;
        let mut sound = self.complete(&mut partial, on_progress)?;
        if !sound && inherited {
            partial.truncate(0)?;
            sound = self.complete(&mut partial, on_progress)?;
        }
        partial.file.sync_all().at(&path)?;
        drop(partial);
        if sound {
            return fs::rename(&path, &blob).at(&blob);
        }
        fs::remove_file(&path).at(&path)?;
        Err(HubError::Corrupt { repo: self.client.repo.name.to_owned(), file: self.file.to_owned() })
    }

    /// The lock that `huggingface_hub` takes too, or none on a file system that has no locks.
    fn lock(&self, path: &Path, on_progress: OnProgress) -> Result<Option<File>> {
        create_parent(path)?;
        let lock = File::options().create(true).append(true).open(path).at(path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_progress(Progress::Waiting { file: self.file });
                lock.lock().at(path)?;
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        Ok(Some(lock))
    }

    /// Fetches what `partial` lacks, and says whether the whole has the right size and hash.
    fn complete(&self, partial: &mut Partial, on_progress: OnProgress) -> Result<bool> {
        let mut retries = Retries::new(self.client.options.retries);
        let mut furthest = partial.len()?;
        while partial.len()? < self.entry.size {
            let Err(error) = self.receive(partial, on_progress) else { break };
            if partial.len()? > furthest {
                furthest = partial.len()?;
                retries = Retries::new(self.client.options.retries);
            }
            retries.wait(error, on_progress)?;
        }
        partial.file.rewind().at(partial.path)?;
        Ok(partial.len()? == self.entry.size && self.entry.matches(&partial.file).at(partial.path)?)
    }

    /// One request. It reads no more than the listed size, whatever the server sends.
    fn receive(&self, partial: &mut Partial, on_progress: OnProgress) -> Result<()> {
        let (file, total, repo) = (self.file, self.entry.size, self.client.repo);
        let (mut done, body) =
            self.client.open(self.commit, file, partial.len()?).map_err(|error| match error {
                // It is asked for all the same, since a mirror may serve it.
                HubError::Refused { repo, .. }
                | HubError::NotFound { repo }
                | HubError::RevisionNotFound { repo, .. }
                    if total > MAX_HTTP_BYTES =>
                {
                    HubError::OnlyOnXet { repo, file: file.to_owned() }
                }
                other => other,
            })?;
        partial.truncate(done)?;
        on_progress(Progress::Downloading { file, done, total });

        let mut body = body.take(total.saturating_sub(done));
        let mut buffer = vec![0; 1 << 18];
        let mut reported = Instant::now();
        while done < total {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Err(repo.unreachable(format!("{file} ended after {done} of {total} bytes"))),
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(repo.unreachable(format!("{file} broke off ({error})"))),
            };
            partial.file.write_all(&buffer[..count]).at(partial.path)?;
            done += count as u64;
            if done == total || reported.elapsed() >= REPORT_INTERVAL {
                on_progress(Progress::Downloading { file, done, total });
                reported = Instant::now();
            }
        }
        Ok(())
    }
}

struct Partial<'a> {
    file: File,
    path: &'a Path,
}

impl Partial<'_> {
    fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().at(self.path)?.len())
    }

    fn truncate(&mut self, len: u64) -> Result<()> {
        self.file.set_len(len).and_then(|()| self.file.seek(SeekFrom::Start(len))).map(drop).at(self.path)
    }
}

pub(crate) fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.len() == size)
}
