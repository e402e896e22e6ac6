//! Attention's lists for the latest batch, which stay on the device until the pool is released.

use std::any::TypeId;
use std::cell::RefCell;

use cubecl::device::DeviceId;
use cubecl::server::Handle;

use crate::Spans;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum List {
    /// A `Queries` for each run of up to this many rows.
    Queries(usize),
    /// A `Keys` for each run of up to this many rows, and then their `Reader`s.
    Keys(usize),
    /// The cache row of each row.
    CacheRows,
    /// The pieces of decoding attention.
    #[cfg(feature = "cuda")]
    Pieces(super::pieces::Pieces),
}

pub(super) struct Uploaded {
    pub key: (TypeId, DeviceId, List),
    pub spans: Spans,
    pub handle: Handle,
}

thread_local! {
    pub(super) static LATEST: RefCell<Vec<Uploaded>> = const { RefCell::new(Vec::new()) };
}

/// Drops the lists that this thread has uploaded.
pub(super) fn forget_lists() {
    LATEST.take();
}
