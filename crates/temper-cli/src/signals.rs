//! Stopping at a checkpoint when a signal asks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use trainer::Event;

use crate::progress::Progress;

/// During training SIGINT, SIGTERM and SIGHUP ask for a checkpoint, and a server finishes its requests; at any other
/// time they end the program.
///
/// So does a SIGINT after any of them. The other two may come twice unasked: `timeout` signals the process
/// and then its group, and a closed terminal's hangup comes from the shell and from the kernel.
pub struct Signals {
    pub stop: Arc<AtomicBool>,
    has_nothing_to_save: Arc<AtomicBool>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let signals = Self { stop: Arc::default(), has_nothing_to_save: Arc::new(true.into()) };
        flag::register_conditional_default(SIGINT, signals.stop.clone())?;
        for signal in [SIGINT, SIGTERM].into_iter().chain(platform::process::hangup()) {
            flag::register_conditional_default(signal, signals.has_nothing_to_save.clone())?;
            flag::register(signal, signals.stop.clone())?;
        }
        Ok(signals)
    }

    pub fn show(&self, event: Event, progress: &mut Progress) {
        match event {
            Event::Started(_) | Event::Listening(_) => {
                self.has_nothing_to_save.store(false, Ordering::SeqCst)
            }
            Event::Saved(_) => self.has_nothing_to_save.store(true, Ordering::SeqCst),
            _ => {}
        }
        progress.show(event);
    }
}
