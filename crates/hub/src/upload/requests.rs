//! The requests of an upload, and what their statuses mean.

use std::time::Duration;

use http_client::{is_transient, retry_after};

use crate::client::{Client, Response, header, is_expiry_message, with_timeout};
use crate::error::{HubError, Result};
use crate::progress::OnProgress;
use crate::retry::Retries;

pub(super) const JSON: &str = "application/json";
const MAX_ERROR_BYTES: u64 = 64 << 10;
const MAX_REASON_CHARS: usize = 500;

impl Client<'_> {
    pub(super) fn retries(&self) -> Retries {
        Retries::for_upload(self.options.retries)
    }

    pub(super) fn get_metadata(&self, url: &str) -> Result<Response> {
        self.get(url, 0, self.options.metadata_timeout)
    }

    /// Follows no redirect. The token goes along if `url` is the Hub's own.
    pub(super) fn post(&self, url: &str, content_type: &str, body: &str) -> Result<Response> {
        let mut request = self.agent.post(url).header("content-type", content_type);
        if content_type.ends_with("+json") {
            request = request.header("accept", content_type);
        }
        if let Some(bearer) = self.authorization_for(url)? {
            request = request.header("authorization", bearer);
        }
        with_timeout(self.options.upload_timeout, request)
            .send(body)
            .map_err(|error| self.transport_error(error))
    }

    /// `response`, if it is a success.
    pub(super) fn error_for_status(&self, response: Response) -> Result<Response> {
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, retry_after) = (response.status().as_u16(), retry_after(response.headers()));
        let (repo, reason) = (self.repo.name.to_owned(), self.error_message(response));
        Err(match status {
            // Git LFS gives these for what lasts: a missing feature, a full store, a spent quota.
            501 | 505.. => HubError::UploadRefused { repo, reason },
            _ if is_transient(status) => self.interruption(reason, retry_after),
            401 if is_expiry_message(&reason) => HubError::TokenExpired,
            401 => HubError::TokenRejected,
            403 | 404 => HubError::NotWritable { repo, reason },
            _ => HubError::UploadRefused { repo, reason },
        })
    }

    /// The status, and the server's own words for it.
    pub(super) fn error_message(&self, response: Response) -> String {
        let status = response.status().as_u16();
        let in_header = header(&response, "x-error-message").map(str::to_owned);
        let body = response.into_body().into_with_config().limit(MAX_ERROR_BYTES).read_to_vec();
        let body: serde_json::Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        match body["error"].as_str().or(body["message"].as_str()).or(in_header.as_deref()) {
            Some(words) => format!("{} (status {status})", self.sanitized(words)),
            None => format!("status {status}"),
        }
    }

    /// A server's words as one short line, without the token.
    pub(super) fn sanitized(&self, words: &str) -> String {
        let words =
            self.options.token.as_ref().map_or_else(|| words.to_owned(), |token| token.hide_in(words));
        words.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_REASON_CHARS).collect()
    }

    pub(super) fn interruption(&self, reason: String, retry_after: Option<Duration>) -> HubError {
        HubError::UploadInterrupted { repo: self.repo.name.to_owned(), reason, retry_after }
    }
}

/// Repeats `attempt` while it fails in ways that may pass.
pub(super) fn retry<T>(
    mut retries: Retries,
    on_progress: OnProgress,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => retries.wait(as_upload_error(error), on_progress)?,
        }
    }
}

/// The client words a lost connection for downloads.
pub(super) fn as_upload_error(error: HubError) -> HubError {
    match error {
        HubError::Unreachable { repo, reason } => {
            HubError::UploadInterrupted { repo, reason, retry_after: None }
        }
        other => other,
    }
}
