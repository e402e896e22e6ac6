//! How full the server is, and how far it has shut down.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// How long any thread waits before it looks at these again.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// What all threads watch.
pub(crate) struct Lifecycle {
    pub requests: Places,
    pub connections: Places,
    /// No more requests are taken.
    pub closing: AtomicBool,
    /// Nothing more is waited for.
    pub closed: AtomicBool,
}

impl Lifecycle {
    pub fn new(requests: usize) -> Self {
        Self {
            requests: Places::new(requests),
            // The rest are idle, or are being refused.
            connections: Places::new(requests + 256),
            closing: false.into(),
            closed: false.into(),
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}

/// A bounded count.
pub(crate) struct Places {
    taken: AtomicUsize,
    pub limit: usize,
}

/// One of them, until it is dropped.
pub(crate) struct Place<'a>(&'a Places);

impl Places {
    fn new(limit: usize) -> Self {
        Self { taken: 0.into(), limit }
    }

    pub fn take(&self) -> Option<Place<'_>> {
        let one_more = |taken: usize| (taken < self.limit).then_some(taken + 1);
        self.taken.fetch_update(SeqCst, SeqCst, one_more).ok().map(|_| Place(self))
    }

    pub fn taken(&self) -> usize {
        self.taken.load(SeqCst)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, SeqCst);
    }
}
