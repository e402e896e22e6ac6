//! What the process was told about signals by whoever started it.

/// Whether `signal` is ignored, as SIGHUP is under `nohup`.
#[cfg(unix)]
pub fn is_signal_ignored(signal: i32) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, `sigaction` only writes the present one to `action`, and all zeros are a
    // valid value of that plain C struct if it fails.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
