//! The bytes of one file to upload.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use crate::error::{HubError, Result};
use crate::listing::sha256;
use crate::progress::{OnProgress, Progress, REPORT_INTERVAL};
use crate::repo::is_contained;

#[derive(Debug, Clone)]
pub(super) enum Contents {
    File(PathBuf),
    Bytes(Vec<u8>),
}

impl Contents {
    fn size_and_time(&self) -> io::Result<(u64, Option<SystemTime>)> {
        match self {
            Self::Bytes(bytes) => Ok((bytes.len() as u64, None)),
            Self::File(path) => match fs::metadata(path)? {
                file if file.is_file() => Ok((file.len(), file.modified().ok())),
                _ => Err(io::Error::other("it is not a regular file")),
            },
        }
    }
}

/// A file as it was when the upload began.
pub(super) struct UploadFile<'a> {
    pub name: &'a str,
    pub size: u64,
    contents: &'a Contents,
    modified: Option<SystemTime>,
    sha256: Option<String>,
}

impl<'a> UploadFile<'a> {
    pub fn new(name: &'a str, contents: &'a Contents) -> Result<Self> {
        require_name(name)?;
        let (size, modified) = contents.size_and_time().map_err(|cause| unfit(name, cause))?;
        Ok(Self { name, size, contents, modified, sha256: None })
    }

    /// At most `length` bytes from `offset` on.
    pub fn open(&self, offset: u64, length: u64) -> Result<Box<dyn Read + 'a>> {
        Ok(match self.contents {
            Contents::Bytes(bytes) => Box::new(bytes[offset as usize..].take(length)),
            Contents::File(path) => {
                let file =
                    File::open(path).and_then(|mut file| file.seek(SeekFrom::Start(offset)).map(|_| file));
                Box::new(file.map_err(|cause| unfit(self.name, cause))?.take(length))
            }
        })
    }

    /// At most its first `length` bytes.
    pub fn start(&self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(0, length)?.read_to_end(&mut bytes).map_err(|cause| unfit(self.name, cause))?;
        Ok(bytes)
    }

    /// Reads the file through, the first time.
    pub fn sha256(&mut self, on_progress: OnProgress) -> Result<String> {
        if let Some(hash) = &self.sha256 {
            return Ok(hash.clone());
        }
        let (file, total, mut done, mut reported) = (self.name, self.size, 0, Instant::now());
        let reader = ProgressReader::new(self.open(0, total)?, total, |count| {
            done += count;
            if done == total || reported.elapsed() >= REPORT_INTERVAL {
                on_progress(Progress::Hashing { file, done, total });
                reported = Instant::now();
            }
        });
        let hash = sha256(reader).map_err(|cause| unfit(file, cause))?;
        Ok(self.sha256.insert(hash).clone())
    }

    /// What was sent of a file that has changed may not be what its hash says.
    pub fn require_unchanged(&self) -> Result<()> {
        match self.contents.size_and_time() {
            Ok(now) if now == (self.size, self.modified) => Ok(()),
            _ => Err(unfit(self.name, CHANGED)),
        }
    }
}

const CHANGED: &str = "it changed during the upload; let what writes it finish first";

/// A reader of exactly `left` more bytes, which reports each count.
pub(super) struct ProgressReader<R, F> {
    reader: R,
    left: u64,
    on_read: F,
    /// Why reading failed, which an HTTP client would pass off as the network's fault.
    pub fault: Option<String>,
}

impl<R: Read, F: FnMut(u64)> ProgressReader<R, F> {
    pub fn new(reader: R, length: u64, on_read: F) -> Self {
        Self { reader, left: length, on_read, fault: None }
    }
}

impl<R: Read, F: FnMut(u64)> Read for ProgressReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let read = self.reader.read(buffer);
        let read = read.and_then(|count| if count == 0 { Err(io::Error::other(CHANGED)) } else { Ok(count) });
        let count = read.inspect_err(|cause| self.fault = Some(cause.to_string()))?;
        self.left -= count as u64;
        (self.on_read)(count as u64);
        Ok(count)
    }
}

pub(super) fn require_name(name: &str) -> Result<()> {
    if is_contained(name) && !name.split('/').any(|part| part == ".git" || part == ".cache") {
        return Ok(());
    }
    Err(unfit(&format!("{name:?}"), "a repository cannot hold that name; rename it"))
}

pub(super) fn unfit(file: &str, reason: impl ToString) -> HubError {
    HubError::UnfitFile { file: file.to_owned(), reason: reason.to_string() }
}
