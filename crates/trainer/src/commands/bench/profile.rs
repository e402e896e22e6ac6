//! Time and bytes by kernel, from the kernels' `tracing` spans and events.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

/// A kernel's calls, without what the kernels inside it took.
#[derive(Default)]
pub(super) struct Tally {
    pub calls: u64,
    pub seconds: f64,
    pub operand_bytes: Option<u64>,
}

pub(super) type Times = BTreeMap<&'static str, Tally>;

impl Visit for Tally {
    fn record_u64(&mut self, field: &Field, bytes: u64) {
        if field.name() == "operand_bytes" {
            *self.operand_bytes.get_or_insert(0) += bytes;
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

#[derive(Default)]
struct State {
    /// A span's name, at its id less one.
    names: Vec<&'static str>,
    /// Each open span's name, when it began, and the seconds that its children took.
    open: Vec<(&'static str, Instant, f64)>,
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
        metadata.target().starts_with("kernels")
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut state = self.state();
        state.names.push(span.metadata().name());
        Id::from_u64(state.names.len() as u64)
    }

    fn enter(&self, span: &Id) {
        let mut state = self.state();
        let name = state.names[span.into_u64() as usize - 1];
        state.open.push((name, Instant::now(), 0.0));
    }

    fn exit(&self, _: &Id) {
        let mut state = self.state();
        let Some((name, start, children)) = state.open.pop() else { return };
        let seconds = start.elapsed().as_secs_f64();
        if let Some((.., siblings)) = state.open.last_mut() {
            *siblings += seconds;
        }
        let tally = state.times.entry(name).or_default();
        tally.calls += 1;
        tally.seconds += seconds - children;
    }

    fn event(&self, event: &Event<'_>) {
        let mut state = self.state();
        if let Some(&(name, ..)) = state.open.last() {
            event.record(state.times.entry(name).or_default());
        }
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

/// Does `work`, and times the kernels that this thread calls.
pub(super) fn profile<T>(work: impl FnOnce() -> T) -> (T, Times) {
    let profiler = Arc::new(Profiler::default());
    let result = tracing::subscriber::with_default(profiler.clone(), work);
    let times = std::mem::take(&mut profiler.state().times);
    (result, times)
}
