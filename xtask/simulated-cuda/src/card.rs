//! The state that the driver and cuBLASLt share.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::Fault;
use crate::counts::Counts;
use crate::global::Global;
use crate::order::{Clock, Order};
use crate::pinned::Pinned;
use crate::ptx::Kernel;

pub enum Module {
    Parsed(Vec<Kernel>),
    /// For a card that runs nothing: the bytes in which a kernel's name must occur.
    Unread(Vec<u8>),
}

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

/// The handle of a module, a function or an event is its place here plus one.
#[derive(Default)]
pub struct Card {
    pub global: Global,
    pub pinned: Pinned,
    pub order: Order,
    pub modules: Vec<Module>,
    pub functions: Vec<Function>,
    pub events: Vec<Option<Event>>,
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
