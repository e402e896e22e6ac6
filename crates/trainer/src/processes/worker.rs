//! A process that [`launch`](super::launch()) has started, and what the two say to each other.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use engine::{Failure, Placement};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Task;
use crate::{Error, Event, Events, Result};

/// Names the parent's socket.
pub(super) const VARIABLE: &str = "TEMPER_PARENT";

/// Whether this program becomes a worker when it is started as one.
pub(super) static IS_HOSTED: AtomicBool = AtomicBool::new(false);

/// What the parent says first. Any later byte asks for a stop.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    /// A [`Task`], as JSON like any config.
    pub task: String,
    pub given: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Started { rank: usize, id: u32 },
    Event(Event),
    Ended(Result<Vec<u8>, Fault>),
}

/// An [`Error`], as far as a caller tells one from another.
#[derive(Serialize, Deserialize)]
pub(super) enum Fault {
    Stopped { step: u64 },
    Option { option: String, cause: String },
    Lost(String),
    Other(Failure),
}

impl Fault {
    fn new(error: Error, rank: usize) -> Self {
        match error {
            Error::Stopped { step } => Self::Stopped { step },
            Error::Option { option, cause } => Self::Option { option: option.into(), cause },
            Error::Lost(cause) => Self::Lost(cause),
            Error::Process(failure) => Self::Other(failure),
            other => Self::Other(Failure { rank, kind: other.kind(), cause: other.to_string() }),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Stopped { step } => Self::Stopped { step },
            Fault::Option { option, cause } => Self::Option { option: option.leak(), cause },
            Fault::Lost(cause) => Self::Lost(cause),
            Fault::Other(failure) => Self::Process(failure),
        }
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|error| Error::Misuse(error.to_string()))
}

/// In a worker, does its task with `perform`, and never returns.
pub(crate) fn host(perform: fn(Task, &AtomicBool, Events<'_>) -> Result<Vec<u8>>) {
    IS_HOSTED.store(true, Ordering::Relaxed);
    let Some(socket) = std::env::var_os(VARIABLE) else { return };
    // The programs that a worker starts inherit the variable, and one of them may be this one.
    let Ok(parent) = UnixStream::connect(socket) else { return };
    process::exit(i32::from(serve(parent, perform).is_err()));
}

fn serve(
    mut parent: UnixStream,
    perform: fn(Task, &AtomicBool, Events<'_>) -> Result<Vec<u8>>,
) -> io::Result<()> {
    let stop = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let Order { task, given } = rmp_serde::from_read(&parent).map_err(io::Error::other)?;
    let mut task: Task = serde_json::from_str(&task)?;
    task.parts().0.given = given;
    let (orders, asked) = (parent.try_clone()?, stop.clone());
    std::thread::spawn(move || {
        while (&orders).read_exact(&mut [0]).is_ok() {
            asked.store(true, Ordering::Relaxed);
        }
        // The parent is gone, or has given up. Exit handlers could wait for the work that is under way.
        drop(signal_hook::low_level::raise(libc::SIGKILL));
    });

    let placement = Placement::from_env().ok().flatten();
    let rank = placement.as_ref().map_or(0, |placement| placement.rank);
    let mut say = |message: Message| parent.write_all(&encode(&message).map_err(io::Error::other)?);
    say(Message::Started { rank, id: process::id() })?;
    let result = match placement {
        Some(_) => perform(task, &stop, &mut |event| drop((rank == 0).then(|| say(Message::Event(event))))),
        None => Err(Error::Device(
            "this mpiexec sets neither MPICH's variables nor Open MPI's; use one of those".into(),
        )),
    };
    say(Message::Ended(result.map_err(|error| Fault::new(error, rank))))
}
