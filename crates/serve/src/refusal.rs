//! Errors as OpenAI's API gives them.

use serde_json::{Value, json};
use ureq_proto::http::StatusCode;

/// Why a request gets no answer.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, param: None, message: message.into() }
    }

    /// A fault in the parameter `param`, with whose name the message starts.
    pub fn of(param: &str, code: &'static str, cause: impl std::fmt::Display) -> Self {
        let message = format!("`{param}`: {cause}");
        Self { status: StatusCode::BAD_REQUEST, code, param: Some(param.into()), message }
    }

    pub fn invalid(param: &str, cause: impl std::fmt::Display) -> Self {
        Self::of(param, "invalid_value", cause)
    }

    pub fn unsupported(param: &str, remedy: &str) -> Self {
        Self::of(param, "unsupported_parameter", format!("temper does not implement this; {remedy}"))
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause.to_string())
    }

    pub fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// The start of a client's own text, for a message that quotes it.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(80).collect()
}
