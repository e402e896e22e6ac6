//! Pauses that double, between a limited number of attempts.

use std::thread;
use std::time::{Duration, SystemTime};

use crate::client::{Response, header};
use crate::error::{HubError, Result};
use crate::progress::{OnProgress, Progress};

/// The longest wait that a server can ask for: the window of the Hub's rate limits.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// The wait in `Retry-After`, or in the Hub's `RateLimit: "api";r=0;t=55` once no request remains.
pub(crate) fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let date = |name: &str| httpdate::parse_http_date(header(response, name)?).ok();
    let until = || {
        Some(
            date("retry-after")?
                .duration_since(date("date").unwrap_or_else(SystemTime::now))
                .unwrap_or_default(),
        )
    };
    let used_up = |policy: &str| {
        let value = |key: &str| policy.split(';').find_map(|part| part.trim().strip_prefix(key));
        seconds(value("t=").filter(|_| value("r=") == Some("0"))?)
    };
    let limits = || header(response, "ratelimit")?.split(',').filter_map(used_up).max();
    header(response, "retry-after").and_then(seconds).or_else(until).or_else(limits)
}

pub(crate) struct Backoff {
    retries_left: u32,
    pause: Duration,
}

impl Backoff {
    pub fn new(retries: u32) -> Self {
        Self { retries_left: retries, pause: Duration::from_millis(500) }
    }

    /// For uploads. A download can go on later from its last byte; an upload loses a whole file.
    pub fn patient(retries: u32) -> Self {
        Self { retries_left: retries, pause: Duration::from_secs(2) }
    }

    /// Pauses if another attempt is worth making, and otherwise gives the error back.
    pub fn wait(&mut self, error: HubError, on_progress: OnProgress) -> Result<()> {
        // A download can go on at any later time, so it does not sit out a pause beyond the limit.
        let is_too_long = matches!(error, HubError::RateLimited { retry_after: Some(asked), .. } if asked > MAX_RETRY_AFTER);
        if !error.is_transient() || is_too_long || self.retries_left == 0 {
            return Err(error);
        }
        on_progress(Progress::Retrying { reason: &error });
        thread::sleep(self.pause_after(&error));
        self.retries_left -= 1;
        self.pause = (self.pause * 2).min(Duration::from_secs(30));
        Ok(())
    }

    fn pause_after(&self, error: &HubError) -> Duration {
        match error {
            HubError::UploadInterrupted { retry_after: Some(asked), .. } => MAX_RETRY_AFTER.min(*asked),
            // The Hub rounds the window's end to whole seconds.
            HubError::RateLimited { retry_after: Some(asked), .. } => *asked + Duration::from_secs(1),
            HubError::RateLimited { .. } => self.pause * 16,
            _ => self.pause,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_asking_for_a_pause_is_read() {
        for (name, value, expected) in [
            ("retry-after", "7", Some(7)),
            ("retry-after", "-1", None),
            ("retry-after", "Thu, 01 Jan 1970 00:02:00 GMT", Some(30)),
            ("ratelimit", "\"api\";r=0; t=55", Some(55)),
            ("ratelimit", "\"api\";r=480;t=55", None),
            ("ratelimit", "\"api\";r=480;t=55, \"resolvers\";r=0;t=12", Some(12)),
        ] {
            let response = ureq::http::Response::builder().header("date", "Thu, 01 Jan 1970 00:01:30 GMT");
            let response = response.header(name, value).body(ureq::Body::builder().data(""));
            assert_eq!(retry_after(&response.unwrap()), expected.map(Duration::from_secs), "{value}");
        }
    }

    #[test]
    fn the_server_sets_the_pause_within_a_limit() {
        for (asked, expected) in [(None, 2), (Some(0), 0), (Some(45), 45), (Some(u64::MAX), 300)] {
            let retry_after = asked.map(Duration::from_secs);
            let error =
                HubError::UploadInterrupted { repo: "a/b".into(), reason: "busy".into(), retry_after };
            assert_eq!(Backoff::patient(1).pause_after(&error).as_secs(), expected);
        }
    }
}
