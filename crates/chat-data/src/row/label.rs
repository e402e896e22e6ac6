//! A row's verdict on its answer.

use serde_json::Value;

use crate::cell;
use crate::error::excerpt;
use crate::field::is_among;

/// Whether the column `name` calls the answer desirable.
pub(super) fn read(name: &str, value: &Value) -> Result<bool, String> {
    let text = cell::text(value).map_err(|cause| format!("`{name}` {cause}"))?;
    let (is_true, is_false) =
        (is_among(&text, &["true", "1", "1.0"]), is_among(&text, &["false", "0", "0.0"]));
    if is_true || is_false {
        return Ok(is_true);
    }
    Err(format!(
        "`{name}` is {:?}; it must be true or 1 for a good answer, and false or 0 for a bad one",
        excerpt(&text)
    ))
}
