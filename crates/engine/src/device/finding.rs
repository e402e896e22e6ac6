//! One line of the doctor's report.

use serde::Serialize;

/// Something that is there, or is not.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A device, a driver or a library.
    pub subject: String,
    /// Whether it can be used.
    pub present: bool,
    /// What it is, or how to get it.
    pub detail: String,
}

impl Finding {
    pub(super) fn new(subject: &str, detail: Result<String, String>) -> Self {
        Self { subject: subject.into(), present: detail.is_ok(), detail: detail.unwrap_or_else(|why| why) }
    }
}
