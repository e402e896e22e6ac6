//! How long a failed request waits before it is made again.

use std::thread;
use std::time::Duration;

use http_client::Backoff;

use crate::error::{HubError, Result};
use crate::progress::{OnProgress, Progress};

const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest wait that a server can ask for: the window of the Hub's rate limits.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// The retries that one request has left.
pub(crate) struct Retries(Backoff);

impl Retries {
    pub fn new(count: u32) -> Self {
        Self(Backoff::new(count, Duration::from_millis(500), MAX_BACKOFF))
    }

    /// With longer pauses. A download can go on later from its last byte; an upload loses a whole file.
    pub fn for_upload(count: u32) -> Self {
        Self(Backoff::new(count, Duration::from_secs(2), MAX_BACKOFF))
    }

    /// Pauses if another attempt is worth making, and otherwise gives the error back.
    pub fn wait(&mut self, error: HubError, on_progress: OnProgress) -> Result<()> {
        let Some(pause) = self.pause_after(&error) else { return Err(error) };
        on_progress(Progress::Retrying { reason: &error });
        thread::sleep(pause);
        Ok(())
    }

    fn pause_after(&mut self, error: &HubError) -> Option<Duration> {
        let pause = self.0.next()?;
        Some(match *error {
            HubError::UploadInterrupted { retry_after: Some(asked), .. } => MAX_RETRY_AFTER.min(asked),
            // A download can go on at any later time, so it does not sit out a pause beyond the limit.
            HubError::RateLimited { retry_after: Some(asked), .. } if asked > MAX_RETRY_AFTER => return None,
            // The Hub rounds the window's end to whole seconds.
            HubError::RateLimited { retry_after: Some(asked), .. } => asked + Duration::from_secs(1),
            HubError::RateLimited { .. } => pause * 16,
            HubError::Unreachable { .. } | HubError::UploadInterrupted { .. } => pause,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_sets_the_pause_within_a_limit() {
        for (asked, expected) in [(None, 2), (Some(0), 0), (Some(45), 45), (Some(u64::MAX), 300)] {
            let retry_after = asked.map(Duration::from_secs);
            let error =
                HubError::UploadInterrupted { repo: "a/b".into(), reason: "busy".into(), retry_after };
            assert_eq!(Retries::for_upload(1).pause_after(&error), Some(Duration::from_secs(expected)));
        }
    }
}
