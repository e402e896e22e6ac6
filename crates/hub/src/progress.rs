use std::fmt;
use std::time::Duration;

use crate::HubError;

pub(crate) const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// What is happening while files are fetched or sent. Nothing is reported for files that are already cached.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// Sent when a file starts, about ten times a second, and last with `done == total`.
    Downloading {
        /// The file's name in its repository.
        file: &'a str,
        /// Bytes so far, those of an earlier attempt included.
        done: u64,
        /// The file's size in bytes.
        total: u64,
    },
    /// A large file is being read through, to learn whether the Hub has it.
    Hashing {
        /// The file's name in its repository.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// The file's size in bytes.
        total: u64,
    },
    /// As [`Downloading`](Self::Downloading), for a large file that the Hub lacks.
    Uploading {
        /// The file's name in its repository.
        file: &'a str,
        /// Bytes so far. Those of a part that failed are taken off again.
        done: u64,
        /// The file's size in bytes.
        total: u64,
    },
    /// Another thread or process is downloading the same file.
    Waiting {
        /// The file's name in its repository.
        file: &'a str,
    },
    /// A request failed and will be repeated after a pause.
    Retrying {
        /// The failure.
        reason: &'a HubError,
    },
    /// The Hub could not say what is current, so the cached copy is used.
    UsingCache {
        /// The failure.
        reason: &'a HubError,
    },
}

pub(crate) type OnProgress<'a> = &'a mut dyn FnMut(Progress<'_>);

impl fmt::Display for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A failure that is being dealt with needs no remedy.
        let cause = |error: &HubError| match error {
            HubError::Unreachable { reason, .. } | HubError::UploadInterrupted { reason, .. } => {
                reason.clone()
            }
            HubError::RateLimited { retry_after, .. } => crate::error::pause_asked(*retry_after),
            other => other.to_string(),
        };
        let mut bytes = |verb: &str, file: &str, done: u64, total: u64| {
            let (size, unit) = if total < 1_000_000 { (1e3, "kB") } else { (1e6, "MB") };
            write!(f, "{verb} {file}: {:.1} of {:.1} {unit}", done as f64 / size, total as f64 / size)
        };
        match *self {
            Self::Downloading { file, done, total } => bytes("downloading", file, done, total),
            Self::Hashing { file, done, total } => bytes("hashing", file, done, total),
            Self::Uploading { file, done, total } => bytes("uploading", file, done, total),
            Self::Waiting { file } => write!(f, "waiting for another download of {file}"),
            Self::Retrying { reason } => write!(f, "asking the Hub again ({})", cause(reason)),
            Self::UsingCache { reason } => {
                write!(
                    f,
                    "using the cached copy without checking the Hub for a newer one ({})",
                    cause(reason)
                )
            }
        }
    }
}
