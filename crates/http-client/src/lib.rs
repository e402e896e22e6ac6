//! What temper's HTTP clients share: their TLS settings, and when to try again.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ureq::config::ConfigBuilder;
use ureq::http::HeaderMap;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Longer timeouts mean "never", and could overflow a deadline.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// An agent's settings, with the system's certificates. Statuses and redirects are left to the caller, which
/// knows where its credentials may go.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    ureq::Agent::config_builder()
        .tls_config(tls.unversioned_rustls_crypto_provider(provider).build())
        .user_agent(concat!("temper/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
}

/// The failure of TLS that `error` is, if it is one. Trying again does not mend those.
pub fn tls_error(error: &ureq::Error) -> Option<&rustls::Error> {
    match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}

/// Whether a request that got this status may succeed later.
pub fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// The pause that a response asks for: in `Retry-After` as seconds or a date, in `Retry-After-Ms`, or in
/// `RateLimit: "api";r=0;t=55` once no request remains.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
    let span =
        |text: &str, unit: f64| Duration::try_from_secs_f64(text.trim().parse::<f64>().ok()? * unit).ok();
    let date = |name: &str| httpdate::parse_http_date(header(name)?).ok();
    // The server's own clock, in case ours differs.
    let now = date("date").unwrap_or_else(SystemTime::now);
    let used_up = |policy: &str| {
        let value = |key: &str| policy.split(';').find_map(|part| part.trim().strip_prefix(key));
        span(value("t=").filter(|_| value("r=") == Some("0"))?, 1.0)
    };
    (header("retry-after").and_then(|text| span(text, 1.0)))
        .or_else(|| Some(date("retry-after")?.duration_since(now).unwrap_or_default()))
        .or_else(|| span(header("retry-after-ms")?, 1e-3))
        .or_else(|| header("ratelimit")?.split(',').filter_map(used_up).max())
}

/// Exponential backoff: the pause before each retry of one request.
#[derive(Clone, Debug)]
pub struct Backoff {
    retries: u32,
    pause: Duration,
    longest: Duration,
}

impl Backoff {
    /// `retries` pauses, which double from `first` up to `longest`.
    pub fn new(retries: u32, first: Duration, longest: Duration) -> Self {
        Self { retries, pause: first, longest }
    }
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let pause = self.pause.min(self.longest);
        (self.retries, self.pause) = (self.retries.checked_sub(1)?, pause.saturating_mul(2));
        Some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_asking_for_a_pause_is_read() {
        for (name, value, expected) in [
            ("retry-after", "7", Some(7.0)),
            ("retry-after", "-1", None),
            ("retry-after", "soon", None),
            ("retry-after", "NaN", None),
            ("retry-after", "1e400", None),
            ("retry-after", "Thu, 01 Jan 1970 00:02:00 GMT", Some(30.0)),
            ("retry-after", "Thu, 01 Jan 1970 00:01:00 GMT", Some(0.0)),
            ("retry-after-ms", "250", Some(0.25)),
            ("ratelimit", "\"api\";r=0; t=55", Some(55.0)),
            ("ratelimit", "\"api\";r=480;t=55", None),
            ("ratelimit", "\"api\";r=480;t=55, \"resolvers\";r=0;t=12", Some(12.0)),
        ] {
            let response = ureq::http::Response::builder().header("date", "Thu, 01 Jan 1970 00:01:30 GMT");
            let found = retry_after(response.header(name, value).headers_ref().unwrap());
            assert_eq!(found.map(|pause| pause.as_secs_f64()), expected, "{value}");
        }
    }

    #[test]
    fn without_the_server_s_clock_a_date_is_counted_from_ours() {
        let later = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(120));
        let response = ureq::http::Response::builder().header("retry-after", later);
        assert!((100..=120).contains(&retry_after(response.headers_ref().unwrap()).unwrap().as_secs()));
    }

    #[test]
    fn pauses_double_up_to_the_longest_and_then_end() {
        let pauses = Backoff::new(8, Duration::from_secs(1), Duration::from_secs(60));
        assert_eq!(pauses.map(|pause| pause.as_secs()).collect::<Vec<_>>(), [1, 2, 4, 8, 16, 32, 60, 60]);
    }
}
