//! The thread that keeps one tracker up to date.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use serde_json::Value;

use super::source::{Cursor, Ending, Line, Source};

/// The pause between two looks at the run's files, which doubles after each fault up to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
const LINES_AT_ONCE: usize = 200;

/// Why a tracker took nothing.
pub(super) struct Fault {
    pub cause: String,
    /// Whether trying again is of no use.
    pub is_lasting: bool,
}

impl Fault {
    pub fn passing(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_lasting: false }
    }
}

/// A run's record in a tracker. After a fault it is dropped, and opened again.
pub(super) trait Record {
    /// Adds what it does not have yet of `lines`.
    fn add_lines(&mut self, lines: &[Line]) -> Result<(), Fault>;
    fn set_samples(&mut self, table: &Value) -> Result<(), Fault>;
    fn finish(&mut self, source: &Source, ending: Ending) -> Result<(), Fault>;
}

/// Opens the record, or makes it, with the run's settings.
pub(super) type Connect = Box<dyn Fn(&Source) -> Result<Box<dyn Record>, Fault> + Send>;

pub(super) enum Order {
    /// The logs were cut back to a checkpoint.
    Rewind,
    Finish(Ending),
}

pub(super) fn unsent(tracker: &str, cause: &str) -> String {
    format!("{tracker} does not have all of this run: {cause}. The same command sends the rest later")
}

pub(super) struct Follower {
    name: &'static str,
    connect: Connect,
    source: Source,
    warnings: Sender<String>,
}

/// An open record, and what has been offered to it.
struct Connection {
    record: Box<dyn Record>,
    cursor: Cursor,
    samples: Option<Value>,
}

impl Follower {
    pub fn new(name: &'static str, connect: Connect, source: Source, warnings: Sender<String>) -> Self {
        Self { name, connect, source, warnings }
    }

    pub fn run(self, orders: &Receiver<Order>) {
        let (mut connection, mut pause, mut ending) = (None, PAUSES[0], None);
        loop {
            let was_open = connection.is_some();
            match self.catch_up(&mut connection, ending) {
                Ok(()) if ending.is_some() => return,
                Ok(()) => pause = PAUSES[0],
                // The connection may only have been stale.
                Err(fault) if ending.is_some() && was_open && !fault.is_lasting => continue,
                Err(fault) if ending.is_some() || fault.is_lasting => {
                    return drop(self.warnings.send(unsent(self.name, &fault.cause)));
                }
                Err(Fault { cause, .. }) => {
                    if pause == PAUSES[0] {
                        let name = self.name;
                        self.warnings
                            .send(format!("{name} is not taking this run, and will catch up: {cause}"))
                            .ok();
                    }
                    pause = PAUSES[1].min(2 * pause);
                }
            }
            match orders.recv_timeout(pause) {
                Ok(Order::Rewind) => connection.iter_mut().for_each(|own| own.cursor = Cursor::default()),
                Ok(Order::Finish(how)) => ending = Some(how),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Leaves no connection after a fault.
    fn catch_up(&self, connection: &mut Option<Connection>, ending: Option<Ending>) -> Result<(), Fault> {
        let mut own = match connection.take() {
            Some(open) => open,
            None => {
                Connection { record: (self.connect)(&self.source)?, cursor: Cursor::default(), samples: None }
            }
        };
        while let lines @ [_, ..] =
            &self.source.lines(&mut own.cursor, LINES_AT_ONCE).map_err(Fault::passing)?[..]
        {
            own.record.add_lines(lines)?;
        }
        if let Some(table) = self.source.samples().filter(|table| own.samples.as_ref() != Some(table)) {
            own.record.set_samples(&table)?;
            own.samples = Some(table);
        }
        ending.map_or(Ok(()), |ending| own.record.finish(&self.source, ending))?;
        *connection = Some(own);
        Ok(())
    }
}
