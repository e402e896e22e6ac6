//! The state that the driver and cuBLASLt share.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;

use crate::Fault;
use crate::counts::Counts;
use crate::global::Global;
use crate::order::{Clock, Order, Use};
use crate::pinned::Pinned;
use crate::ptx::Kernel;

pub enum Module {
    Parsed(Vec<Kernel>),
    /// For a card that runs nothing: the bytes in which a kernel's name must occur.
    Unread(Vec<u8>),
}

#[derive(Clone)]
pub struct Function {
    pub name: String,
    pub module: usize,
    /// The dynamic shared memory that `cuFuncSetAttribute` has allowed.
    pub shared_bytes: Option<usize>,
}

#[derive(Default)]
pub struct Event {
    pub clock: Clock,
    /// Whether a query has been told that it is not ready.
    pub asked: bool,
}

/// A launch with its parameters, which can be run again.
#[derive(Clone)]
pub struct Task {
    pub name: String,
    pub run: Arc<Run>,
}

/// Returns what it has used of the card's memory.
type Run = dyn Fn(&mut Global, &[Module]) -> Result<Vec<Use>, Fault> + Send + Sync;

pub struct Capture {
    pub stream: usize,
    pub thread: ThreadId,
    /// Nothing, once a call that cannot be captured has spoilt it.
    pub tasks: Option<Vec<Task>>,
}

/// The handle of a module, a function, an event or a graph is its place here plus one.
#[derive(Default)]
pub struct Card {
    pub global: Global,
    pub pinned: Pinned,
    pub order: Order,
    pub modules: Vec<Module>,
    pub functions: Vec<Function>,
    pub events: Vec<Option<Event>>,
    pub graphs: Vec<Option<Vec<Task>>>,
    pub capture: Option<Capture>,
    pub counts: Counts,
    /// As on a card, a fault fails everything after it.
    pub fault: Option<Fault>,
}

pub fn card() -> MutexGuard<'static, Card> {
    static CARD: LazyLock<Mutex<Card>> = LazyLock::new(Mutex::default);
    CARD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Card {
    /// Keeps the first fault, for a later call to report.
    pub fn watch<T>(&mut self, result: Result<T, Fault>) -> Option<T> {
        let keep = |fault| {
            eprintln!("simulated card: {fault}");
            self.fault.get_or_insert(fault);
        };
        result.map_err(keep).ok()
    }

    /// Runs `task`, or only records it if its stream is being captured.
    pub fn launch(&mut self, stream: usize, task: Task) {
        if let Some(capture) = self.capture.as_mut().filter(|capture| capture.stream == stream) {
            return capture.tasks.iter_mut().for_each(|tasks| tasks.push(task.clone()));
        }
        if self.fault.is_none() {
            self.counts.launch(&task.name);
            let done = (task.run)(&mut self.global, &self.modules).and_then(|uses| {
                self.counts.read(uses.iter().filter(|it| !it.writes).map(Use::count).sum());
                self.order.submit_kernel(stream, &task.name, uses)
            });
            self.watch(done);
        }
    }

    /// Tells the host that all of `clock` is done, and returns whether that is news.
    pub fn reveal(&mut self, clock: &Clock) -> bool {
        let news = self.order.host_waits(clock);
        let settled = self.pinned.settle(self.order.host());
        self.watch(settled);
        news
    }

    pub fn wait(&mut self, clock: &Clock) {
        if self.reveal(clock) {
            self.counts.wait(self.order.is_idle());
        }
    }
}
