//! The libraries for binary formats panic on some damaged files and rare column types.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use crate::{DataError, Result};

/// Runs `read`, and turns its error or its panic into an error about `path`.
///
/// A panic is printed before it can be caught, so a hook keeps these quiet. It hands all others on.
pub(super) fn guarded<T, E: Display>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    thread_local! {
        static READING: Cell<bool> = const { Cell::new(false) };
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !READING.get() {
                previous(info);
            }
        }));
    });
    READING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(|| read().map_err(|error| error.to_string())));
    READING.set(false);
    let result = result.unwrap_or_else(|_| Err("a column cannot be decoded".into()));
    result
        .map_err(|cause| DataError::file(path, format!("{cause}; fetch the file again, or save it as JSONL")))
}
