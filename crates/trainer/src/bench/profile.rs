//! Time by kernel, from the kernels' `tracing` spans.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

/// Each kernel's calls, and its seconds without those of the kernels inside it.
pub(super) type Times = BTreeMap<&'static str, (u64, f64)>;

#[derive(Default)]
struct State {
    /// A span's name, at its id less one.
    names: Vec<&'static str>,
    /// When each open span began, and the seconds that its children took.
    open: Vec<(Instant, f64)>,
    times: Times,
}

#[derive(Default)]
struct Profiler(Mutex<State>);

impl Profiler {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscriber for Profiler {
    /// Asked each time, so that spans turn off again when the profile ends.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span() && metadata.target().starts_with("kernels")
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut state = self.state();
        state.names.push(span.metadata().name());
        Id::from_u64(state.names.len() as u64)
    }

    fn enter(&self, _: &Id) {
        self.state().open.push((Instant::now(), 0.0));
    }

    fn exit(&self, span: &Id) {
        let mut state = self.state();
        let Some((start, children)) = state.open.pop() else { return };
        let (name, seconds) = (state.names[span.into_u64() as usize - 1], start.elapsed().as_secs_f64());
        if let Some((_, siblings)) = state.open.last_mut() {
            *siblings += seconds;
        }
        let (calls, total) = state.times.entry(name).or_default();
        (*calls, *total) = (*calls + 1, *total + seconds - children);
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
}

/// Does `work`, and times the kernels that this thread calls.
pub(super) fn profile<T>(work: impl FnOnce() -> T) -> (T, Times) {
    let profiler = Arc::new(Profiler::default());
    let result = tracing::subscriber::with_default(profiler.clone(), work);
    let times = std::mem::take(&mut profiler.state().times);
    (result, times)
}
