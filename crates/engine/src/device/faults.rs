//! A GPU's faults as errors.
//!
//! cubecl panics when a device fails. Some of those panics happen on its own thread, which swallows
//! them, and a later read can then succeed over garbage. So a hook records them as they happen.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, Once, PoisonError};

/// The first panic since [`catch`] last looked.
static FAULT: Mutex<Option<String>> = Mutex::new(None);

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

fn install_hook() {
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let on_device_thread = std::thread::current().name().is_some_and(|name| name.starts_with("DSD-"));
        if on_device_thread || CATCHING.get() {
            let message = info.payload_as_str().unwrap_or("an unknown fault");
            FAULT.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| summarise(message));
        } else {
            previous(info);
        }
    }));
}

/// One line, without the kernel's source, which a compiler's error goes on to quote in full.
fn summarise(message: &str) -> String {
    let cause = message.split("[Source]").next().unwrap_or(message);
    // cubecl quotes a runtime's words inside an error's debugging form.
    let quoted = cause.split_once("reason: \"").and_then(|(_, rest)| rest.rsplit_once("\", backtrace"));
    quoted
        .map_or(cause, |(reason, _)| reason)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(600)
        .collect()
}

fn with_catching<T>(catching: bool, work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let before = CATCHING.replace(catching);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(before);
    result
}

/// Does `work`, and returns the first panic in it or on a device's thread. Those print nothing.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(install_hook);
    let result = with_catching(true, work);
    match FAULT.lock().unwrap_or_else(PoisonError::into_inner).take() {
        Some(fault) => Err(fault),
        None => Ok(result.unwrap_or_else(|payload| panic::resume_unwind(payload))),
    }
}

/// Whether [`catch`] will return a panic.
pub(crate) fn is_pending() -> bool {
    FAULT.lock().unwrap_or_else(PoisonError::into_inner).is_some()
}

/// Calls the user's own code from within [`catch`]. Its panics stay panics.
pub(crate) fn let_through<T>(work: impl FnOnce() -> T) -> T {
    with_catching(false, work).unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Whether the fault is a lack of memory, and if so the size that was refused, where it says.
pub(crate) fn refused_bytes(fault: &str) -> Option<Option<u64>> {
    if let Some((_, rest)) = fault.split_once("can't allocate buffer of size: ") {
        return Some(rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok()));
    }
    let lowered = fault.to_lowercase().replace('_', " ");
    ["out of memory", "not enough memory"].iter().any(|words| lowered.contains(words)).then_some(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_swallowed_panic_is_an_error_and_the_user_s_own_is_not() {
        let swallowed = || {
            let thread = std::thread::Builder::new().name("DSD-0-0".into());
            thread.spawn(|| panic!("can't allocate buffer of size: 4096\nbacktrace")).unwrap().join().is_err()
        };
        assert_eq!(refused_bytes(&catch(swallowed).unwrap_err()), Some(Some(4096)));
        assert_eq!(catch(|| 7), Ok(7));
        assert_eq!(
            summarise(r#"it ran: Generic { reason: "an illegal address", backtrace: None }"#),
            "an illegal address"
        );
        assert_eq!(refused_bytes(&catch(|| panic!("an illegal address")).unwrap_err()), None);
        assert!(panic::catch_unwind(|| catch(|| let_through(|| panic!("the objective's own")))).is_err());
    }
}
