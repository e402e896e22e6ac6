//! The figures of macOS and Windows.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The resident bytes, where the system says.
pub fn resident_bytes() -> Option<u64> {
    let (mut system, id) = (System::new(), sysinfo::get_current_pid().ok()?);
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[id]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    Some(system.process(id)?.memory())
}

/// The most that have been resident, which is not known here.
pub fn peak_bytes() -> Option<u64> {
    None
}

/// What is free and what this process already has.
pub fn available_bytes() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    Some(Some(system.available_memory()).filter(|bytes| *bytes > 0)? + resident_bytes()?)
}
