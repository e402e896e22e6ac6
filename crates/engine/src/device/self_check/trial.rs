//! One case on a GPU, with the kernel to blame if it ends in a fault.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kernels::cube::switches::set_disabled;
use serde::{Deserialize, Serialize};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

use super::switches;
use crate::device::faults;
use crate::device::gpu::Gpu;
use crate::device::suite::{Case, Comparison};

/// A case, and what is turned off for it.
#[derive(Debug, Clone, Hash, Serialize, Deserialize)]
pub(super) struct Trial {
    pub case: Case,
    pub off: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Report {
    Compared(Vec<Comparison>),
    /// `kernel` was running, unless the fault came between two.
    Faulted {
        kernel: Option<String>,
        cause: String,
    },
}

impl Report {
    pub fn passed(&self) -> bool {
        matches!(self, Self::Compared(all) if all.iter().all(Comparison::passed))
    }

    /// A lack of memory says nothing of a kernel.
    pub fn lack_of_memory(&self) -> Option<&str> {
        match self {
            Self::Faulted { cause, .. } => faults::refused_bytes(cause).map(|_| cause.as_str()),
            Self::Compared(_) => None,
        }
    }
}

impl Trial {
    /// `on_progress` hears which kernel is running, whenever one or a part of one starts or ends.
    pub fn run(&self, gpu: Gpu, on_progress: fn(Option<&str>)) -> Report {
        set_disabled(&self.off);
        let witness = Arc::new(Witness { state: Mutex::default(), on_progress });
        match tracing::subscriber::with_default(witness.clone(), || gpu.attempt(self.case)) {
            Ok(comparisons) => Report::Compared(comparisons),
            Err(cause) => Report::Faulted { kernel: witness.state().running().map(String::from), cause },
        }
    }
}

/// Follows the kernels' spans until the first fault. While spans are followed each waits for the device, so a
/// kernel's fault shows before its span ends.
struct Witness {
    state: Mutex<State>,
    on_progress: fn(Option<&str>),
}

#[derive(Default)]
struct State {
    /// A span's name, at its id less one.
    names: Vec<Name>,
    open: Vec<usize>,
}

impl State {
    /// The outermost, which is the one whose results the case compares.
    fn running(&self) -> Option<&str> {
        self.open.iter().map(|span| self.names[*span].kernel.as_str()).find(|name| switches::is_kernel(name))
    }
}

impl Witness {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn advance(&self, change: impl FnOnce(&mut Vec<usize>)) {
        if !faults::is_pending() {
            let mut state = self.state();
            change(&mut state.open);
            (self.on_progress)(state.running());
        }
    }
}

struct Name {
    kernel: String,
    /// Whether it is a case's own span, within which none may wait: a pass cannot be recorded around a wait.
    is_opaque: bool,
}

impl Visit for Name {
    fn record_str(&mut self, field: &Field, name: &str) {
        if field.name() == "kernel" {
            *self = Self { kernel: name.into(), is_opaque: true };
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl Subscriber for Witness {
    /// Asked each time, so that spans turn off again when the case ends.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let state = self.state();
        metadata.is_span()
            && !state.open.iter().any(|span| state.names[*span].is_opaque)
            && ["kernels::cube", "kernels::check"].iter().any(|it| metadata.target().starts_with(it))
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let (mut name, mut state) =
            (Name { kernel: span.metadata().name().into(), is_opaque: false }, self.state());
        span.record(&mut name);
        state.names.push(name);
        Id::from_u64(state.names.len() as u64)
    }

    fn enter(&self, span: &Id) {
        self.advance(|open| open.push(span.into_u64() as usize - 1));
    }

    fn exit(&self, _: &Id) {
        self.advance(|open| _ = open.pop());
    }

    fn event(&self, _: &Event<'_>) {}
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}
